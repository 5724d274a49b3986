//! A thread's free blocks, and how many it may keep.
//!
//! Room is earned: each time that a class runs out or overflows, its *grant* of bytes doubles. So a thread that has
//! used a size once keeps none of it. All grants together stay within the thread's allowance.

use super::{Cache, Class};
use crate::heap::classes::CLASSES;
use crate::heap::slab::Chain;

const FIRST_GRANT: usize = 1 << 10;
/// A bin can have this many blocks, or this many bytes if that is more, but never more blocks than the last.
const USUAL_BLOCKS: usize = 32;
const USUAL_GRANT: usize = 64 << 10;
const MOST_BLOCKS: usize = 1024;
/// Using a larger block takes far longer than getting it from the pool, so its bin has only one, or this many bytes.
const LARGEST_CACHED_IN_BULK: usize = 64 << 10;
const LARGE_GRANT: usize = 256 << 10;
/// A class with less than this share of the allowance takes room from another.
const FAIR_SHARE: usize = 4;

pub(super) struct Bins {
    pub(super) cache: Cache,
    /// A bin's blocks and its room add up to what its grant holds.
    grants: [u32; CLASSES],
    granted: usize,
    /// The class that was last asked to give up room.
    turn: usize,
}

impl Bins {
    pub(super) const fn new() -> Self {
        Self { cache: Cache::new(), grants: [0; CLASSES], granted: 0, turn: 0 }
    }

    /// The most blocks that a bin can have.
    pub(super) fn limit(&self, class: Class) -> u32 {
        self.grants[class.index()] / class.size() as u32
    }

    pub(super) fn is_unused(&self) -> bool {
        self.granted == 0
    }

    pub(super) fn cached_bytes(&self) -> usize {
        Class::all().map(|class| (self.limit(class) - self.cache.room(class)) as usize * class.size()).sum()
    }

    /// Notes that the bin of `class` has run out or is full. Any blocks that have to go are passed to `evict`.
    pub(super) fn widen(
        &mut self,
        class: Class,
        allowance: impl FnOnce() -> usize,
        evict: impl FnOnce(Class, Chain),
    ) {
        let (size, grant) = (class.size(), self.grants[class.index()] as usize);
        let in_bulk = USUAL_GRANT.clamp(USUAL_BLOCKS * size, MOST_BLOCKS * size);
        let most = if size <= LARGEST_CACHED_IN_BULK { in_bulk } else { LARGE_GRANT.max(size) };
        let more = (2 * grant).clamp(FIRST_GRANT, most) - grant;
        let allowance = if more > 0 { allowance() } else { return };
        if self.granted + more > allowance && grant < allowance / FAIR_SHARE {
            // Looking at one class each time keeps a thread that needs more than its allowance from churning.
            self.turn = (self.turn + 1) % CLASSES;
            if let Some(other) =
                Class::from_index(self.turn).filter(|_| self.grants[self.turn] as usize > 2 * grant)
            {
                evict(other, self.narrow(other));
            }
        }
        if self.granted + more <= allowance {
            let before = self.limit(class);
            self.grants[class.index()] += more as u32;
            self.granted += more;
            let room = self.cache.room(class) + self.limit(class) - before;
            let blocks = self.cache.replace(class, Chain::EMPTY, 0);
            self.cache.replace(class, blocks, room);
        }
    }

    /// Halves the grant of a bin, and takes all its blocks.
    pub(super) fn narrow(&mut self, class: Class) -> Chain {
        let grant = &mut self.grants[class.index()];
        let kept = if *grant as usize > FIRST_GRANT { *grant / 2 } else { 0 };
        self.granted -= (core::mem::replace(grant, kept) - kept) as usize;
        self.empty(class)
    }

    pub(super) fn empty(&mut self, class: Class) -> Chain {
        self.cache.replace(class, Chain::EMPTY, self.limit(class))
    }

    /// Puts `count` blocks, which are within its limit, in an empty bin.
    pub(super) fn fill(&mut self, class: Class, blocks: Chain, count: u32) {
        self.cache.replace(class, blocks, self.limit(class) - count);
    }
}
