//! What the `check` feature can find wrong with a block that is freed or resized.

use core::alloc::Layout;

#[derive(Debug, thiserror::Error)]
pub(super) enum Misuse {
    #[error("double free: {addr:#x} is in the heap, but not allocated")]
    DoubleFree { addr: usize },
    #[error("foreign pointer: {addr:#x} is not in this heap")]
    Foreign { addr: usize },
    #[error("interior pointer: {addr:#x} is inside the block at {block:#x}")]
    Interior { addr: usize, block: usize },
    #[error("double free or stray pointer: {addr:#x} is in the heap's bookkeeping")]
    Bookkeeping { addr: usize },
    #[error(
        "wrong layout: {addr:#x} has {size} bytes aligned to {align}, not {} aligned to {}",
        given.size(),
        given.align()
    )]
    WrongLayout { addr: usize, size: usize, align: usize, given: Layout },
}

impl Misuse {
    /// Stops the program. The panic handler may allocate, so the heap's lock must be free.
    // A panic cannot unwind out of an `extern "C"` function, and must not out of a `GlobalAlloc`.
    #[cold]
    pub(super) extern "C" fn stop(&self) -> ! {
        panic!("couloir: {self}")
    }
}
