//! Recently freed large blocks, kept whole for the next request of about their size.
//!
//! Merging a block and splitting it off again costs several times what the rest of a call does. To the placer a
//! cached block is still live, and the links are in its records, so the block's own memory is not touched.

use crate::Placer;
use crate::placement::class_of;
use crate::table::{Id, NIL};

/// The lengths that are kept, in the placer's classes of sixteen to an octave.
const SHORTEST: u64 = 1 << 10;
const CLASSES: usize = 7 * 16;
/// The most blocks in one class.
const DEPTH: u8 = 8;
/// The most cached blocks that a growing block swallows.
const NEIGHBOURS_TRIED: usize = 4;

pub(super) struct LargeCache {
    /// Two more than the classes, always empty, so that looking above a class needs no check.
    heads: [Id; CLASSES + 2],
    depths: [u8; CLASSES + 2],
    bytes: u64,
    /// The class that gave up a block last.
    last_evicted: usize,
}

#[inline(always)]
fn class(len: u64) -> Option<usize> {
    Some(class_of(len).wrapping_sub(class_of(SHORTEST))).filter(|&class| class < CLASSES)
}

/// Out of line, so that caching a block saves no registers for it.
#[inline(never)]
fn free(placer: &mut Placer, id: Id) {
    placer.free_node(id);
}

impl LargeCache {
    pub(super) const EMPTY: Self =
        Self { heads: [NIL; CLASSES + 2], depths: [0; CLASSES + 2], bytes: 0, last_evicted: 0 };

    /// The address of a block that holds `size` bytes and is at most two classes larger.
    #[inline(always)]
    pub(super) fn take(&mut self, placer: &Placer, size: u64) -> Option<u64> {
        let own = class(size)?;
        // Written as arithmetic, since a branch on either would be a guess.
        let too_short = placer.space.nodes[self.heads[own]].len < size;
        let class = own + usize::from(too_short) + usize::from(too_short & (self.heads[own + 1] == NIL));
        self.pop(placer, class).map(|id| placer.space.nodes[id].addr)
    }

    /// Keeps the live block `id`, or frees it. Nothing is kept once the heap is three quarters full, and never
    /// more than a sixteenth of the heap.
    #[inline(always)]
    pub(super) fn keep_or_free(&mut self, placer: &mut Placer, id: Id) {
        let (len, sixteenth) = (placer.space.nodes[id].len, placer.capacity() / 16);
        let class = match class(len) {
            Some(class) if self.depths[class] < DEPTH => class,
            _ => return free(placer, id),
        };
        if self.bytes + len > sixteenth || placer.used() > 12 * sixteenth {
            return self.free_and_evict(placer, id);
        }
        placer.space.nodes[id].data = core::mem::replace(&mut self.heads[class], id);
        self.depths[class] += 1;
        self.bytes += len;
    }

    /// Frees the cached blocks that keep the block `id` from growing to `size` bytes, as far as that may help.
    #[inline]
    pub(super) fn free_neighbours(&mut self, placer: &mut Placer, id: Id, size: u64) {
        let start = placer.space.nodes[id].addr;
        for _ in 0..NEIGHBOURS_TRIED {
            let next = placer.space.nodes[id].next;
            let next =
                if placer.space.nodes[next].role.is_hole() { placer.space.nodes[next].next } else { next };
            if placer.space.nodes[next].addr.wrapping_sub(start) >= size || !self.remove(placer, next) {
                return;
            }
            placer.free_node(next);
        }
    }

    /// Takes `id` out, and returns whether it was cached.
    fn remove(&mut self, placer: &mut Placer, id: Id) -> bool {
        let nodes = &mut placer.space.nodes;
        let (len, after) = (nodes[id].len, nodes[id].data);
        let Some(class) = class(len) else { return false };
        let (mut before, mut at) = (NIL, self.heads[class]);
        while at != id {
            if at == NIL {
                return false;
            }
            (before, at) = (at, nodes[at].data);
        }
        *if before == NIL { &mut self.heads[class] } else { &mut nodes[before].data } = after;
        self.depths[class] -= 1;
        self.bytes -= len;
        true
    }

    pub(super) fn flush(&mut self, placer: &mut Placer) {
        for class in 0..if self.bytes > 0 { CLASSES } else { 0 } {
            while let Some(id) = self.pop(placer, class) {
                placer.free_node(id);
            }
        }
    }

    /// The classes take turns to give up a block, so that sizes no longer asked for do not fill the cache.
    #[inline(never)]
    fn free_and_evict(&mut self, placer: &mut Placer, id: Id) {
        placer.free_node(id);
        self.last_evicted = (self.last_evicted + 1) % CLASSES;
        if let Some(stale) = self.pop(placer, self.last_evicted) {
            placer.free_node(stale);
        }
    }

    #[inline(always)]
    fn pop(&mut self, placer: &Placer, class: usize) -> Option<Id> {
        let id = Some(*self.heads.get(class)?).filter(|&id| id != NIL)?;
        let block = &placer.space.nodes[id];
        self.heads[class] = block.data;
        self.depths[class] -= 1;
        self.bytes -= block.len;
        Some(id)
    }
}
