//! Bookkeeping out of a buffer that the caller lends, for targets with no OS.

use core::alloc::Layout;
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use linked_list_allocator::Heap;
use lock_api::RawMutex;

use super::source::TableSource;
use crate::lock::Mutex;
use crate::{Range, Refusal};

/// The list allocator needs room for one aligned hole record, and panics with less.
const SMALLEST_BUFFER: usize = 4 * size_of::<usize>();

/// A [`TableSource`] over one static buffer, guarded by the lock `L`. It is empty until [`lend`](Self::lend).
pub struct LentTables<L: RawMutex>(Mutex<L, Heap>);

impl<L: RawMutex> LentTables<L> {
    /// A source with no memory yet.
    #[must_use]
    pub const fn new() -> Self {
        Self(Mutex::new(Heap::empty()))
    }

    /// Lends the buffer. Refused if there already is one, or if it is shorter than four words.
    pub fn lend(&self, buffer: &'static mut [MaybeUninit<u8>]) -> Result<(), Refusal> {
        let mut heap = self.0.lock();
        if !heap.bottom().is_null() {
            return Err(Refusal::BadConfig("the tables already have a buffer"));
        }
        if buffer.len() < SMALLEST_BUFFER {
            return Err(Refusal::BadRange(Range::new(buffer.as_ptr() as u64, buffer.len() as u64)));
        }
        heap.init_from_slice(buffer);
        Ok(())
    }

    /// The bytes that tables take now.
    pub fn used(&self) -> usize {
        self.0.lock().used()
    }
}

impl<L: RawMutex> Default for LentTables<L> {
    fn default() -> Self {
        Self::new()
    }
}

// SAFETY: the heap hands out disjoint parts of a buffer that it alone owns, for ever.
unsafe impl<L: RawMutex + Sync> TableSource for LentTables<L> {
    fn allocate(&self, layout: Layout) -> Option<NonNull<u8>> {
        self.0.lock().allocate_first_fit(layout).ok()
    }

    unsafe fn deallocate(&self, ptr: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller passes what `allocate` returned, with its layout.
        unsafe { self.0.lock().deallocate(ptr, layout) }
    }
}

/// A source for one test.
#[cfg(test)]
pub(crate) fn plenty() -> &'static dyn TableSource {
    extern crate std;
    let tables = std::boxed::Box::leak(std::boxed::Box::new(LentTables::<spin::Mutex<()>>::new()));
    tables.lend(std::boxed::Box::leak(std::boxed::Box::new_uninit_slice(4 << 20))).unwrap();
    tables
}
