//! A vector over a table source.

use core::alloc::Layout;
use core::ops::{Deref, DerefMut};
use core::ptr::{self, NonNull};

use super::source::TableSource;
use crate::Refusal;

/// A vector whose growth is explicit and can fail. None of its own methods can panic.
pub(crate) struct Table<T> {
    ptr: NonNull<T>,
    len: usize,
    capacity: usize,
    source: &'static dyn TableSource,
}

// SAFETY: a table owns its items, as a `Vec` does, and its source is `Sync`.
unsafe impl<T: Send> Send for Table<T> {}
// SAFETY: shared access gives out only `&T`.
unsafe impl<T: Sync> Sync for Table<T> {}

impl<T> Table<T> {
    pub(crate) const fn new(source: &'static dyn TableSource) -> Self {
        const { assert!(size_of::<T>() > 0) };
        Self { ptr: NonNull::dangling(), len: 0, capacity: 0, source }
    }

    pub(crate) fn source(&self) -> &'static dyn TableSource {
        self.source
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(crate) fn bytes(&self) -> u64 {
        (self.capacity * size_of::<T>()) as u64
    }

    /// Makes room for exactly `capacity` items in all, unless there is room already.
    pub(crate) fn reserve_exact(&mut self, capacity: usize) -> Result<(), Refusal> {
        if capacity <= self.capacity {
            return Ok(());
        }
        let layout = Layout::array::<T>(capacity).map_err(|_| Refusal::TablesFull)?;
        let grown = self.source.allocate(layout).ok_or(Refusal::TablesFull)?.cast::<T>();
        // SAFETY: the new allocation is distinct and larger. The items move there, so the old one holds none.
        unsafe {
            ptr::copy_nonoverlapping(self.ptr.as_ptr(), grown.as_ptr(), self.len);
            self.deallocate();
        }
        (self.ptr, self.capacity) = (grown, capacity);
        Ok(())
    }

    /// Makes room for `capacity` items in all: by doubling if the source allows, else by an eighth.
    /// Smaller steps would make growth quadratic.
    pub(crate) fn reserve(&mut self, capacity: usize) -> Result<(), Refusal> {
        if capacity <= self.capacity {
            return Ok(());
        }
        self.reserve_exact(capacity.max(self.capacity.saturating_mul(2)))
            .or_else(|_| self.reserve_exact(capacity.max(self.capacity + self.capacity / 8)))
    }

    pub(crate) fn push(&mut self, item: T) -> Result<(), Refusal> {
        self.reserve(self.len + 1)?;
        // SAFETY: `len < capacity`.
        unsafe { self.ptr.add(self.len).write(item) };
        self.len += 1;
        Ok(())
    }

    /// Inserts before `index`, or at the end if that is beyond it.
    pub(crate) fn insert(&mut self, index: usize, item: T) -> Result<(), Refusal> {
        self.push(item)?;
        // Swapping links no `memmove`, which would be an eighth of a small firmware's allocator.
        let mut moved = self.iter_mut().skip(index).rev();
        if let Some(mut above) = moved.next() {
            for below in moved {
                core::mem::swap(above, below);
                above = below;
            }
        }
        Ok(())
    }

    pub(crate) fn remove(&mut self, index: usize) -> Option<T> {
        if index >= self.len {
            return None;
        }
        self.len -= 1;
        // SAFETY: `index` held an item. It is read once, and the later ones close the gap.
        unsafe {
            let slot = self.ptr.as_ptr().add(index);
            let item = slot.read();
            ptr::copy(slot.add(1), slot, self.len - index);
            Some(item)
        }
    }

    pub(crate) fn truncate(&mut self, len: usize)
    where
        T: Copy,
    {
        self.len = self.len.min(len);
    }

    /// Lengthens the table to `len` with copies of `item`.
    pub(crate) fn extend_to(&mut self, len: usize, item: T) -> Result<(), Refusal>
    where
        T: Copy,
    {
        self.reserve_exact(len)?;
        while self.len < len {
            // SAFETY: `self.len < len <= capacity`.
            unsafe { self.ptr.add(self.len).write(item) };
            self.len += 1;
        }
        Ok(())
    }

    /// # Safety
    ///
    /// The allocation must hold no items, and must not be used again.
    unsafe fn deallocate(&mut self) {
        if let Ok(layout) = Layout::array::<T>(self.capacity)
            && self.capacity > 0
        {
            // SAFETY: `reserve_exact` got this pointer from this source, with this layout.
            unsafe { self.source.deallocate(self.ptr.cast(), layout) };
        }
    }
}

impl<T> Deref for Table<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the first `len` items are initialised, and the pointer is aligned even when dangling.
        unsafe { core::slice::from_raw_parts(self.ptr.as_ptr(), self.len) }
    }
}

impl<T> DerefMut for Table<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `&mut self` makes the access exclusive.
        unsafe { core::slice::from_raw_parts_mut(self.ptr.as_ptr(), self.len) }
    }
}

impl<T> Drop for Table<T> {
    fn drop(&mut self) {
        // SAFETY: the items are dropped once, here, and then their memory goes.
        unsafe {
            ptr::drop_in_place::<[T]>(&mut **self);
            self.deallocate();
        }
    }
}
