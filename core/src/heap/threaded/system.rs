//! What the threaded heap needs of the system and of the program around it.

use core::ptr::NonNull;

use super::guard::BadFree;
use crate::{Backend, Platform};

/// A backend of memory that the CPU touches, with the other services that a heap needs.
///
/// # Safety
///
/// The addresses that a pool gets from it or is given must be exposed, writable memory while they are mapped, its
/// capabilities true, and each method must do what it says.
pub unsafe trait HeapBackend: Backend {
    /// Runs a full memory barrier on every thread of the process, or returns `false`. Unless it `is_needed`, it is not worth any risk.
    fn barrier(&self, is_needed: bool) -> bool;

    /// How many threads can run at once.
    fn cpus(&self) -> usize;

    /// A clock that never goes back.
    fn milliseconds(&self) -> u64;

    /// What addresses must be multiples of for [`remap`](Self::remap), or `None` if it cannot work.
    fn remap_unit(&self) -> Option<usize>;

    /// Puts the pages behind up to `len` bytes at `from` behind `to`, and returns how many leading bytes it moved.
    /// Both ranges stay usable.
    ///
    /// # Safety
    ///
    /// The caller must own both ranges, which are whole units and disjoint.
    unsafe fn remap(&self, from: NonNull<u8>, to: NonNull<u8>, len: usize) -> usize;

    /// A mapping of `len` zeros that is no part of the pool.
    fn map_alone(&self, len: usize, align: usize) -> Option<NonNull<u8>>;

    /// Gives such a mapping the length `new`, with its contents. If it `may_move`, that can be to the start of any OS page.
    ///
    /// # Safety
    ///
    /// The mapping must be the caller's, and have `old` bytes.
    unsafe fn resize_alone(
        &self,
        block: NonNull<u8>,
        old: usize,
        new: usize,
        may_move: bool,
    ) -> Option<NonNull<u8>>;

    /// # Safety
    ///
    /// The mapping must have `len` bytes, and nothing may use it any more.
    unsafe fn unmap_alone(&self, block: NonNull<u8>, len: usize);
}

/// Where a heap reports to. No lock of the heap is held in these calls.
pub trait HeapPlatform: Platform {
    /// Ends the program.
    fn stop(&self, why: BadFree, block: NonNull<u8>) -> !;

    /// Whether a profile is being taken. Only then are the other calls made.
    fn is_sampling(&self) -> bool;

    /// Draws how many allocations of `size` bytes are to pass before one is sampled. It must not allocate.
    fn calls_until_sample(&self, size: usize) -> u32;

    /// The calling thread has allocated a sampled block. Returns whether that has been recorded.
    fn add_sample(&self, block: NonNull<u8>, size: usize) -> bool;

    /// Forgets a block, and returns whether it was sampled.
    fn remove_sample(&self, block: NonNull<u8>) -> bool;
}
