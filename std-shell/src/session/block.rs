//! What arenas and keyed tables share: their hold on the pool, their tables and their blocks.

use std::alloc::Layout;
use std::ops::Deref;
use std::ptr::NonNull;

use couloir_core::{Range, TableSource};

use crate::pool::CorePool;
use crate::{Pool, Result, error::check_bounds};

pub(super) struct CoreHandle(pub(super) Pool);

impl Deref for CoreHandle {
    type Target = CorePool;

    #[inline]
    fn deref(&self) -> &CorePool {
        self.0.core()
    }
}

/// These tables are small and short-lived, and never grow under a pool's lock.
pub(super) struct HeapTables;

// SAFETY: it passes on the global allocator's memory, and its promises.
unsafe impl TableSource for HeapTables {
    fn allocate(&self, layout: Layout) -> Option<NonNull<u8>> {
        // SAFETY: the size is not zero.
        (layout.size() > 0).then(|| NonNull::new(unsafe { std::alloc::alloc(layout) }))?
    }

    unsafe fn deallocate(&self, ptr: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller passes what `allocate` returned, with its layout.
        unsafe { std::alloc::dealloc(ptr.as_ptr(), layout) }
    }
}

/// The sole access to a block that something else owns: an [`Arena`](crate::Arena), or a [`Keyed`](crate::Keyed)
/// table that is loading it. Its contents start out arbitrary.
#[derive(Debug)]
pub struct BlockMut<'a> {
    pub(super) pool: &'a Pool,
    pub(super) addr: u64,
    pub(super) size: u64,
}

impl From<&BlockMut<'_>> for Range {
    fn from(block: &BlockMut<'_>) -> Self {
        Self::new(block.addr, block.size)
    }
}

impl BlockMut<'_> {
    /// The first address.
    #[inline]
    #[must_use]
    pub fn addr(&self) -> u64 {
        self.addr
    }

    /// The bytes asked for.
    #[inline]
    #[must_use]
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Waits for the work on the block's streams, then copies from `offset` into `bytes`.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the range is inside this block, and writing to it needs `&mut self`.
        self.locate(offset, bytes.len())?.map_or(Ok(()), |addr| unsafe { self.pool.read(addr, bytes) })
    }

    /// Waits for the work on the block's streams, then copies `bytes` to `offset`.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the range is inside this block, and `&mut self` excludes other uses.
        self.locate(offset, bytes.len())?.map_or(Ok(()), |addr| unsafe { self.pool.write(addr, bytes) })
    }

    /// The address of `len` bytes at `offset`, unless there are none.
    fn locate(&self, offset: u64, len: usize) -> Result<Option<u64>> {
        check_bounds(offset, len as u64, self.size).map(|()| (len > 0).then_some(self.addr + offset))
    }
}
