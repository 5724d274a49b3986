//! Fences that are a framework's own events.

use core::ffi::c_void;
use core::ptr;

use couloir::acl::EventQueue;

use crate::argument::{address, pointer};

/// A framework's own events, whose records it queues in order with its launches. Each call runs on any thread, with none of
/// couloir's locks held, must not throw, and returns whether it worked.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct couloir_event_queue {
    /// Queues the record of an `aclrtEvent` on an `aclrtStream`. It leaves `*event` NULL for a stream that is not the
    /// framework's. The record must have reached the stream once the launch hook has run.
    pub record: unsafe extern "C" fn(stream: *mut c_void, event: *mut *mut c_void) -> bool,
    /// Whether the record has reached the stream, and the stream has passed it.
    pub query: unsafe extern "C" fn(event: *mut c_void, passed: *mut bool) -> bool,
    /// The event is no longer needed, though it may not have passed.
    pub release: unsafe extern "C" fn(event: *mut c_void),
    /// Queues an `aclrtMemsetAsync` likewise. It leaves `*is_queued` false where it cannot.
    pub fill: unsafe extern "C" fn(
        stream: *mut c_void,
        addr: *mut c_void,
        len: u64,
        byte: u8,
        is_queued: *mut bool,
    ) -> bool,
}

// SAFETY: the header asks the same of whoever fills the struct in.
unsafe impl EventQueue for couloir_event_queue {
    fn record(&self, stream: usize) -> Option<usize> {
        let mut event = ptr::null_mut();
        // SAFETY: the caller of `couloir_torch_npu_open` vouches for the function, on any thread and for good.
        unsafe { (self.record)(pointer(stream as u64), &mut event) }.then(|| address(event) as usize)
    }

    fn query(&self, event: usize) -> Option<bool> {
        let mut passed = false;
        // SAFETY: as in `record`.
        unsafe { (self.query)(pointer(event as u64), &mut passed) }.then_some(passed)
    }

    fn release(&self, event: usize) {
        // SAFETY: as in `record`.
        unsafe { (self.release)(pointer(event as u64)) }
    }

    unsafe fn fill(&self, stream: usize, range: couloir::Range, byte: u8) -> Option<bool> {
        let mut is_queued = false;
        // SAFETY: as in `record`, and the caller vouches for the range.
        unsafe { (self.fill)(pointer(stream as u64), pointer(range.addr), range.len, byte, &mut is_queued) }
            .then_some(is_queued)
    }
}
