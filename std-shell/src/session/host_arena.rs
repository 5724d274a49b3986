//! An arena that collections can live in.

use std::alloc::Layout;
use std::ptr::{self, NonNull};

use couloir_core::{ArenaConfig, ArenaStats, Refusal};

use super::Arena;
use crate::{Pool, Result};

/// An [`Arena`] of host memory whose reference is an `allocator-api2` allocator. The pool refuses to close or
/// suspend until the arena is reset or dropped.
///
/// ```
/// let mut arena = couloir::Pool::host()?.host_arena(couloir::ArenaConfig::new())?;
/// let mut tokens = allocator_api2::vec::Vec::new_in(&arena);
/// tokens.extend(0..1000_u32);
/// drop(tokens);
/// arena.reset()?;
/// # Ok::<(), couloir::Error>(())
/// ```
#[derive(Debug)]
pub struct HostArena(Arena);

impl Pool {
    /// An empty arena for the CPU's own data, which takes no stream. Refused on device memory.
    pub fn host_arena(&self, mut config: ArenaConfig) -> Result<HostArena> {
        self.ensure_host_memory()?;
        if config.stream.is_some() {
            return Err(Refusal::BadConfig("a host arena is not ordered on a stream").into());
        }
        config.pinned = true;
        self.arena(config).map(HostArena)
    }
}

impl HostArena {
    /// Frees everything.
    pub fn reset(&mut self) -> Result<()> {
        initialise_freed_bytes();
        self.0.reset()
    }

    /// What the arena has taken.
    #[must_use]
    pub fn stats(&self) -> ArenaStats {
        self.0.stats()
    }

    #[cold]
    fn allocate_slowly(&self, layout: Layout) -> Option<u64> {
        match layout.size() {
            0 => Some(layout.align() as u64),
            size => self
                .0
                .core
                .allocate_aligned(size as u64, layout.align() as u64)
                .ok()
                .map(|block| block.addr()),
        }
    }
}

impl Drop for HostArena {
    fn drop(&mut self) {
        initialise_freed_bytes();
    }
}

/// Collections leave padding and other uninitialised bytes behind, which the pool's next user may read as `u8`.
#[inline]
fn initialise_freed_bytes() {
    // SAFETY: to the compiler this may write any exposed memory, so it stands for code that fills the freed blocks
    // with arbitrary bytes. The bytes that the hardware holds there are as good as any, so it need do nothing.
    unsafe { std::arch::asm!("", options(nostack, preserves_flags)) };
}

couloir_core::for_each_allocator_api! {
    // SAFETY: blocks are disjoint parts of pinned chunks of host memory. Freeing those needs `&mut HostArena`, which
    // cannot be had while any copy of this reference lives.
    unsafe impl Allocator for &HostArena {
        #[inline]
        fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
            let addr = match self.0.core.bump(layout.size() as u64, layout.align() as u64) {
                Some(block) => block.addr(),
                None => self.allocate_slowly(layout).ok_or(AllocError)?,
            };
            let start = NonNull::new(ptr::with_exposed_provenance_mut(addr as usize)).ok_or(AllocError)?;
            Ok(NonNull::slice_from_raw_parts(start, layout.size()))
        }

        #[inline]
        unsafe fn deallocate(&self, _: NonNull<u8>, _: Layout) {}
    }
}
