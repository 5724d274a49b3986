//! Events that a framework records for us, in order with the launches that it holds back on the host.

/// A framework's own events. Recording one of ours would mean draining the launch queue first, which blocks the host.
///
/// # Safety
///
/// Each event that `record` gives must be an `aclrtEvent` of the stream's device that stays alive until it is released, and
/// whose record has reached the stream once the [launch hook](super::runtime::Runtime::set_launch_hook) has run.
pub unsafe trait EventQueue: Send + Sync {
    /// Queues the record of an event after the launches so far on the `aclrtStream`, and gives the event, or 0 if the
    /// stream is not one of the framework's. `None` if that fails.
    fn record(&self, stream: usize) -> Option<usize>;

    /// Whether the record has reached the stream, and the stream has passed it. `None` if asking fails.
    fn query(&self, event: usize) -> Option<bool>;

    /// The event is no longer needed, though it may not have passed.
    fn release(&self, event: usize);

    /// For [checks](crate::Check): queues an `aclrtMemsetAsync` of `range` like a record, and says whether it did. `None` if
    /// that fails.
    ///
    /// # Safety
    ///
    /// `range` must be device memory that may be written in the stream's order.
    #[allow(unused_variables)]
    unsafe fn fill(&self, stream: usize, range: crate::Range, byte: u8) -> Option<bool> {
        Some(false)
    }
}
