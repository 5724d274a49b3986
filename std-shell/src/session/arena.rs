//! A session's arena.

use couloir_core::{After, ArenaConfig, ArenaStats, Mark, Stream};

use super::block::{BlockMut, CoreHandle, HeapTables};
use crate::{Pool, Result};

/// A bump allocator for the blocks of one session or request, which are all freed together.
///
/// An allocation takes no lock unless it needs another chunk of the pool. Rewinding, resetting and dropping give
/// the chunks back in stream order, in O(chunks), so an idle arena holds nothing.
///
/// ```
/// let pool = couloir::Pool::host()?;
/// let mut arena = pool.arena(couloir::ArenaConfig::new())?;
/// for request in 0..3 {
///     let mut scratch = arena.allocate(4096)?;
///     scratch.write(0, &[request; 16])?;
///     arena.reset()?;
/// }
/// assert_eq!(pool.stats().live_bytes, 0);
/// # Ok::<(), couloir::Error>(())
/// ```
///
/// A block cannot outlive its arena:
///
/// ```compile_fail,E0505
/// # let arena = couloir::Pool::host()?.arena(couloir::ArenaConfig::new())?;
/// let block = arena.allocate(4096)?;
/// drop(arena);
/// block.addr();
/// # Ok::<(), couloir::Error>(())
/// ```
#[derive(derive_more::Debug)]
#[debug("Arena {{ config: {:?}, stats: {:?} }}", core.config(), self.stats())]
pub struct Arena {
    pub(super) core: couloir_core::Arena<CoreHandle>,
    alignment: u64,
}

impl Pool {
    /// An empty arena on this pool.
    pub fn arena(&self, config: ArenaConfig) -> Result<Arena> {
        self.ensure_not_gone()?;
        let core = couloir_core::Arena::new(CoreHandle(self.clone()), config, &HeapTables)?;
        Ok(Arena { core, alignment: self.properties().alignment })
    }
}

impl Arena {
    /// Allocates `size` bytes at the pool's alignment.
    #[inline]
    pub fn allocate(&self, size: u64) -> Result<BlockMut<'_>> {
        self.allocate_aligned(size, self.alignment)
    }

    /// Allocates `size` bytes at a multiple of `align`, a power of two that may be below the pool's.
    #[inline]
    pub fn allocate_aligned(&self, size: u64, align: u64) -> Result<BlockMut<'_>> {
        let addr = match self.bump(size, Some(align)) {
            Some(addr) => addr,
            None => self.allocate_slowly(size, align)?,
        };
        Ok(BlockMut { pool: self.pool(), addr, size })
    }

    /// Allocates only if that needs no call to the pool.
    #[inline(always)]
    pub fn bump(&self, size: u64, align: Option<u64>) -> Option<u64> {
        let bump = || self.core.bump(size, align.unwrap_or(self.alignment));
        (!self.pool().is_gone()).then(bump)?.map(|block| block.addr())
    }

    #[cold]
    fn allocate_slowly(&self, size: u64, align: u64) -> Result<u64> {
        self.pool().ensure_not_gone()?;
        Ok(self.core.allocate_aligned(size, align).map_err(|error| self.pool().explain(error))?.addr())
    }

    /// Says that the blocks allocated so far are also used on `stream`. Their memory is then reused only after
    /// the work that is queued there when they are freed.
    pub fn use_on(&self, stream: Stream) -> Result<()> {
        Ok(self.core.use_on(stream)?)
    }

    /// Marks the present point.
    pub fn mark(&self) -> Result<Mark> {
        Ok(self.core.mark()?)
    }

    /// Frees the blocks allocated since `mark`, after the work queued so far on their streams. The addresses of
    /// earlier blocks stay valid, and so does the mark.
    pub fn rewind(&mut self, mark: Mark) -> Result<()> {
        Ok(self.core.rewind(mark)?)
    }

    /// Frees every block, after the work queued so far on their streams.
    pub fn reset(&mut self) -> Result<()> {
        Ok(self.core.reset()?)
    }

    /// Frees every block, after the work that `after` names.
    pub fn reset_after(&mut self, after: After) -> Result<()> {
        Ok(self.core.reset_after(after)?)
    }

    /// What the arena has taken.
    #[must_use]
    pub fn stats(&self) -> ArenaStats {
        self.core.stats()
    }

    /// The pool that the chunks come from.
    #[inline]
    #[must_use]
    pub fn pool(&self) -> &Pool {
        &self.core.handle().0
    }
}
