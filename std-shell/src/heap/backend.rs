//! What the heap's pool stands on: the host backend, or a mapping that the user gave.

use std::ptr::NonNull;
use std::time::Duration;

use couloir_core::heap_parts::HeapBackend;
use couloir_core::{Backend, Budget, Fault, MemoryKind, MoveFault, Platform, Properties, Range};
use rustix::thread::{MembarrierCommand, membarrier};

use crate::DriverError;
use crate::host::{self, HOST_PAGE, HostBackend};
use crate::sync::OsLock;

/// Large blocks start on a cache line.
const ALIGNMENT: u64 = 64;
/// A heap with a limit has at least this many pages, so that partly used ones are a small share of it.
const PAGES_PER_LIMIT: u64 = 128;

pub(super) struct Memory {
    host: HostBackend,
    page: u64,
    /// Whether the pool is given a fixed range, and never calls the host.
    given: bool,
}

impl Memory {
    pub(super) fn new(limit: u64, given: bool) -> Self {
        let page = (1 << (limit / PAGES_PER_LIMIT).clamp(1, HOST_PAGE).ilog2()).max(host::os_page());
        Self { host: HostBackend::new(page, ALIGNMENT), page, given }
    }
}

impl Backend for Memory {
    type Error = DriverError;

    fn properties(&self) -> Properties {
        if self.given { Properties::new(MemoryKind::Fixed) } else { self.host.properties() }
    }

    fn reserve(&self, len: u64) -> Result<u64, Fault<DriverError>> {
        self.host.reserve(len)
    }

    fn release(&self, reservation: Range) -> Result<(), Fault<DriverError>> {
        self.host.release(reservation)
    }

    fn map(&self, pages: Range) -> Result<(), Fault<DriverError>> {
        self.host.map(pages)
    }

    fn unmap(&self, pages: Range) -> Result<(), Fault<DriverError>> {
        self.host.unmap(pages)
    }

    fn move_page(&self, from: Range, to: u64) -> Result<(), MoveFault<DriverError>> {
        self.host.move_page(from, to)
    }
}

// SAFETY: the host's reservations are exposed private mappings, and `HostHeap::over` demands as much of a given one.
unsafe impl HeapBackend for Memory {
    fn barrier(&self) -> bool {
        // Registering can take milliseconds, so it waits until the first barrier fails for lack of it.
        let run = || membarrier(MembarrierCommand::PrivateExpedited);
        run()
            .or_else(|_| membarrier(MembarrierCommand::RegisterPrivateExpedited).and_then(|()| run()))
            .is_ok()
    }

    fn milliseconds(&self) -> u64 {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::MonotonicCoarse);
        now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
    }

    fn remap_unit(&self) -> Option<usize> {
        (!self.given).then_some(self.page as usize)
    }

    unsafe fn remap(&self, from: NonNull<u8>, to: NonNull<u8>, len: usize) -> usize {
        let (from, to) = (from.addr().get() as u64, to.addr().get() as u64);
        // SAFETY: both are whole pages of the pool, which the caller owns.
        let moved = |&offset: &u64| unsafe { host::remap(Range::new(from + offset, self.page), to + offset) };
        (0..len as u64).step_by(self.page as usize).take_while(moved).count() * self.page as usize
    }
}

/// A pool that has its budget to itself, and can sleep.
pub(super) struct Alone(pub(super) Budget<OsLock>);

impl Platform for Alone {
    type Lock = OsLock;

    fn budget(&self) -> &Budget<OsLock> {
        &self.0
    }

    fn pause(&self, time: Duration) -> bool {
        std::thread::sleep(time);
        true
    }
}
