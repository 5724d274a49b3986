//! PyTorch's caching allocator with its default settings.

use super::blocks::{BlockId, Blocks, Cache, List, State};

pub(super) const MIB: u64 = 1 << 20;
pub(super) const SMALL_POOL: u8 = 0;

/// The rounded size of a request, and the pool that serves it.
pub(super) fn classify(bytes: u64, cache: Cache) -> (u64, List) {
    let size = bytes.max(1).next_multiple_of(512);
    (size, List { cache, bin: u8::from(size > MIB) })
}

pub(super) fn place(blocks: &mut Blocks, bytes: u64, cache: Cache) -> Option<BlockId> {
    let (size, list) = classify(bytes, cache);
    let segment_size = match size {
        _ if list.bin == SMALL_POOL => 2 * MIB,
        _ if size < 10 * MIB => 20 * MIB,
        _ => size.next_multiple_of(2 * MIB),
    };
    let id = blocks.fit_or_grow(list, size, segment_size)?;
    let splits = list.bin == SMALL_POOL || blocks[id].size - size > MIB;
    Some(blocks.convert(id, if splits { size } else { blocks[id].size }, State::Used))
}
