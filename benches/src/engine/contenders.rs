//! What replays a trace.

use couloir::backend::MemoryKind;
use couloir::{Config, Mode, Pool, Request, Stream};
use couloir_cli::dry::Dry;
use couloir_core::{Block, LentTables, Placer, Range};

/// `offset-allocator` counts in 32 bits, so it needs a unit of this size to span a device.
const UNIT: u64 = 512;
const RANGE: u64 = 1 << 40;

/// An allocator that a trace can be played on. Those without streams ignore them.
#[allow(missing_docs, unused_variables)]
pub trait Contender {
    const NAME: &str;
    type Block: Copy;

    fn new() -> Self;
    fn allocate(&mut self, bytes: u64, stream: u32) -> Self::Block;
    fn free(&mut self, block: Self::Block);
    fn address(block: Self::Block) -> u64;
    fn use_on(&mut self, block: Self::Block, stream: u32) {}
    fn step(&mut self) {}
}

/// The peer: a two-level segregated fit over one range, with no lock.
pub struct Offset(offset_allocator::Allocator);

impl Contender for Offset {
    const NAME: &str = "offset-allocator";
    type Block = offset_allocator::Allocation;

    fn new() -> Self {
        Self(offset_allocator::Allocator::new((RANGE / UNIT) as u32))
    }

    #[inline]
    fn allocate(&mut self, bytes: u64, _: u32) -> Self::Block {
        self.0.allocate(bytes.div_ceil(UNIT) as u32).expect("room")
    }

    #[inline]
    fn free(&mut self, block: Self::Block) {
        self.0.free(block);
    }

    fn address(block: Self::Block) -> u64 {
        u64::from(block.offset) * UNIT
    }
}

/// Placement alone, over the same range in the same units, freeing by a checked handle.
pub struct Placement(Placer);

impl Contender for Placement {
    const NAME: &str = "placer";
    type Block = Block;

    fn new() -> Self {
        let tables: &LentTables<spin::Mutex<()>> = Box::leak(Box::default());
        tables.lend(Box::leak(Box::new_uninit_slice(64 << 20))).expect("a buffer");
        let mut placer = Placer::new(UNIT, tables);
        placer.add_range(Range::new(0, RANGE)).expect("a range");
        Self(placer)
    }

    #[inline]
    fn allocate(&mut self, bytes: u64, _: u32) -> Block {
        self.0.allocate(bytes, 1).expect("room")
    }

    #[inline]
    fn free(&mut self, block: Block) {
        self.0.free(block).expect("a live block");
    }

    fn address(block: Block) -> u64 {
        block.addr()
    }
}

/// The whole pool in `steady` on the dry backend: its lock, pages, streams and counters, freeing by address.
pub struct LockedPool(Pool);

impl Contender for LockedPool {
    const NAME: &str = "pool";
    type Block = u64;

    fn new() -> Self {
        let mut config = Config::default();
        (config.mode, config.use_env) = (Some(Mode::Steady), false);
        Self(Pool::with_driver(Dry::new(MemoryKind::Pages, 0), &config).expect("a pool"))
    }

    #[inline]
    fn allocate(&mut self, bytes: u64, stream: u32) -> u64 {
        self.0.allocate(Request::new(bytes).on(Stream::new(stream.into()))).expect("room")
    }

    #[inline]
    fn free(&mut self, block: u64) {
        self.0.free(block).expect("a live block");
    }

    fn address(block: u64) -> u64 {
        block
    }

    fn use_on(&mut self, block: u64, stream: u32) {
        self.0.use_on(block, Stream::new(stream.into())).expect("a live block");
    }

    fn step(&mut self) {
        // SAFETY: no work is ever queued on the dry backend.
        unsafe { self.0.all_streams_finished() };
    }
}
