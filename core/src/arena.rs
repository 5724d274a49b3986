//! A session's blocks: bumped out of chunks of a pool, and freed together.

use core::cell::{Cell, RefCell};
use core::marker::PhantomData;

use crate::handle::ErrorOf;
use crate::table::Table;
use crate::{After, Block, Capabilities, Check, Error, PoolHandle, Refusal, Request, Stream, TableSource};

/// Chunks double up to this size, which bounds what an arena holds and does not use.
const LARGEST_CHUNK: u64 = 8 << 20;
/// Up to this size, a block that wraps round the address space cannot end above where it began, at any alignment.
const LARGEST_BUMP: u64 = 1 << 62;
/// A smaller unused end of a chunk is not worth a call to the pool.
const SMALLEST_OFFCUT: u64 = 32 << 10;

/// An arena's settings. Start from [`ArenaConfig::new`] and set what differs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ArenaConfig {
    /// The stream whose work uses the blocks. Without one, a reset says that the work on them is done.
    pub stream: Option<Stream>,
    /// The most that the blocks may take, counting the alignment and padding between them. Default: no limit.
    pub quota: Option<u64>,
    /// The size of the first chunk. Later ones double, up to 8 MiB. Default: 256 KiB.
    pub chunk_size: u64,
    /// The [tag](Request::tag) of the chunks.
    pub tag: u16,
    /// Whether the chunks are [pinned](crate::Pool::pin), so that the pool cannot close or suspend under them.
    pub pinned: bool,
}

impl ArenaConfig {
    /// The defaults.
    #[must_use]
    pub const fn new() -> Self {
        Self { stream: None, quota: None, chunk_size: 256 << 10, tag: 0, pinned: false }
    }
}

impl Default for ArenaConfig {
    fn default() -> Self {
        Self::new()
    }
}

/// A block that lives until its [`Arena`] is rewound, reset or dropped.
#[derive(Debug, PartialEq, Eq)]
pub struct ArenaBlock<'a> {
    addr: u64,
    size: u64,
    arena: PhantomData<&'a ()>,
}

impl ArenaBlock<'_> {
    /// The first address.
    #[inline]
    #[must_use]
    pub const fn addr(&self) -> u64 {
        self.addr
    }

    /// The bytes asked for.
    #[inline]
    #[must_use]
    pub const fn size(&self) -> u64 {
        self.size
    }
}

/// A point to [rewind](Arena::rewind) to. It goes stale once the arena is reset, or rewound to an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Mark {
    serial: u64,
    last: u64,
}

impl Mark {
    /// The mark as plain integers, for passing through C.
    #[must_use]
    pub const fn to_parts(self) -> [u64; 2] {
        [self.serial, self.last]
    }

    /// The mark with these [parts](Self::to_parts). It is checked where it is used.
    pub const fn from_parts([serial, last]: [u64; 2]) -> Self {
        Self { serial, last }
    }
}

/// What an arena has taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ArenaStats {
    /// Bytes in blocks, with their alignment and padding.
    pub used_bytes: u64,
    /// Bytes in chunks.
    pub held_bytes: u64,
    /// The number of chunks.
    pub chunks: u64,
}

#[derive(Clone, Copy)]
struct Chunk {
    block: Block,
    size: u64,
    /// The arena just before this chunk was added.
    before: Position,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Position {
    chunks: usize,
    last: u64,
    /// Totals up to `last`, and of the chunks before the one that it lies in.
    used: u64,
    held_earlier: u64,
}

struct Records {
    chunks: Table<Chunk>,
    /// The marks that are not stale, by rising serial number.
    marks: Table<(u64, Position)>,
    serial: u64,
}

/// A bump allocator over chunks of a [`Pool`](crate::Pool).
///
/// An allocation takes no lock unless it needs a chunk. Rewinding and resetting give chunks straight back to the
/// pool, in stream order and in O(chunks), so an idle arena holds nothing and a repeated session finds its
/// memory warm.
///
/// A block cannot outlive its arena:
///
/// ```compile_fail,E0502
/// # fn session<H: couloir_core::PoolHandle>(mut arena: couloir_core::Arena<H>) {
/// let block = arena.allocate(100).ok().unwrap();
/// arena.reset().unwrap();
/// block.addr();
/// # }
/// ```
pub struct Arena<H: PoolHandle> {
    /// The last byte in use and the last that may be, in the newest chunk. Unlike ends, they cannot overflow.
    last: Cell<u64>,
    limit: Cell<u64>,
    padding: u64,
    alignment: u64,
    /// The CPU does not queue behind the stream's work.
    cpu_races_stream: bool,
    config: ArenaConfig,
    records: RefCell<Records>,
    pool: H,
}

impl<H: PoolHandle> Arena<H> {
    /// An arena that holds nothing yet. It keeps 64 bytes a chunk and 40 a mark in `tables`.
    pub fn new(pool: H, config: ArenaConfig, tables: &'static dyn TableSource) -> Result<Self, Refusal> {
        let properties = pool.pool().properties()?;
        let cpu_races_stream = config.stream.is_some()
            && properties.capabilities.contains(Capabilities::CPU_ACCESS | Capabilities::FENCES);
        Ok(Self {
            last: Cell::new(0),
            limit: Cell::new(0),
            padding: properties.tail_padding,
            alignment: properties.alignment,
            cpu_races_stream,
            config,
            records: RefCell::new(Records {
                chunks: Table::new(tables),
                marks: Table::new(tables),
                serial: 0,
            }),
            pool,
        })
    }

    /// Allocates `size` bytes at the backend's alignment.
    #[inline]
    pub fn allocate(&self, size: u64) -> Result<ArenaBlock<'_>, ErrorOf<H>> {
        self.allocate_aligned(size, self.alignment)
    }

    /// Allocates `size` bytes at a multiple of `align`, a power of two that may be below the backend's.
    #[inline]
    pub fn allocate_aligned(&self, size: u64, align: u64) -> Result<ArenaBlock<'_>, ErrorOf<H>> {
        match self.bump(size, align) {
            Some(block) => Ok(block),
            None => self.add_chunk(size, align).map(|addr| ArenaBlock { addr, size, arena: PhantomData }),
        }
    }

    /// Allocates only if that needs no call to the pool.
    #[inline(always)]
    pub fn bump(&self, size: u64, align: u64) -> Option<ArenaBlock<'_>> {
        if size.wrapping_sub(1) >= LARGEST_BUMP || !align.is_power_of_two() {
            return None;
        }
        // Comparing with the old cursor, not the carry, keeps its load a plain one, which a CPU forwards twice as fast.
        let previous = self.last.get();
        let before = previous | (align - 1);
        let last = before.wrapping_add(size + self.padding);
        if last <= previous || last > self.limit.get() {
            return None;
        }
        self.last.set(last);
        Some(ArenaBlock { addr: before + 1, size, arena: PhantomData })
    }

    /// Says that the blocks allocated so far are also used on `stream`. Their memory is then reused only after
    /// the work that is queued there when they are freed.
    pub fn use_on(&self, stream: Stream) -> Result<(), Refusal> {
        if self.config.stream == Some(stream) {
            return Ok(());
        }
        self.records()?.chunks.iter().try_for_each(|chunk| self.pool.pool().use_on(chunk.block, stream))
    }

    /// Marks the present point.
    pub fn mark(&self) -> Result<Mark, Refusal> {
        let records = &mut *self.records()?;
        let here = self.position(records);
        if records.marks.last().is_none_or(|&(_, newest)| newest != here) {
            records.marks.push((records.serial + 1, here))?;
            records.serial += 1;
        }
        Ok(Mark { serial: records.marks.last().map_or(0, |&(serial, _)| serial), last: here.last })
    }

    /// Frees the blocks allocated since `mark`, after the work queued so far on their streams. The addresses of
    /// earlier blocks stay valid, and so does the mark.
    pub fn rewind(&mut self, mark: Mark) -> Result<(), Refusal> {
        let marks = &mut self.records.get_mut().marks;
        let index = marks.partition_point(|&(serial, _)| serial < mark.serial);
        let known = marks.get(index).filter(|(serial, at)| (*serial, at.last) == (mark.serial, mark.last));
        let (_, target) = *known.ok_or(Refusal::StaleMark)?;
        marks.truncate(index + 1);
        self.free_chunks(target.chunks, After::OwnStream)?;
        let limit = self.records()?.chunks.last().map_or(0, |chunk| match self.is_fenced(chunk) {
            true => target.last,
            false => chunk.block.addr() + (chunk.size - 1) + self.padding,
        });
        self.last.set(target.last);
        self.limit.set(limit);
        Ok(())
    }

    /// Frees every block, after the work queued so far on their streams. Dropping the arena does the same.
    pub fn reset(&mut self) -> Result<(), Refusal> {
        self.reset_after(After::OwnStream)
    }

    /// Frees every block, after the work that `after` names. If the pool refuses a chunk, the arena keeps that
    /// one and those before it, and the call can be repeated.
    pub fn reset_after(&mut self, after: After) -> Result<(), Refusal> {
        self.records.get_mut().marks.truncate(0);
        self.free_chunks(0, after)
    }

    /// What the arena has taken, in O(1).
    pub fn stats(&self) -> ArenaStats {
        self.records().map_or(ArenaStats::default(), |records| {
            let here = self.position(&records);
            let held_bytes = here.held_earlier + records.chunks.last().map_or(0, |chunk| chunk.size);
            ArenaStats { used_bytes: here.used, held_bytes, chunks: here.chunks as u64 }
        })
    }

    /// The settings.
    pub fn config(&self) -> &ArenaConfig {
        &self.config
    }

    /// The handle of the pool.
    #[inline]
    pub fn handle(&self) -> &H {
        &self.pool
    }

    /// It is busy only if the backend has called back into this arena.
    fn records(&self) -> Result<core::cell::RefMut<'_, Records>, Refusal> {
        self.records.try_borrow_mut().map_err(|_| Refusal::Busy)
    }

    /// Whether work that the next block would not be ordered after may be using `chunk`, so that only the pool can recycle it.
    /// The pool is asked, since a copy declares its stream there and not to the arena.
    fn is_fenced(&self, chunk: &Chunk) -> bool {
        self.cpu_races_stream || self.pool.pool().is_shared(chunk.block).unwrap_or(true)
    }

    fn position(&self, records: &Records) -> Position {
        let (chunks, last) = (records.chunks.len(), self.last.get());
        let Some((newest, earlier)) = records.chunks.split_last() else { return Position::default() };
        Position {
            chunks,
            last,
            used: newest.before.used + (last - newest.block.addr() + 1),
            held_earlier: newest.before.held_earlier + earlier.last().map_or(0, |chunk| chunk.size),
        }
    }

    /// Takes a chunk that starts with the block asked for.
    #[cold]
    #[inline(never)]
    fn add_chunk(&self, size: u64, align: u64) -> Result<u64, ErrorOf<H>> {
        if size == 0 {
            return Err(Refusal::ZeroSize.into());
        }
        if !align.is_power_of_two() {
            return Err(Refusal::BadAlignment(align).into());
        }
        let (pool, records) = (self.pool.pool(), &mut *self.records()?);
        let before = self.position(records);
        let needed = before.used.checked_add(size).ok_or(Refusal::TooLarge(size))?;
        let quota = self.config.quota.unwrap_or(u64::MAX);
        if needed > quota {
            return Err(Refusal::QuotaExceeded { quota, needed }.into());
        }
        records.chunks.reserve(before.chunks.max(3) + 1)?;
        if let Some(newest) = records.chunks.last_mut() {
            self.return_offcut(newest);
        }

        // The size follows from the blocks alone, so a repeated session asks the pool for the same chunks.
        let usual = before.used.min(LARGEST_CHUNK).next_power_of_two().max(self.config.chunk_size);
        // The pool checks whole chunks, so under checks each block is one.
        let usual = if pool.check_level() >= Check::Blocks { size } else { usual };
        let mut len = usual.min(quota - before.used).max(size);
        let block = loop {
            match pool.allocate(Request::new(len).align(align).on(self.config.stream).tag(self.config.tag)) {
                Err(Error::OutOfMemory(_)) if len > size => len = (len / 8).max(size),
                result => break result?,
            }
        };
        if self.config.pinned {
            pool.pin(block).inspect_err(|_| _ = pool.free(block))?;
        }
        records.chunks.push(Chunk { block, size: len, before })?;
        // The pool's padding after the chunk serves its last block.
        self.last.set(block.addr() + (size - 1) + self.padding);
        self.limit.set(block.addr() + (len - 1) + self.padding);
        Ok(block.addr())
    }

    /// Gives the pool the unused end of a chunk that is being left behind.
    fn return_offcut(&self, chunk: &mut Chunk) {
        let used = self.last.get() - chunk.block.addr() + 1 - self.padding;
        let worthwhile = chunk.size - used >= SMALLEST_OFFCUT.max(chunk.size / 64);
        if worthwhile && !self.is_fenced(chunk) && self.pool.pool().resize(chunk.block, used).is_ok() {
            chunk.size = used;
            self.limit.set(self.last.get());
        }
    }

    fn free_chunks(&mut self, keep: usize, after: After) -> Result<(), Refusal> {
        let (pool, chunks) = (self.pool.pool(), &mut self.records.get_mut().chunks);
        while let Some(&Chunk { block, before, .. }) = chunks.last().filter(|_| chunks.len() > keep) {
            if self.config.pinned {
                pool.unpin(block)?;
            }
            let freed = pool.free_after(block, after);
            // A chunk that has lost its pin must never be bumped from again, so it is left to the pool.
            if freed.is_ok() || self.config.pinned && pool.pin(block).is_err() {
                chunks.remove(before.chunks);
                self.last.set(before.last);
                self.limit.set(before.last);
            }
            freed?;
        }
        Ok(())
    }
}

impl<H: PoolHandle> Drop for Arena<H> {
    fn drop(&mut self) {
        let pool = self.pool.pool();
        // A chunk that somebody else has pinned stays allocated, and a closed pool has nothing left to free.
        for chunk in self.records.get_mut().chunks.iter().rev() {
            if self.config.pinned {
                let _ = pool.unpin(chunk.block);
            }
            let _ = pool.free(chunk.block);
        }
    }
}
