//! The pools that have [checks](Check), together: checking them on a call and at exit, and explaining an address.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Once, OnceLock};
use std::time::Duration;

use couloir_core::{Check, Operand, Story};

use super::Pool;
use crate::budget::PoolList;
use crate::checks::{self, Fault, OsInspector, Told};
use crate::logging::say;
use crate::os::threads::wait_until;
use crate::{Error, Result};

/// How long a fault's handler tries for the locks. The thread that has faulted may itself hold one.
const PATIENCE: Duration = Duration::from_millis(100);

static POOLS: OnceLock<PoolList> = OnceLock::new();

fn pools() -> impl Iterator<Item = Pool> {
    POOLS.get().into_iter().flat_map(PoolList::iter).filter_map(Pool::from_list)
}

impl Pool {
    /// How hard the pool looks for memory bugs; see [`Config::check`](crate::Config::check).
    #[inline]
    #[must_use]
    pub fn check_level(&self) -> Check {
        self.core().check_level()
    }

    /// Like [`check_memory`](crate::check_memory), for this pool alone, and only for what it finds now.
    pub fn check_memory(&self) -> Result<()> {
        self.inspector().ok_or(Error::NotChecking)?;
        let (outcome, reports) = checks::catching(|| self.core().inspect(true));
        as_error(reports).and(outcome.map_err(Error::from))
    }

    fn inspector(&self) -> Option<&OsInspector> {
        self.core().platform().inspector.as_ref()
    }

    /// For a pool that has just been opened.
    pub(super) fn join_checked_pools(&self) {
        static AT_EXIT: Once = Once::new();
        extern "C" fn at_exit() {
            check_at_exit(false);
        }
        if self.inspector().is_none() {
            return;
        }
        // It may lie inside a block of an older one.
        POOLS.get_or_init(PoolList::default).add_nested(self.downgrade());
        AT_EXIT.call_once(|| {
            crate::os::loader::stay_loaded();
            // SAFETY: the function stays loaded. It runs before the exit handlers of the driver, which was loaded earlier.
            unsafe { libc::atexit(at_exit) };
        });
        if self.check_level() == Check::Sample || self.host_backend().is_some() {
            crate::os::signal::listen_for_faults(explain_fault);
        }
    }

    fn fault_at(&self, addr: u64, story: Option<Story>) -> Option<Fault> {
        Some(Fault { addr, story: story?, memory: self.inspector()?.memory, site: None })
    }
}

fn as_error(reports: Vec<String>) -> Result<()> {
    if reports.is_empty() { Ok(()) } else { Err(Error::MemoryBug(reports.concat().trim_end().into())) }
}

/// Waits for the work of each pool that has [checks](Check), and reads the red zones of its blocks and its quarantine.
///
/// # Errors
///
/// [`Error::MemoryBug`] has the reports of what this finds, and of what has been [caught](crate::catch_memory_bugs) since the last
/// call. They are written to standard error too, and do not end the process. [`Error::NotChecking`] keeps a test from passing
/// only because no pool with checks has been opened.
pub fn check_memory() -> Result<()> {
    POOLS.get().ok_or(Error::NotChecking)?;
    let inspect = |pool: Pool| pool.core().inspect(true).err();
    let (errors, reports) = checks::catching(|| pools().filter_map(inspect).collect::<Vec<_>>());
    as_error([checks::take_caught(), reports].concat())?;
    errors.into_iter().next().map_or(Ok(()), |error| Err(error.into()))
}

/// The story of the checked block, live or freed, that `addr` lies in or beside: for the address in a device's error.
#[must_use]
pub fn explain_address(addr: u64) -> Option<String> {
    let fault = pools().find_map(|pool| pool.fault_at(addr, pool.core().story_of(addr)))?;
    Some(fault.to_string().trim_end().into())
}

/// Runs in the handler of a segmentation fault. It allocates nothing until the address is known to be a checked block's.
fn explain_fault(addr: usize) {
    let ask = |pool| {
        let Some(pool) = Pool::from_list(pool) else { return Ok(None) };
        // The program may have protected a live block itself.
        let is_ours = |story: &Story| story.freed.is_some() || !story.block.contains(addr as u64);
        Ok(pool.fault_at(addr as u64, pool.core().try_story_of(addr as u64)?.filter(is_ours)))
    };
    let Ok(Some(fault)) = wait_until(PATIENCE, || POOLS.get()?.try_find(ask).ok()) else { return };
    let fault = Fault { site: Some(checks::here()), ..fault };
    // Finding the names of functions takes more stack than a handler has.
    let tell =
        std::thread::Builder::new().spawn(move || checks::tell(format_args!("memory bug: a fault: {fault}")));
    let _ = tell.map(std::thread::JoinHandle::join);
}

/// Checks every pool, once in the process, after its device's work if it `waits`.
pub fn check_at_exit(waits: bool) {
    static HAS_RUN: AtomicBool = AtomicBool::new(false);
    for pool in (!HAS_RUN.swap(true, Relaxed)).then(pools).into_iter().flatten() {
        let Some(inspector) = pool.inspector() else { continue };
        inspector.is_quiet.store(true, Relaxed);
        let (checked, all) = (pool.core().checked_blocks(), pool.stats().allocations);
        say!(Info, "{checked} of {all} blocks {} have had red zones", inspector.memory);
        // A driver may tell a fault's address only in its own log, which is read when the process has gone.
        if let Err(couloir_core::Error::Backend(error)) = pool.core().inspect(waits)
            && pool.check_level() == Check::Sample
        {
            let samples = (0..).map_while(|index| pool.core().sample(index));
            let told: String =
                samples.map(|story| Told { story, memory: inspector.memory }.to_string()).collect();
            if !told.is_empty() {
                checks::tell(format_args!(
                    "the device has failed: {error}\nThese blocks lay against unmapped pages:\n{told}"
                ));
            }
        }
    }
}

/// Tells every pool that the calling thread's operator is about to begin, or `has_ended`.
pub fn note_operator(operands: &[Operand], has_ended: bool) {
    pools().for_each(|pool| pool.core().note_operator(operands, has_ended));
}
