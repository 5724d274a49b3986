//! What only a pool of the host's memory can do, whose pages cost memory only where they are touched.

use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use couloir_core::internal::{move_alignment, move_bytes};
use couloir_core::{Backend, BlockInfo, Check, Range, Refusal, Request};

use super::Pool;
use crate::drivers::host::HostBackend;
use crate::heap::AddressHeap;
use crate::os::threads::Repeater;
use crate::{Error, HostHeap, Result};

/// A checked block of this size that changes by less than this share stays if it can, and else gets that share as room.
const SMALLEST_WITH_ROOM: u64 = 1 << 20;
const ROOM_SHARE: u64 = 8;

const LONGEST_DECAY: Duration = Duration::from_secs(365 * 24 * 3600);

impl Pool {
    /// The held bytes that are in memory. On the host that leaves out OS pages that were never touched or have gone back,
    /// and takes time in proportion to what is held. Elsewhere it is all of them.
    #[must_use]
    pub fn resident_bytes(&self) -> u64 {
        self.core().resident_bytes()
    }

    /// Starts a thread that gives memory back once it has gone unused for `delay`, or for half of that. It ends with the
    /// pool, or before the next such call returns. A delay of over a year starts none. A forked child must start its own.
    pub fn decay_in_background(&self, delay: Duration) -> Result<()> {
        if !self.is_host_memory() || delay < Duration::from_millis(2) {
            return Err(
                Refusal::BadConfig("decay needs the host's memory, and a delay of 2 ms or more").into()
            );
        }
        let previous = self.0.decay.lock().thread.take();
        previous.into_iter().for_each(Repeater::stop);
        if delay > LONGEST_DECAY {
            return Ok(());
        }
        let (weak, period) = (Arc::downgrade(&self.0), delay / 2);
        let passed = self.0.decay.lock().since.get_or_insert_with(Instant::now).elapsed();
        let thread = Repeater::start(period.saturating_sub(passed), period, move || {
            let Some(pool) = weak.upgrade().map(Self).filter(|pool| !pool.is_gone()) else { return false };
            pool.heap_beside().inspect(|heap| heap.decay_if_due());
            // What cannot go back now is tried again the next time.
            let _ = pool.core().decay();
            pool.0.decay.lock().since = Some(Instant::now());
            true
        })?;
        let rival = self.0.decay.lock().thread.replace(thread);
        rival.into_iter().for_each(Repeater::stop);
        Ok(())
    }

    /// A request for `size` bytes, aligned so that [`reallocate`](Self::reallocate) can move its pages if it is large.
    #[inline]
    pub fn movable(&self, size: usize) -> Request {
        // A red zone would take up a whole unit of that alignment.
        let is_large = size >= 1 << 20 && self.check_level() < Check::Blocks;
        let align = is_large.then(|| move_alignment(self.host_backend()?, size, false)).flatten();
        Request::new(size as u64).align(align.unwrap_or(1) as u64)
    }

    /// Gives the block of host memory at `addr` another size, and returns its address: in place, else by moving its pages,
    /// else by copying.
    ///
    /// # Safety
    ///
    /// Nothing else may use or free the block during the call.
    pub unsafe fn reallocate(&self, addr: u64, size: usize) -> Result<u64> {
        self.ensure_host_memory()?;
        if self.check_level() >= Check::Blocks {
            // SAFETY: the caller's promise.
            return unsafe { self.reallocate_checked(addr, size) };
        }
        match self.resize(addr, size as u64) {
            Err(Error::Refused(Refusal::NoRoom) | Error::OutOfMemory(_)) => {}
            resized => return resized.map(|()| addr),
        }
        let kept = size.min(self.block_containing(addr)?.size as usize);
        let align = self.host_backend().and_then(|host| move_alignment(host, size, true)).unwrap_or(1);
        let new = self.allocate(Request::new(size as u64).align(align as u64))?;
        // SAFETY: the caller's promise, and the new block is ours.
        unsafe { self.move_to(addr, new, kept) }
    }

    /// A checked block moves, so that it gets red zones for its new size. With small steps that would take quadratic time.
    ///
    /// # Safety
    ///
    /// As for [`reallocate`](Self::reallocate).
    unsafe fn reallocate_checked(&self, addr: u64, size: usize) -> Result<u64> {
        let (old, size) = (self.core().block_at(addr)?.size, size as u64);
        let is_creeping = old >= SMALLEST_WITH_ROOM && size.abs_diff(old) < old / ROOM_SHARE;
        // One that shrinks in place keeps its memory, so it moves each time that it has halved.
        if is_creeping && size.ilog2() >= old.ilog2() && self.resize(addr, size).is_ok() {
            return Ok(addr);
        }
        let roomy = is_creeping.then(|| self.allocate(size + size / ROOM_SHARE).ok()).flatten();
        match roomy.map_or_else(|| self.allocate(size), |new| self.resize(new, size).map(|()| new)) {
            Err(Error::OutOfMemory(_)) if self.resize(addr, size).is_ok() => Ok(addr),
            // SAFETY: the caller's promise, and the new block is ours.
            new => unsafe { self.move_to(addr, new?, size.min(old) as usize) },
        }
    }

    /// Moves the first `kept` bytes of the block at `addr` to that at `new`, frees the first, and returns `new`.
    ///
    /// # Safety
    ///
    /// Both must be live blocks of host memory with that many bytes, which nothing else uses.
    unsafe fn move_to(&self, addr: u64, new: u64, kept: usize) -> Result<u64> {
        let [from, to] = [addr, new].map(|addr| ptr::with_exposed_provenance_mut::<u8>(addr as usize));
        // SAFETY: the caller's promise.
        unsafe {
            match self.host_backend().zip(NonNull::new(from).zip(NonNull::new(to))) {
                Some((host, (from, to))) => move_bytes(host, from, to, kept),
                None => from.copy_to_nonoverlapping(to, kept),
            }
        }
        self.free(addr).map(|()| new)
    }

    /// Says whether the whole pages of the block at `addr` are to be huge, unless the settings have decided that.
    pub fn advise_huge_pages(&self, addr: u64, is_huge: bool) {
        let pages = |block: BlockInfo| Range::new(addr, block.size).shrink_to(self.properties().page_size);
        let pages = self.core().block_at(addr).ok().and_then(pages);
        self.host_backend().zip(pages).inspect(|&(host, pages)| host.advise_huge(pages, is_huge));
    }

    /// Whether any of the process's memory would do as well as the pool's.
    #[must_use]
    pub fn is_ordinary_memory(&self) -> bool {
        self.host_backend().is_some_and(HostBackend::is_ordinary)
    }

    /// Whether a recording was started and not stopped. It takes no lock.
    #[inline]
    #[must_use]
    pub fn is_recording(&self) -> bool {
        self.0.is_recording.load(Relaxed)
    }

    /// NumPy's tiny arrays lie in this heap instead of in the pool, so its memory goes back with the pool's.
    pub(super) fn heap_beside(&self) -> Option<&'static HostHeap> {
        AddressHeap::heap_if_used().filter(|_| self.is_ordinary_memory())
    }

    pub(super) fn host_backend(&self) -> Option<&HostBackend> {
        (self.driver() as &dyn std::any::Any).downcast_ref()
    }
}
