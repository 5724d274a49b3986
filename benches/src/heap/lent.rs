//! Heaps over a lent region, all under the same spin lock.

use std::alloc::{GlobalAlloc, Layout};
use std::ops::Deref;
use std::ptr::{NonNull, null_mut};

use couloir_core::{Heap, Spin};

/// couloir's heap.
pub type SpinHeap = Heap<Spin>;
/// `talc`, with its default size classes.
pub type SpinTalc = talc::TalcLock<Spin, talc::source::Manual>;

/// `rlsf`, with 32 classes to an octave.
pub struct LockedTlsf(spin::mutex::SpinMutex<rlsf::Tlsf<'static, u32, u32, 28, 32>>);

// SAFETY: each call forwards its contract.
unsafe impl GlobalAlloc for LockedTlsf {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.lock().allocate(layout).map_or(null_mut(), NonNull::as_ptr)
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller passes a live block.
        unsafe { self.0.lock().deallocate(NonNull::new_unchecked(block), layout.align()) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller passes a live block and a valid size.
        unsafe {
            let new = Layout::from_size_align_unchecked(size, layout.align());
            self.0.lock().reallocate(NonNull::new_unchecked(block), new).map_or(null_mut(), NonNull::as_ptr)
        }
    }
}

/// A heap that can be put over a region.
pub trait OverRegion: GlobalAlloc {
    /// Its name in reports.
    const NAME: &str;

    /// # Safety
    ///
    /// The region must be the heap's alone, and outlive it.
    unsafe fn over(region: NonNull<[u8]>) -> Self;
}

impl OverRegion for SpinHeap {
    const NAME: &str = "couloir";

    unsafe fn over(region: NonNull<[u8]>) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::with_region(region.cast().as_ptr(), region.len()) }
    }
}

impl OverRegion for SpinTalc {
    const NAME: &str = "talc";

    unsafe fn over(region: NonNull<[u8]>) -> Self {
        let talc = Self::new(talc::source::Manual);
        // SAFETY: the caller's promise.
        unsafe { talc.lock().claim(region.cast().as_ptr(), region.len()) }.expect("talc takes the region");
        talc
    }
}

impl OverRegion for LockedTlsf {
    const NAME: &str = "rlsf";

    unsafe fn over(region: NonNull<[u8]>) -> Self {
        let mut tlsf = rlsf::Tlsf::new();
        // SAFETY: the caller's promise.
        unsafe { tlsf.insert_free_block_ptr(region) }.expect("rlsf takes the region");
        Self(spin::mutex::SpinMutex::new(tlsf))
    }
}

/// A heap together with its region, whose pages are already faulted in.
pub struct Lent<A> {
    heap: A,
    _region: Vec<u8>,
}

impl<A: OverRegion> Lent<A> {
    /// A heap over `len` bytes.
    pub fn new(len: usize) -> Self {
        let mut region = vec![1; len];
        // SAFETY: the vector is not touched again, and is dropped after the heap.
        Self { heap: unsafe { A::over(NonNull::from(&mut region[..])) }, _region: region }
    }
}

impl<A> Deref for Lent<A> {
    type Target = A;

    fn deref(&self) -> &A {
        &self.heap
    }
}
