//! Recently freed large blocks, kept whole for the next request of about their size.
//!
//! Merging a block and splitting it off again costs several times what the rest of a call does. To the placer a
//! stashed block is still live, and the links are in its records, so the block's own memory is not touched.

use crate::Placer;
use crate::placement::class_of;
use crate::table::{Id, NIL};

/// The lengths that are kept, in the placer's classes of sixteen to an octave.
const SHORTEST: u64 = 1 << 10;
const CLASSES: usize = 7 * 16;
/// The most blocks in one class.
const DEPTH: u8 = 8;
/// The most stashed blocks that a growing block swallows.
const NEIGHBOURS_TRIED: usize = 4;

pub(super) struct Stash {
    /// Two more than the classes, always empty, so that looking above a class needs no check.
    heads: [Id; CLASSES + 2],
    depths: [u8; CLASSES + 2],
    bytes: u64,
    /// The class that gave up a block last.
    hand: usize,
}

#[inline(always)]
fn class(len: u64) -> Option<usize> {
    Some(class_of(len).wrapping_sub(class_of(SHORTEST))).filter(|&class| class < CLASSES)
}

impl Stash {
    pub(super) const EMPTY: Self =
        Self { heads: [NIL; CLASSES + 2], depths: [0; CLASSES + 2], bytes: 0, hand: 0 };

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
        let Some(class) = class(len).filter(|&class| self.depths[class] < DEPTH) else {
            return placer.give_back(id);
        };
        if self.bytes + len > sixteenth || placer.used() > 12 * sixteenth {
            return self.free_with_another(placer, id);
        }
        placer.space.nodes[id].back = core::mem::replace(&mut self.heads[class], id);
        self.depths[class] += 1;
        self.bytes += len;
    }

    /// Frees the stashed blocks that keep the block `id` from growing to `size` bytes, as far as that may help.
    #[inline]
    pub(super) fn make_way(&mut self, placer: &mut Placer, id: Id, size: u64) {
        let start = placer.space.nodes[id].addr;
        for _ in 0..NEIGHBOURS_TRIED {
            let next = placer.space.nodes[id].next;
            let next =
                if placer.space.nodes[next].role.is_hole() { placer.space.nodes[next].next } else { next };
            if placer.space.nodes[next].addr.wrapping_sub(start) >= size || !self.remove(placer, next) {
                return;
            }
            placer.give_back(next);
        }
    }

    /// Takes `id` out, and returns whether it was stashed.
    fn remove(&mut self, placer: &mut Placer, id: Id) -> bool {
        let nodes = &mut placer.space.nodes;
        let (len, after) = (nodes[id].len, nodes[id].back);
        let Some(class) = class(len) else { return false };
        let (mut before, mut at) = (NIL, self.heads[class]);
        while at != id {
            if at == NIL {
                return false;
            }
            (before, at) = (at, nodes[at].back);
        }
        *if before == NIL { &mut self.heads[class] } else { &mut nodes[before].back } = after;
        self.depths[class] -= 1;
        self.bytes -= len;
        true
    }

    pub(super) fn drain(&mut self, placer: &mut Placer) {
        for class in 0..if self.bytes > 0 { CLASSES } else { 0 } {
            while let Some(id) = self.pop(placer, class) {
                placer.give_back(id);
            }
        }
    }

    /// The classes take turns to give up a block, so that sizes no longer asked for do not fill the stash.
    #[inline(never)]
    fn free_with_another(&mut self, placer: &mut Placer, id: Id) {
        placer.give_back(id);
        self.hand = (self.hand + 1) % CLASSES;
        if let Some(stale) = self.pop(placer, self.hand) {
            placer.give_back(stale);
        }
    }

    #[inline(always)]
    fn pop(&mut self, placer: &Placer, class: usize) -> Option<Id> {
        let id = Some(*self.heads.get(class)?).filter(|&id| id != NIL)?;
        let block = &placer.space.nodes[id];
        self.heads[class] = block.back;
        self.depths[class] -= 1;
        self.bytes -= block.len;
        Some(id)
    }
}
