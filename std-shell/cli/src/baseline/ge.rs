//! GraphEngine's caching allocator: seven bins that never lend to each other.

use super::blocks::{BlockId, Blocks, Cache, List, State};

const MIB: u64 = 1 << 20;
/// The largest size of each bin but the last, which is also the size of its segments.
const EDGES: [u64; 6] =
    [MIB / 2, 8 * MIB + 512, 32 * MIB + 512, 128 * MIB + 512, 256 * MIB + 512, 512 * MIB + 512];

pub(super) fn place(blocks: &mut Blocks, bytes: u64, cache: Cache) -> Option<BlockId> {
    let size = bytes.max(1).next_multiple_of(512);
    let bin = EDGES.partition_point(|&edge| edge < size);
    let segment_size = EDGES.get(bin).copied().unwrap_or(size.next_multiple_of(1024 * MIB));
    let id = blocks.fit_or_grow(List { cache, bin: bin as u8 }, size, segment_size)?;
    let splits = 2 * size <= blocks[id].size;
    Some(blocks.convert(id, if splits { size } else { blocks[id].size }, State::Used))
}
