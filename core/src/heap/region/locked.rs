//! The heap as users see it: the state behind a lock.

use core::alloc::{GlobalAlloc, Layout};
use core::mem::MaybeUninit;
use core::ops::DerefMut;
use core::ptr::NonNull;

use lock_api::RawMutex;

use super::state::{HeapStats, State};
use crate::heap::or_null;
use crate::lock::Mutex;
use crate::{Corruption, Refusal};

/// A [`GlobalAlloc`] and `allocator-api2` allocator over memory that the caller lends, guarded by the lock `L`,
/// such as `Spin` or `CriticalSection`.
///
/// Blocks have no header. Small ones come from slabs where that pays, and the rest from a [`Placer`](crate::Placer).
/// The bookkeeping lives in the regions too, so the first must have about 3 KiB, and is useful from 8 KiB. When
/// nothing fits, the result is null.
///
/// With the `check` feature, a double free, a foreign or interior pointer or a wrong layout stops the program with a
/// message.
///
/// ```
/// use core::mem::MaybeUninit;
/// use couloir_core::{Heap, Spin};
///
/// const SIZE: usize = 1 << 20;
/// static mut REGION: [MaybeUninit<u8>; SIZE] = [MaybeUninit::uninit(); SIZE];
///
/// #[global_allocator]
/// // SAFETY: nothing else uses `REGION`.
/// static HEAP: Heap<Spin> = unsafe { Heap::with_region((&raw mut REGION).cast(), SIZE) };
///
/// fn main() {
///     let squares: Vec<u64> = (0..1000).map(|n| n * n).collect();
///     assert!(HEAP.stats().live_bytes >= size_of_val(&*squares));
/// }
/// ```
pub struct Heap<L: RawMutex> {
    state: Mutex<L, State>,
}

// SAFETY: the state is `Send`, and reached only under the lock.
unsafe impl<L: RawMutex + Sync> Sync for Heap<L> {}

impl<L: RawMutex> Heap<L> {
    /// A heap with no memory yet.
    #[must_use]
    pub const fn new() -> Self {
        // SAFETY: no memory is lent.
        unsafe { Self::with_region(core::ptr::null_mut(), 0) }
    }

    /// A heap over the `len` bytes at `start`, which it first touches when it is first used. If they are too few
    /// for the bookkeeping, the heap has no memory.
    ///
    /// # Safety
    ///
    /// As for [`add_raw_region`](Self::add_raw_region).
    #[must_use]
    pub const unsafe fn with_region(start: *mut u8, len: usize) -> Self {
        let region = match NonNull::new(start) {
            Some(start) => Some((start, len)),
            None => None,
        };
        // SAFETY: the caller's promise.
        Self { state: Mutex::new(unsafe { State::new(region) }) }
    }

    /// Lends more memory, of any alignment. A block never spans two regions.
    ///
    /// A first region that cannot hold the bookkeeping is refused, and so is a later one without 16 aligned bytes.
    pub fn add_region(&self, region: &'static mut [MaybeUninit<u8>]) -> Result<(), Refusal> {
        // SAFETY: the exclusive borrow lasts for ever.
        unsafe { self.add_raw_region(region.as_mut_ptr().cast(), region.len()) }
    }

    /// Like [`add_region`](Self::add_region), for a linker section or a carve-out. Overlap is refused.
    ///
    /// # Safety
    ///
    /// The memory must be readable and writable, and nothing else may use it for as long as the heap or any of
    /// its blocks is used.
    pub unsafe fn add_raw_region(&self, start: *mut u8, len: usize) -> Result<(), Refusal> {
        // SAFETY: the caller's promise.
        unsafe { self.state.lock().add_region(start, len) }
    }

    /// Sizes the bookkeeping for `blocks` large blocks and slabs now, so that until there are more, no call has
    /// to grow it and every call takes bounded time.
    pub fn reserve(&self, blocks: u32) -> Result<(), Refusal> {
        self.state.lock().reserve(blocks)
    }

    /// Allocates without waiting for the lock: [`Refusal::Busy`] if it is held, as when an interrupt lands inside
    /// another call, and [`Refusal::NoRoom`] if nothing fits.
    pub fn try_allocate(&self, layout: Layout) -> Result<NonNull<u8>, Refusal> {
        if layout.size() == 0 {
            return Err(Refusal::ZeroSize);
        }
        self.state.try_lock().ok_or(Refusal::Busy)?.allocate(layout).ok_or(Refusal::NoRoom)
    }

    /// Frees without waiting for the lock. After [`Refusal::Busy`] the block is still the caller's.
    ///
    /// # Safety
    ///
    /// `block` must be live, from this heap, and have this layout.
    pub unsafe fn try_deallocate(&self, block: NonNull<u8>, layout: Layout) -> Result<(), Refusal> {
        let state = self.state.try_lock().ok_or(Refusal::Busy)?;
        // SAFETY: the caller's promise.
        unsafe { checked(state, block.as_ptr(), layout).free(block, layout) };
        Ok(())
    }

    /// The figures, in a time that does not grow with the number of blocks. Cached slots go back first, so
    /// that slabs with no live block count as free.
    pub fn stats(&self) -> HeapStats {
        self.state.lock().stats()
    }

    /// Checks the placement tables, in O(n log n).
    pub fn check(&self) -> Result<(), Corruption> {
        self.state.lock().check()
    }
}

/// Passes the locked state on. With the `check` feature it stops the program instead, after unlocking, unless a live
/// block of this layout starts at `block`.
#[inline(always)]
#[cfg_attr(not(feature = "check"), expect(unused_mut, unused_variables))]
fn checked<G: DerefMut<Target = State>>(mut state: G, block: *mut u8, layout: Layout) -> G {
    #[cfg(feature = "check")]
    if let Err(misuse) = state.verify(block, layout) {
        drop(state);
        misuse.stop();
    }
    state
}

impl<L: RawMutex> Default for Heap<L> {
    fn default() -> Self {
        Self::new()
    }
}

// SAFETY: live blocks are disjoint parts of the regions that fit their layouts, and nothing unwinds.
unsafe impl<L: RawMutex> GlobalAlloc for Heap<L> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        or_null(self.state.lock().allocate(layout))
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller passes a live block with its layout.
        unsafe { checked(self.state.lock(), block, layout).free(NonNull::new_unchecked(block), layout) };
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, old: Layout, size: usize) -> *mut u8 {
        let mut state = checked(self.state.lock(), block, old);
        // SAFETY: the caller passes a valid size and a live block, which has the layout `old` until it is resized.
        let target = or_null(unsafe {
            let (at, new) =
                (NonNull::new_unchecked(block), Layout::from_size_align_unchecked(size, old.align()));
            if state.resize(at, old, new, false) {
                return block;
            }
            state.allocate(new).or_else(|| state.resize(at, old, new, true).then_some(at))
        });
        drop(state);
        if target != block && !target.is_null() {
            // SAFETY: both blocks are live and distinct. The copy runs with the lock released.
            unsafe {
                block.copy_to_nonoverlapping(target, old.size().min(size));
                self.dealloc(block, old);
            }
        }
        target
    }
}

crate::allocator_from_global!([L: RawMutex] Heap<L>);
