//! Tells the profile of the blocks of a pool of the host's memory.

use super::Pool;
use super::state::PoolState;
use crate::profile;

impl Pool {
    /// For a block that is new, or has a new size.
    #[inline(always)]
    pub(super) fn sample(&self, addr: u64, size: u64) {
        if self.0.is_profiled {
            self.0.draw(addr as usize, size as usize);
        }
    }

    /// For a block that is about to be freed. Afterwards its address may be another's.
    #[inline(always)]
    pub(super) fn forget_sample(&self, addr: u64) {
        if self.0.is_profiled {
            self.remove_sample(addr);
        }
    }

    #[cold]
    #[inline(never)]
    fn remove_sample(&self, addr: u64) {
        // A buffer can outlive the memory of a closed pool.
        if !self.is_gone() {
            profile::remove(addr as usize);
        }
    }
}

impl PoolState {
    #[cold]
    #[inline(never)]
    fn draw(&self, addr: usize, size: usize) {
        if size > 0 && profile::calls_until_sample(size) == 0 {
            profile::add_owned(addr, size, std::ptr::from_ref(self).addr());
        }
    }

    pub(super) fn forget_samples(&self) {
        if self.is_profiled {
            profile::remove_owned(std::ptr::from_ref(self).addr());
        }
    }
}

impl Drop for PoolState {
    fn drop(&mut self) {
        self.forget_samples();
    }
}
