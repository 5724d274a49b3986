//! PyTorch's caching allocator with expandable segments: reserved addresses, mapped page by page.

use super::blocks::{Block, BlockId, Blocks, Cache, List, State};
use super::torch::{MIB, SMALL_POOL, classify};
use crate::trace::limits::LIVE_BYTES;

fn page_size(list: List) -> u64 {
    if list.bin == SMALL_POOL { 2 * MIB } else { 20 * MIB }
}

/// With `npu`, a block of 2 MiB or more moves up to a multiple of 16 KiB if it still fits, as in torch_npu.
pub(super) fn place(blocks: &mut Blocks, bytes: u64, cache: Cache, npu: bool) -> Option<BlockId> {
    let (size, list) = classify(bytes, cache);
    let mut id = best_fit(blocks, list, size).or_else(|| grow(blocks, list, size))?;
    let gap = blocks[id].address.next_multiple_of(16 << 10) - blocks[id].address;
    if npu && size >= 2 * MIB && gap > 0 && gap + size <= blocks[id].size {
        id = blocks.split(id, gap);
    }
    Some(blocks.convert(id, size, State::Used))
}

/// A block that could grow counts as that much larger, so it tends to be used last.
fn best_fit(blocks: &Blocks, list: List, size: u64) -> Option<BlockId> {
    let extended = |id: BlockId| {
        let room = blocks[id].after.filter(|&after| blocks[after].state == State::Unmapped);
        blocks[id].size + room.map_or(0, |after| blocks[after].size)
    };
    let mut fits = blocks.fits(list, size);
    let mut best = fits.next()?;
    for next in fits {
        if extended(next) >= extended(best) {
            break;
        }
        best = next;
    }
    Some(best)
}

/// Maps the missing pages of the lowest run of free and unmapped blocks that covers `size`.
fn grow(blocks: &mut Blocks, list: List, size: u64) -> Option<BlockId> {
    let page = page_size(list);
    let start_of =
        |id: BlockId| blocks[id].before.filter(|&before| blocks[before].state == State::Free).unwrap_or(id);
    let run = blocks.unmapped(list).map(start_of).find(|&start| covers(blocks, start, size));
    let mut id = match run {
        Some(start) => start,
        None => {
            let capacity = blocks.limit.map_or(LIVE_BYTES, |limit| limit.min(LIVE_BYTES));
            let reserved = (capacity + capacity / 8).max(size).next_multiple_of(page);
            blocks.reserve(list, reserved, page, State::Unmapped)?
        }
    };
    while blocks[id].state == State::Unmapped || blocks[id].size < size {
        let (gap, missing) = match blocks[id].state {
            State::Unmapped => (id, size),
            _ => (blocks[id].after?, size - blocks[id].size),
        };
        let mapped = missing.next_multiple_of(page).min(blocks[gap].size);
        blocks.take_pages(mapped, page)?;
        id = blocks.convert(gap, mapped, State::Free);
    }
    Some(id)
}

fn covers(blocks: &Blocks, start: BlockId, size: u64) -> bool {
    let mut covered = 0;
    std::iter::successors(Some(start), |&id| blocks[id].after)
        .take_while(|&id| blocks[id].state != State::Used)
        .any(|id| {
            covered += blocks[id].size;
            covered >= size
        })
}

/// The offset and length of the pages that lie wholly inside a block.
pub(super) fn inner_pages(block: Block) -> (u64, u64) {
    let page = page_size(block.list);
    let (start, end) = (block.address.next_multiple_of(page), (block.address + block.size) / page * page);
    (start - block.address, end.saturating_sub(start))
}

pub(super) fn unmap_free_pages(blocks: &mut Blocks) {
    for id in blocks.releasable().collect::<Vec<_>>() {
        let (offset, length) = inner_pages(blocks[id]);
        if length == 0 {
            continue;
        }
        let pages = if offset == 0 { id } else { blocks.split(id, offset) };
        let gap = blocks.convert(pages, length, State::Unmapped);
        blocks.give_back_pages(length, page_size(blocks[gap].list));
        if blocks.is_whole_segment(gap) {
            blocks.unreserve(gap);
        }
    }
}
