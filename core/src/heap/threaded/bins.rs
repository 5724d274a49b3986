//! A thread's free blocks, and how many it may keep.
//!
//! Room is earned: each time that a class runs out or overflows, its *grant* of bytes doubles. So a thread that has
//! used a size once keeps none of it. All grants together stay within the thread's allowance.
//!
//! A bin also counts its allocations down to a *tick*, which takes the slow path. That is when a thread that never misses its
//! cache looks at the clock, and when it takes a sample for the profile.

use core::ptr::NonNull;

use super::Class;
use super::guard::{FreeMark, SlotStarts};
use super::large_bins::LargeBins;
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
/// A thread that has been refused room this often has lost some milliseconds to it, and is *cramped*.
const CRAMPED_AFTER: u32 = 1 << 14;
/// The allocations between two ticks of a thread that is busy, and of one that has let the clock move since its last.
const BUSY_TICK: u32 = 1023;
const QUIET_TICK: u32 = 15;
/// A thread counts as quiet for so many ticks after a large free, since it often tidies up before it rests.
const HURRIED_TICKS: u32 = 64;

#[repr(C)]
struct Bin {
    blocks: Chain,
    /// The allocations before the next tick.
    left: i32,
    /// Less `left`, how many more blocks fit. An allocation thus changes only that, and a free only this.
    quota: i32,
    /// For slots that are freed by address, where they start. Otherwise its mask has the bits that are clear in the address of
    /// a sampled block.
    starts: SlotStarts,
}

impl Bin {
    fn room(&self) -> i32 {
        self.quota - self.left
    }

    fn set_left(&mut self, left: i32) {
        (self.quota, self.left) = (self.room() + left, left);
    }
}

#[repr(C)]
pub(super) struct Bins {
    bins: [Bin; CLASSES],
    pub(super) mark: FreeMark,
    pub(super) large: LargeBins,
    /// A bin's blocks and its room add up to what its grant holds.
    grants: [u32; CLASSES],
    granted: usize,
    /// The class that was last asked to give up room.
    turn: usize,
    /// A bit for each class whose next tick is a sample.
    samples: u128,
    ticked_at: u64,
    hurried_ticks: u32,
    /// How often the allowance has kept a grant from growing, since the cache was last emptied.
    pub(super) refusals: u32,
}

// SAFETY: the bins own the blocks that they link.
unsafe impl Send for Bins {}

impl Bins {
    pub(super) const fn new() -> Self {
        const STARTS: SlotStarts = SlotStarts::NONE;
        Self {
            bins: [const { Bin { blocks: Chain::EMPTY, left: 0, quota: 0, starts: STARTS } }; CLASSES],
            mark: FreeMark(0),
            large: LargeBins::EMPTY,
            grants: [0; CLASSES],
            granted: 0,
            turn: 0,
            samples: 0,
            ticked_at: 0,
            hurried_ticks: 0,
            refusals: 0,
        }
    }

    /// The warm path's way to a block: it declines if a tick is due, or if the first block is not aligned to `align`.
    #[inline(always)]
    pub(super) fn pop(&mut self, class: Class, align: usize) -> Option<NonNull<u8>> {
        let bin = &mut self.bins[class.index()];
        if bin.blocks.0.is_null() || bin.blocks.0.addr() & (align - 1) != 0 {
            return None;
        }
        bin.left -= 1;
        if bin.left < 0 {
            // Volatile only so that the compiler keeps the subtraction above as one instruction.
            // SAFETY: it comes from a reference.
            unsafe { core::ptr::write_volatile(&mut bin.left, 0) };
            return None;
        }
        bin.blocks.pop()
    }

    /// The slow path's, after its [`tick`](Self::tick).
    pub(super) fn take(&mut self, class: Class) -> Option<NonNull<u8>> {
        let bin = &mut self.bins[class.index()];
        bin.blocks.pop().inspect(|_| bin.quota += 1)
    }

    /// Keeps a block if there is room, and returns whether it did.
    ///
    /// # Safety
    ///
    /// `block` must be of `class` and the caller's, who gives it up if it is kept.
    #[inline(always)]
    pub(super) unsafe fn push(&mut self, class: Class, block: NonNull<u8>) -> bool {
        let bin = &mut self.bins[class.index()];
        if bin.quota <= bin.left {
            return false;
        }
        bin.quota -= 1;
        // SAFETY: the caller's promise.
        unsafe { bin.blocks.push(block) };
        true
    }

    #[inline(always)]
    pub(super) fn starts(&self, class: Class) -> SlotStarts {
        self.bins[class.index()].starts
    }

    /// Whether a slot starts at `block`, and is not free. Until the class has had a grant, none does.
    ///
    /// # Safety
    ///
    /// `class` must be what the heap's map has for `block`.
    #[inline(always)]
    pub(super) unsafe fn looks_live(&self, class: Class, block: *mut u8) -> bool {
        // SAFETY: the caller's promise, and only a class that has slabs has any start.
        self.starts(class).includes(block.addr())
            && !unsafe { self.mark.is_on(NonNull::new_unchecked(block)) }
    }

    /// Like [`push`](Self::push), for a slot that [looks live](Self::looks_live), which it marks as free.
    ///
    /// # Safety
    ///
    /// As for both.
    #[inline(always)]
    pub(super) unsafe fn push_marked(&mut self, class: Class, block: *mut u8) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            let mark = self.mark;
            let is_kept = self.looks_live(class, block) && self.push(class, NonNull::new_unchecked(block));
            is_kept.then(|| mark.put_on(NonNull::new_unchecked(block))).is_some()
        }
    }

    /// Counts an allocation that has taken the slow path, and returns whether it is to be sampled. `draw` gives the number of
    /// allocations before the next sample.
    pub(super) fn tick(&mut self, class: Class, now: u64, draw: impl Fn() -> u32) -> bool {
        let (bin, bit) = (&mut self.bins[class.index()], 1 << class.index());
        if bin.left > 0 {
            bin.set_left(bin.left - 1);
            return false;
        }
        // The draws have no memory, so one that a tick cuts short can be made afresh.
        let is_sampled = self.samples & bit != 0 || draw() == 0;
        let is_busy = core::mem::replace(&mut self.ticked_at, now) == now && self.hurried_ticks == 0;
        self.hurried_ticks = self.hurried_ticks.saturating_sub(1);
        let most = if is_busy { BUSY_TICK } else { QUIET_TICK };
        let calls = draw();
        self.samples = if calls < most { self.samples | bit } else { self.samples & !bit };
        bin.set_left(calls.min(most) as i32);
        is_sampled
    }

    /// Makes the next allocation of each class a tick, since the thread may be about to go quiet.
    pub(super) fn hurry(&mut self) {
        self.bins.iter_mut().for_each(|bin| bin.set_left(0));
        (self.samples, self.hurried_ticks) = (0, HURRIED_TICKS);
    }

    /// The most blocks that a bin can have.
    pub(super) fn limit(&self, class: Class) -> u32 {
        self.grants[class.index()] / class.size() as u32
    }

    pub(super) fn is_unused(&self) -> bool {
        self.granted == 0
    }

    pub(super) fn is_cramped(&self) -> bool {
        self.refusals >= CRAMPED_AFTER
    }

    /// What the grants leave of an allowance.
    pub(super) fn spare(&self, allowance: usize) -> usize {
        allowance.saturating_sub(self.granted)
    }

    pub(super) fn cached_bytes(&self) -> usize {
        let count = |class: Class| (self.limit(class) as i32 - self.bins[class.index()].room()) as usize;
        Class::all().map(|class| count(class) * class.size()).sum::<usize>() + self.large.cached_bytes()
    }

    /// Notes that the bin of `class` has run out or is full. Any blocks that have to go are passed to `evict`.
    pub(super) fn widen(
        &mut self,
        (class, starts): (Class, impl FnOnce() -> SlotStarts),
        allowance: impl FnOnce() -> usize,
        evict: impl FnOnce(Class, Chain),
    ) {
        let (size, grant) = (class.size(), self.grants[class.index()] as usize);
        if grant == 0 {
            self.bins[class.index()].starts = starts();
        }
        let in_bulk = USUAL_GRANT.clamp(USUAL_BLOCKS * size, MOST_BLOCKS * size);
        let most = if size <= LARGEST_CACHED_IN_BULK { in_bulk } else { LARGE_GRANT.max(size) };
        let more = (2 * grant).clamp(FIRST_GRANT, most) - grant;
        let allowance = if more > 0 { allowance().saturating_sub(self.large.granted()) } else { return };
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
            self.bins[class.index()].quota += (self.limit(class) - before) as i32;
        } else {
            self.refusals = self.refusals.saturating_add(1);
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
        self.fill(class, Chain::EMPTY, 0)
    }

    /// Gives a bin `count` blocks, which are within its limit, and returns those that it had.
    pub(super) fn fill(&mut self, class: Class, blocks: Chain, count: u32) -> Chain {
        let room = (self.limit(class) - count) as i32;
        let bin = &mut self.bins[class.index()];
        bin.quota = bin.left + room;
        core::mem::replace(&mut bin.blocks, blocks)
    }
}

#[cfg(test)]
mod tests {
    use super::super::Geometry;
    use super::*;

    #[test]
    fn only_a_thread_that_keeps_missing_its_cache_gets_a_larger_one() {
        let allowance = |is_cramped| Geometry::new(u64::MAX).allowance(8, 0, u64::MAX, is_cramped);
        let mut bins = Bins::new();
        let mut granted_after = |misses| {
            for class in core::iter::repeat_with(Class::all).flatten().take(misses) {
                let allowance = allowance(bins.is_cramped());
                bins.widen((class, || SlotStarts::NONE), || allowance, |_, _| {});
            }
            bins.granted
        };
        assert!(granted_after(5_000) <= allowance(false));
        assert!((2 * allowance(false)..=allowance(true)).contains(&granted_after(50_000)));
    }

    #[test]
    fn a_hurried_thread_keeps_looking_at_a_clock_that_has_not_moved() {
        let (mut bins, class) = (Bins::new(), Class::all().next().unwrap());
        let longest_gap = |bins: &mut Bins, calls| {
            let gaps = (0..calls).map(|_| {
                bins.tick(class, 7, || u32::MAX);
                bins.bins[class.index()].left
            });
            gaps.max()
        };
        assert_eq!(longest_gap(&mut bins, 100), Some(1023));
        bins.hurry();
        assert_eq!(longest_gap(&mut bins, 1000), Some(15));
        assert_eq!(longest_gap(&mut bins, 100), Some(1023));
    }
}
