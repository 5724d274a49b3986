//! The `allocator-api2` face of a [`GlobalAlloc`]: it adds empty blocks and changes of alignment.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};

pub use {
    allocator_api2::alloc as v3, allocator_api2_newest::alloc as v4, allocator_api2_of_hashbrown::alloc as v2,
};

/// A block, unless nothing fits.
pub type Allocation = Option<NonNull<[u8]>>;

#[inline]
fn sized(block: *mut u8, layout: Layout) -> Allocation {
    NonNull::new(ptr::slice_from_raw_parts_mut(block, layout.size()))
}

/// Allocates, for any layout.
#[inline]
pub fn allocate(heap: &impl GlobalAlloc, layout: Layout, zeroed: bool) -> Allocation {
    let block = match layout.size() {
        0 => ptr::without_provenance_mut(layout.align()),
        // SAFETY: the size is not zero.
        _ if zeroed => unsafe { heap.alloc_zeroed(layout) },
        // SAFETY: the size is not zero.
        _ => unsafe { heap.alloc(layout) },
    };
    sized(block, layout)
}

/// Frees.
///
/// # Safety
///
/// `block` must be live, from [`allocate`] or [`reallocate`] on this heap, and have this layout.
#[inline]
pub unsafe fn deallocate(heap: &impl GlobalAlloc, block: NonNull<u8>, layout: Layout) {
    if layout.size() > 0 {
        // SAFETY: a block that is not empty came from the heap.
        unsafe { heap.dealloc(block.as_ptr(), layout) };
    }
}

/// Grows or shrinks.
///
/// # Safety
///
/// As for [`deallocate`], with the layout `old`.
#[inline]
pub unsafe fn reallocate(
    heap: &impl GlobalAlloc,
    block: NonNull<u8>,
    old: Layout,
    new: Layout,
) -> Allocation {
    // SAFETY: the caller's promise. Empty blocks reach neither `realloc` nor `dealloc`.
    unsafe {
        if old.align() == new.align() && old.size() > 0 && new.size() > 0 {
            return sized(heap.realloc(block.as_ptr(), old, new.size()), new);
        }
        let target = allocate(heap, new, false)?;
        block.copy_to_nonoverlapping(target.cast(), old.size().min(new.size()));
        deallocate(heap, block, old);
        Some(target)
    }
}

/// Repeats `impl` blocks for each version of `allocator-api2`, with its `Allocator` and `AllocError` in scope.
#[doc(hidden)]
#[macro_export]
macro_rules! for_each_allocator_api {
    (@in $version:ident $($item:item)*) => {
        const _: () = {
            use $crate::internal::allocator::$version::{AllocError, Allocator};

            $($item)*
        };
    };
    ($($item:item)*) => {
        $crate::for_each_allocator_api!(@in v2 $($item)*);
        $crate::for_each_allocator_api!(@in v3 $($item)*);
        $crate::for_each_allocator_api!(@in v4 $($item)*);
    };
}

/// Implements `Allocator` for a [`GlobalAlloc`] whose blocks stay valid when it is moved.
#[doc(hidden)]
#[macro_export]
macro_rules! allocator_from_global {
    ([$($generics:tt)*] $heap:ty) => {
        $crate::for_each_allocator_api! {
            use ::core::{alloc::Layout, ptr::NonNull};
            use $crate::internal::allocator::{allocate, deallocate, reallocate};

            // SAFETY: the heap's blocks do not lie in the value itself, and each call forwards its contract.
            unsafe impl<$($generics)*> Allocator for $heap {
                #[inline]
                fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
                    allocate(self, layout, false).ok_or(AllocError)
                }

                #[inline]
                fn allocate_zeroed(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
                    allocate(self, layout, true).ok_or(AllocError)
                }

                #[inline]
                unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
                    // SAFETY: a block is as long as was asked for, so only its own layout fits it.
                    unsafe { deallocate(self, block, layout) }
                }

                #[inline]
                unsafe fn grow(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Result<NonNull<[u8]>, AllocError> {
                    // SAFETY: as in `deallocate`.
                    unsafe { reallocate(self, block, old, new) }.ok_or(AllocError)
                }

                #[inline]
                unsafe fn shrink(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Result<NonNull<[u8]>, AllocError> {
                    // SAFETY: as in `deallocate`.
                    unsafe { reallocate(self, block, old, new) }.ok_or(AllocError)
                }
            }
        }
    };
}
