//! The core's way into a pool's memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use couloir_core::{Check, Fault, Finding, Inspector, Range, Site, Stream};

use super::report::{Memory, Report};
use super::{sites, verdict};
use crate::DriverError;
use crate::drivers::Driver;
use crate::drivers::host::HostBackend;
use crate::logging::say;
use crate::os::signal;

pub(crate) struct OsInspector {
    driver: Arc<dyn Driver>,
    level: Check,
    pub(crate) memory: Memory,
    /// Whether a failure has been said, or is to be expected, as after the program has shut its driver down.
    pub(crate) is_quiet: AtomicBool,
}

impl OsInspector {
    /// None if there is nothing to check.
    pub(crate) fn new(driver: &Arc<dyn Driver>, level: Option<Check>, device: Option<u32>) -> Option<Self> {
        let level = level.filter(|&level| level != Check::Off)?;
        sites::prepare();
        let memory = Memory { backend: driver.name(), device: device.filter(|_| !driver.is_host_memory()) };
        Some(Self { driver: Arc::clone(driver), level, memory, is_quiet: false.into() })
    }

    fn has_worked(&self, outcome: Result<(), DriverError>) -> bool {
        if let Err(error) = &outcome
            && !self.is_quiet.swap(true, Relaxed)
        {
            say!(Warn, "some blocks {} go unchecked: {error}", self.memory);
        }
        outcome.is_ok()
    }
}

// The core names only backed memory that is no block's, or that of a block which nobody has been told of yet or which has been
// freed. It keeps that backed until a queued fill has finished. A write by anybody else is the very bug that it looks for.
impl Inspector for OsInspector {
    fn level(&self) -> Check {
        self.level
    }

    fn fill(&self, range: Range, byte: u8) -> bool {
        // SAFETY: see above.
        self.has_worked(unsafe { self.driver.fill(range, byte) })
    }

    fn fill_on(&self, range: Range, byte: u8, stream: Stream) -> bool {
        // SAFETY: see above.
        match unsafe { self.driver.fill_on(range, byte, stream) } {
            Err(Fault::Failed(error)) => self.has_worked(Err(error)),
            outcome => outcome.is_ok(),
        }
    }

    fn read(&self, range: Range, visit: &mut dyn FnMut(&[u8])) -> bool {
        // SAFETY: see above.
        self.has_worked(unsafe { self.driver.scan(range, visit) })
    }

    fn seal(&self, pages: Range, is_sealed: bool) -> bool {
        let host = (&*self.driver as &dyn std::any::Any).downcast_ref::<HostBackend>();
        // A program cannot catch a fault, and one that nobody explains says less than poison does.
        let host = host.filter(|_| !is_sealed || !verdict::is_catching() && signal::is_listening());
        // SAFETY: see above.
        host.is_some_and(|host| unsafe { host.seal(pages, is_sealed) })
    }

    fn site(&self) -> Site {
        sites::here()
    }

    fn report(&self, finding: &Finding) {
        let report = Report { finding, memory: self.memory, level: self.level, now: sites::here() };
        verdict::pronounce(report.to_string());
    }
}
