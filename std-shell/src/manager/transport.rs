//! The network libraries that open memory to remote peers, and what has been registered with them.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use couloir_core::{Range, Refusal};

use super::Result;
use crate::os::fork::Process;

/// Memory that is opened to remote peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Region {
    /// Its addresses.
    pub range: Range,
    /// Its device, or `None` if the CPU can use the addresses as pointers.
    pub device: Option<u32>,
}

/// A network library that gives remote peers access to memory. Report its own codes as [`Error::Transport`](super::Error::Transport).
pub trait Transport: Send + Sync {
    /// Registers all of `regions`, or none.
    ///
    /// # Safety
    ///
    /// The regions must stay mapped, and not be borrowed, until `deregister` has succeeded for them.
    unsafe fn register(&self, regions: &[Region]) -> Result<()>;

    /// Ends all remote access to the regions of one `register` call. If it fails, as it does by default, the
    /// manager never frees them.
    fn deregister(&self, regions: &[Region]) -> Result<()> {
        let _ = regions;
        Err(Refusal::Unsupported("the transport cannot deregister memory").into())
    }
}

/// One successful call to a transport.
pub(super) struct Registration {
    /// `None` is the built-in one.
    pub(super) chosen: Option<Arc<dyn Transport>>,
    pub(super) transport: Arc<dyn Transport>,
    pub(super) regions: Vec<Region>,
    /// What keeps the regions in place. Only a successful `deregister` lets go of it, so a panic cannot.
    pub(super) holds: ManuallyDrop<Vec<Box<dyn Any + Send>>>,
    pub(super) process: Process,
}

/// The ranges that have been registered with the `chosen` transport.
pub(super) fn ranges_of(all: &[Registration], chosen: Option<&Arc<dyn Transport>>) -> Vec<Range> {
    let identity = |transport: Option<&Arc<dyn Transport>>| transport.map(|arc| Arc::as_ptr(arc).addr());
    let same = all.iter().filter(|known| identity(known.chosen.as_ref()) == identity(chosen));
    same.flat_map(|known| known.regions.iter().map(|region| region.range)).collect()
}
