//! The device allocator as an inference engine sees it: addresses, sizes and blocking copies.

use std::ptr::NonNull;

use couloir_core::{Range, Refusal};

use super::copy::{End, When};
use super::pools::Ascend;
use crate::{Error, Result};

/// For porting: device memory, pinned host memory and blocking copies, in the shape of a framework's allocator.
/// [`Ascend`] implements it; code that takes the trait can be given another implementation.
///
/// Where a `device` is `None`, the block's own device is meant if the allocator knows the block, and otherwise
/// the calling thread's. Copies take the source first.
pub trait DeviceAllocator: Send + Sync {
    /// The calling thread's device. A thread that has none is given device 0.
    fn current_device(&self) -> Result<u32>;

    /// Allocates `size` bytes, aligned to 64 and followed by the 32 bytes that kernels may touch. Any stream
    /// may use them at once, but the block has [no stream](crate::Request::new): work on an earlier one may still be queued.
    fn malloc(&self, size: u64, device: Option<u32>) -> Result<u64>;

    /// Frees a block of any device, found by its address. Address 0 is ignored. It does not wait.
    fn free(&self, addr: u64) -> Result<()>;

    /// Allocates `size` bytes of pinned host memory, aligned to 64.
    fn malloc_host(&self, size: u64) -> Result<NonNull<u8>>;

    /// Frees pinned memory, after the copies that the allocator has queued on it. Null is ignored.
    fn free_host(&self, memory: *mut u8) -> Result<()>;

    /// Gives cached memory back to the driver, and returns how many bytes. Live blocks stay.
    fn clear(&self) -> Result<u64> {
        Ok(0)
    }

    /// Copies `len` bytes from a device to the host, after the work that they may depend on.
    ///
    /// # Safety
    /// Memory that is not the allocator's must be valid for `len` bytes. Nothing else may use the destination,
    /// or write to the source, meanwhile.
    unsafe fn copy_to_host(&self, from: u64, to: *mut u8, len: u64, device: Option<u32>) -> Result<()>;

    /// Copies `len` bytes from the host to a device, after the work that may be using them.
    ///
    /// # Safety
    /// As for [`copy_to_host`](Self::copy_to_host).
    unsafe fn copy_to_device(&self, from: *const u8, to: u64, len: u64, device: Option<u32>) -> Result<()>;

    /// Copies all of `from` to the start of `to`, on one device or between two, after the work on both.
    ///
    /// After an error a copy between two devices may still run. The allocator's blocks are not reused until it
    /// has; for other memory, wait for the source's device.
    ///
    /// # Safety
    /// As for [`copy_to_host`](Self::copy_to_host).
    unsafe fn copy_between(
        &self,
        from: Range,
        to: Range,
        from_device: Option<u32>,
        to_device: Option<u32>,
    ) -> Result<()>;
}

impl DeviceAllocator for Ascend {
    fn current_device(&self) -> Result<u32> {
        self.runtime().current_device()
    }

    #[inline]
    fn malloc(&self, size: u64, device: Option<u32>) -> Result<u64> {
        self.allocate(device.map_or_else(|| self.current_device(), Ok)?, size.into())
    }

    #[inline]
    fn free(&self, addr: u64) -> Result<()> {
        if addr == 0 {
            Ok(())
        } else {
            self.with_own_pool(addr, Self::likely_device(), |pool| pool.free(addr))
        }
    }

    fn malloc_host(&self, size: u64) -> Result<NonNull<u8>> {
        let addr = self.pinned_pool()?.allocate(size)?;
        Ok(NonNull::new(std::ptr::with_exposed_provenance_mut(addr as usize)).ok_or(Refusal::NoRoom)?)
    }

    fn free_host(&self, memory: *mut u8) -> Result<()> {
        match (memory.addr() as u64, self.open_pinned_pool()) {
            (0, _) => Ok(()),
            (addr, Some(pool)) => pool.free(addr),
            (addr, None) => Err(Refusal::ForeignAddress(addr).into()),
        }
    }

    /// Waits for each device that has something cached, since the driver waits for nothing. After an error on one device
    /// the others are still cleared.
    ///
    /// It also tries again to release the pages, events, streams, graphs and pools that could not be released
    /// when they were dropped.
    fn clear(&self) -> Result<u64> {
        self.runtime().check_process()?;
        let has_unfinished = self.retry_leftovers();
        let clear_device = |device| {
            let pools = self.open_pools(device);
            let has_cache = |pool: &crate::Pool| {
                let stats = pool.stats();
                stats.idle_bytes + stats.pending_bytes > 0
            };
            if pools.iter().any(has_cache) || has_unfinished && self.runtime().device(device)?.is_open() {
                self.wait_for_device(device)?;
            }
            pools.iter().map(trim_if_running).sum()
        };
        let mut results: Vec<Result<u64>> = (0..self.runtime().device_count()).map(clear_device).collect();
        results.extend(self.open_pinned_pool().map(trim_if_running));
        self.retry_leftovers();
        results.into_iter().sum()
    }

    unsafe fn copy_to_host(&self, from: u64, to: *mut u8, len: u64, device: Option<u32>) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.route(End::Device(from, device), End::host(to), len, When::Now) }
    }

    unsafe fn copy_to_device(&self, from: *const u8, to: u64, len: u64, device: Option<u32>) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.route(End::host(from), End::Device(to, device), len, When::Now) }
    }

    unsafe fn copy_between(
        &self,
        from: Range,
        to: Range,
        from_device: Option<u32>,
        to_device: Option<u32>,
    ) -> Result<()> {
        crate::error::check_bounds(0, from.len, to.len)?;
        let ends = (End::Device(from.addr, from_device), End::Device(to.addr, to_device));
        // SAFETY: passed on from the caller.
        unsafe { self.route(ends.0, ends.1, from.len, When::Now) }
    }
}

/// A pool that is closed or suspended has nothing cached.
fn trim_if_running(pool: &crate::Pool) -> Result<u64> {
    match pool.trim(0) {
        Err(Error::Refused(Refusal::Closed | Refusal::Suspended)) => Ok(0),
        result => result,
    }
}
