//! Slabs: aligned blocks cut into slots of one class. A slot has no header; masking its address finds the slab's.
//!
//! ```text
//!  aligned to its size
//!  │ header │ slack │ slot │ slot │ slot │ slot │ slot │ slot │
//!                   └─ carved: live or in a list ─┘└ untouched ┘
//! ```

use core::ptr::{NonNull, null_mut};

use super::classes::Class;

/// A free slot, which holds the link to the next.
pub(super) struct Slot {
    pub(super) next: *mut Slot,
}

/// Free slots of one class, linked and ending in null. The holder of the chain owns them.
pub(super) struct Chain(pub(super) *mut Slot);

impl Chain {
    pub(super) const EMPTY: Self = Self(null_mut());

    /// # Safety
    ///
    /// `slot` must be a slot that the caller owns and gives up.
    #[inline]
    pub(super) unsafe fn of_one(slot: NonNull<u8>) -> Self {
        let slot = slot.cast::<Slot>().as_ptr();
        // SAFETY: every slot has the size and alignment of a link.
        unsafe { slot.write(Slot { next: null_mut() }) };
        Self(slot)
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<NonNull<u8>> {
        let slot = NonNull::new(self.0)?;
        // SAFETY: the chain owns its slots, and each holds a link.
        self.0 = unsafe { slot.as_ref().next };
        Some(slot.cast())
    }

    /// # Safety
    ///
    /// As for [`of_one`](Self::of_one).
    #[inline(always)]
    pub(super) unsafe fn push(&mut self, slot: NonNull<u8>) {
        let slot = slot.cast::<Slot>().as_ptr();
        // SAFETY: every slot has the size and alignment of a link.
        unsafe { slot.write(Slot { next: self.0 }) };
        self.0 = slot;
    }

    /// Takes off the leading slots that share a slab, so that they go back in one step.
    #[inline]
    pub(super) fn pop_run(&mut self, slab_size: usize) -> Option<Run> {
        let first = self.0;
        let mut last = self.pop()?.cast::<Slot>().as_ptr();
        let mut count = 1;
        // No slab starts at address zero, so the end of the chain ends the run too.
        while self.0.addr() ^ first.addr() < slab_size {
            last = self.0;
            self.pop();
            count += 1;
        }
        Some(Run { slab: first.map_addr(|addr| addr & !(slab_size - 1)).cast(), first, last, count })
    }
}

/// Linked free slots of one slab. The last one's link is stale.
pub(super) struct Run {
    slab: *mut Slab,
    first: *mut Slot,
    last: *mut Slot,
    count: u16,
}

impl Run {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.count.into()
    }

    /// The number that the slab was given in [`Slabs::add`].
    ///
    /// # Safety
    ///
    /// The run must have been cut with the size of its slab.
    #[inline]
    pub(super) unsafe fn shard(&self) -> usize {
        // SAFETY: the run keeps its slab alive, and this field never changes, so reading it needs no lock.
        unsafe { (*self.slab).shard.into() }
    }
}

/// The header of a slab.
pub(super) struct Slab {
    /// The slots that came back, and the last of them if there are any.
    pub(super) first: *mut Slot,
    pub(super) last: *mut Slot,
    /// The neighbours among the slabs that have slots to give.
    prev: *mut Slab,
    pub(super) next: *mut Slab,
    /// The offset of the first untouched slot.
    pub(super) frontier: u32,
    pub(super) capacity: u16,
    pub(super) returned: u16,
    pub(super) untouched: u16,
    shard: u8,
}

/// How many slots a slab of `slab_size` bytes has.
pub(super) fn capacity<const N: usize>(class: Class<N>, slab_size: usize) -> usize {
    class.slots_in(slab_size.saturating_sub(size_of::<Slab>())).min(u16::MAX.into())
}

/// The slabs of one class. A slab is linked here if and only if it has a returned or an untouched slot.
pub(super) struct Slabs {
    pub(super) open: *mut Slab,
}

// SAFETY: the headers and free slots are reached only through this value.
unsafe impl Send for Slabs {}

impl Slabs {
    pub(super) const EMPTY: Self = Self { open: null_mut() };

    /// Makes a slab of the `size` bytes at `base`, and leaves the caller those between the header and the last `slots` slots.
    ///
    /// # Safety
    ///
    /// The caller gives that memory up until [`give`](Self::give) returns it. `size` must be a power of two below 4 GiB,
    /// `base` a multiple of it, `slots` from 1 to the [`capacity`], and `class` that of the other slabs here.
    #[inline]
    pub(super) unsafe fn add<const N: usize>(
        &mut self,
        class: Class<N>,
        base: NonNull<u8>,
        size: usize,
        shard: u8,
        slots: usize,
    ) {
        let slab = base.cast::<Slab>().as_ptr();
        let header = Slab {
            first: null_mut(),
            last: null_mut(),
            prev: null_mut(),
            next: null_mut(),
            frontier: (size - slots * class.size()) as u32,
            capacity: slots as u16,
            returned: 0,
            untouched: slots as u16,
            shard,
        };
        // SAFETY: the memory is ours, and large and aligned enough for a header.
        unsafe {
            slab.write(header);
            self.link(slab);
        }
    }

    /// Takes about `wanted` slots, or all there are, and counts them. A slab's returned slots come as a whole
    /// while the total stays within `most`, which saves walking them.
    ///
    /// # Safety
    ///
    /// `class` must be that of the slabs here.
    #[inline]
    pub(super) unsafe fn take<const N: usize>(
        &mut self,
        class: Class<N>,
        wanted: u32,
        most: u32,
    ) -> (Chain, u32) {
        let (mut chain, mut count) = (Chain(null_mut()), 0);
        let mut end = &raw mut chain.0;
        while count < wanted && !self.open.is_null() {
            let slab = self.open;
            let missing = (wanted - count).min(u16::MAX.into()) as u16;
            // SAFETY: an open slab is live, and its returned and untouched slots are ours. `end` is the link of
            // the last slot taken, or the head of the chain.
            unsafe {
                let run = match (*slab).returned {
                    0 => carve(slab, class.size(), missing.min((*slab).untouched)),
                    all if count + u32::from(all) <= most => unhook(slab, all),
                    all => unhook(slab, missing.min(all)),
                };
                *end = run.first;
                end = &raw mut (*run.last).next;
                *end = null_mut();
                count += u32::from(run.count);
                if (*slab).returned + (*slab).untouched == 0 {
                    self.unlink(slab);
                }
            }
        }
        (chain, count)
    }

    /// Takes slots back. If that empties their slab, it is the caller's again, and its base is returned.
    ///
    /// # Safety
    ///
    /// The run must come from a slab that was added here, and have been cut with that slab's size.
    #[inline]
    pub(super) unsafe fn give(&mut self, run: Run) -> Option<NonNull<u8>> {
        let slab = run.slab;
        // SAFETY: the slab is live while it has slots out, and `&mut self` guards its header.
        unsafe {
            let spare = (*slab).returned + (*slab).untouched;
            if spare == 0 {
                self.link(slab);
            }
            if spare + run.count == (*slab).capacity {
                self.unlink(slab);
                return NonNull::new(slab.cast());
            }
            if (*slab).returned == 0 {
                (*slab).last = run.last;
            }
            (*run.last).next = (*slab).first;
            (*slab).first = run.first;
            (*slab).returned += run.count;
        }
        None
    }

    /// # Safety
    ///
    /// `slab` must be live and in no list.
    pub(super) unsafe fn link(&mut self, slab: *mut Slab) {
        // SAFETY: it and the open slabs are live.
        unsafe {
            ((*slab).prev, (*slab).next) = (null_mut(), self.open);
            if !self.open.is_null() {
                (*self.open).prev = slab;
            }
        }
        self.open = slab;
    }

    /// # Safety
    ///
    /// `slab` must be in this list.
    pub(super) unsafe fn unlink(&mut self, slab: *mut Slab) {
        // SAFETY: it and its neighbours are live.
        unsafe {
            let (prev, next) = ((*slab).prev, (*slab).next);
            *if prev.is_null() { &mut self.open } else { &mut (*prev).next } = next;
            if !next.is_null() {
                (*next).prev = prev;
            }
        }
    }
}

/// Links the next `count` untouched slots in address order.
///
/// # Safety
///
/// The caller must guard `slab`, whose slots have `size` bytes, and `count` be from 1 to its untouched slots.
#[inline]
unsafe fn carve(slab: *mut Slab, size: usize, count: u16) -> Run {
    // SAFETY: the untouched slots lie inside the slab, from the frontier on.
    unsafe {
        let first = slab.byte_add((*slab).frontier as usize).cast::<Slot>();
        let mut last = first;
        for _ in 1..count {
            let next = last.byte_add(size);
            last.write(Slot { next });
            last = next;
        }
        (*slab).frontier += u32::from(count) * size as u32;
        (*slab).untouched -= count;
        Run { slab, first, last, count }
    }
}

/// Takes the first `count` returned slots.
///
/// # Safety
///
/// The caller must guard `slab`, and `count` be from 1 to its returned slots.
#[inline]
unsafe fn unhook(slab: *mut Slab, count: u16) -> Run {
    // SAFETY: `returned` slots are linked from `first` to `last`.
    unsafe {
        let (first, mut last) = ((*slab).first, (*slab).last);
        (*slab).returned -= count;
        if (*slab).returned > 0 {
            last = (1..count).fold(first, |slot, _| (*slot).next);
            (*slab).first = (*last).next;
        }
        Run { slab, first, last, count }
    }
}
