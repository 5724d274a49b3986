//! What the layers above need of an accelerator's runtime.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use super::interface::Driver;
use crate::budget::{Budget, PoolList};
use crate::{Config, Result};

/// Where a pool's memory lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Location {
    Main,
    LowBandwidth,
    PeerToPeer,
    PinnedHost,
}

/// A loaded runtime with at least one device.
pub(crate) trait Vendor: Any + Send + Sync {
    fn device_count(&self) -> u32;

    /// The calling thread's device.
    fn current_device(&self) -> Result<u32>;

    fn chip(&self) -> Option<String>;

    /// That of all the pools on `device` in this process. It also counts the captures there.
    fn budget(&self, device: u32) -> Result<&Budget>;

    /// Every pool on this runtime, each before any whose block it may lie in. Each must hear of each stream that is destroyed.
    fn pools(&self) -> &PoolList;

    /// The driver for a pool. Unless it `may_page`, it makes plain allocations, which never move.
    fn driver(
        &self,
        location: Location,
        may_page: bool,
        device: u32,
        config: &Config,
    ) -> Result<Arc<dyn Driver>>;

    /// Waits for all the work of `device`.
    fn synchronize(&self, device: u32, timeout: Duration) -> Result<()>;

    /// Maps host memory, aligned to 4 KiB, for `device`. Returns its address there, and a value that unmaps it when it is dropped.
    ///
    /// # Safety
    ///
    /// The memory must stay mapped until then.
    unsafe fn map_host(
        &self,
        device: u32,
        memory: NonNull<u8>,
        len: u64,
    ) -> Result<(u64, Box<dyn Any + Send>)>;
}
