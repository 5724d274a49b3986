//! Pinned host memory for the contents of a suspended pool, and the queued copies to and from it.

use std::sync::Arc;
use std::time::Duration;

use super::api::{Api, Direction, Handle};
use super::card::{Card, wait};
use super::code;
use crate::DriverError;
use crate::drivers::{Backup, Part};
use crate::os::lock::Mutex;

/// Copies get the pool's timeout, and as long again as they would take at this many bytes a second.
const SLOWEST_RATE: u64 = 256 << 20;

/// The stream of one pool's copies. It exists only while some are not known to have finished.
pub(super) struct Copies {
    device: &'static Card,
    timeout: Duration,
    stream: Mutex<Option<Handle>>,
}

impl Copies {
    pub(super) fn new(device: &'static Card, timeout: Duration) -> Arc<Self> {
        Arc::new(Self { device, timeout, stream: Mutex::default() })
    }

    /// Waits for the copies that a failed wait has left behind. The pool knows nothing of them, so this comes before
    /// any of its pages goes.
    pub(super) fn settle(&self) -> Result<(), DriverError> {
        self.settle_within(self.timeout)
    }

    fn settle_within(&self, timeout: Duration) -> Result<(), DriverError> {
        let mut stream = self.stream.lock();
        if stream.is_none() { Ok(()) } else { self.device.run(|api| self.finish(api, &mut stream, timeout)) }
    }

    /// Queues a copy for each part, between the device and `host`, and waits for them all.
    ///
    /// # Safety
    /// The parts must be valid on both sides until the copies are [settled](Self::settle).
    unsafe fn run(&self, host: usize, parts: &[Part], direction: Direction) -> Result<(), DriverError> {
        if parts.is_empty() {
            return Ok(());
        }
        let bytes: u64 = parts.iter().map(|part| part.range.len).sum();
        let timeout = self.timeout.saturating_add(Duration::from_secs(bytes / SLOWEST_RATE));
        let mut slot = self.stream.lock();
        self.device.run(|api| {
            let mut stream = slot.unwrap_or(0);
            slot.map_or_else(|| api.create_stream(&mut stream), |_| Ok(()))?;
            *slot = Some(stream);
            let queued = parts.iter().try_for_each(|&Part { range, offset }| {
                let (device, host, len) = (range.addr as usize, host + offset as usize, range.len as usize);
                let (to, from) = if direction == Direction::Upload { (device, host) } else { (host, device) };
                // SAFETY: the stream is ours, and the caller vouches for the memory.
                unsafe { api.copy_async(to, len, from, len, direction, stream) }
            });
            let finished = self.finish(api, &mut slot, timeout);
            queued.and(finished)
        })
    }

    fn finish(&self, api: &Api, slot: &mut Option<Handle>, timeout: Duration) -> Result<(), DriverError> {
        let (Some(stream), device) = (*slot, self.device) else { return Ok(()) };
        // SAFETY: the stream lives for as long as it is in the slot.
        let wait = || unsafe { wait(api, stream, timeout) };
        code::retry_while(|error| error.code == code::DRIVER_ERROR, wait)?;
        *slot = None;
        // SAFETY: it has left the slot, and has no work.
        device.refused.release(move || device.run(|api| unsafe { api.destroy_stream(stream) }));
        Ok(())
    }
}

pub(super) struct PinnedBackup {
    copies: Arc<Copies>,
    addr: usize,
    len: u64,
}

impl PinnedBackup {
    pub(super) fn new(copies: &Arc<Copies>, len: u64) -> Result<Self, DriverError> {
        let mut addr = 0;
        copies.device.run(|api| api.malloc_host(&mut addr, len as usize))?;
        Ok(Self { copies: Arc::clone(copies), addr, len })
    }
}

impl Backup for PinnedBackup {
    fn capacity(&self) -> u64 {
        self.len
    }

    unsafe fn save(&mut self, parts: &[Part]) -> Result<(), DriverError> {
        // SAFETY: the caller vouches for the parts. Neither side is released before the copies are settled.
        unsafe { self.copies.run(self.addr, parts, Direction::Download) }
    }

    unsafe fn restore(&mut self, parts: &[Part]) -> Result<(), DriverError> {
        // SAFETY: as in `save`.
        unsafe { self.copies.run(self.addr, parts, Direction::Upload) }
    }
}

impl Drop for PinnedBackup {
    fn drop(&mut self) {
        let (copies, device, addr) = (Arc::clone(&self.copies), self.copies.device, self.addr);
        if device.api.is_forked() {
            return;
        }
        device.refused.release(move || {
            copies.settle_within(Duration::ZERO)?;
            // SAFETY: the memory is ours, and no copy uses it any more.
            device.run(|api| unsafe { api.free_host(addr) })
        });
    }
}
