//! Giving back the OS pages inside a slab that still has live slots.
//!
//! A free slot holds a link, which would go with its page. So the slots that start in such a page are taken out of the slab's
//! list, and lie *dormant* until their class has no other slot to give.

use core::ptr::{NonNull, null_mut};

use super::Class;
use crate::heap::slab::{Chain, Slab, Slabs, Slot};

/// What a slab of the threaded heap has before its slots.
#[repr(C)]
pub(super) struct Header {
    slab: Slab,
    /// A bit for each part, in which every slot that starts there is dormant.
    parts: u64,
    /// The next slab that has any.
    next: *mut Header,
}

/// The layout of a class's slabs, cut into at most 64 *parts* of whole OS pages.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    slot: usize,
    slab: usize,
    part: usize,
}

impl Shape {
    pub(super) fn new(class: Class, slab: usize, os_page: usize) -> Self {
        Self { slot: class.size(), slab, part: os_page.max(slab / u64::BITS as usize) }
    }

    pub(super) fn slab(self) -> usize {
        self.slab
    }

    pub(super) fn capacity(self) -> usize {
        (self.slab - size_of::<Header>()) / self.slot
    }

    /// The offsets of the slots that start in these `parts`. Slots are laid out from the slab's end.
    fn slots_in(self, parts: u64) -> impl Iterator<Item = usize> {
        let first_from = move |offset: usize| self.slab - (self.slab - offset) / self.slot * self.slot;
        let starts = bits(parts).map(move |index| index * self.part);
        starts.flat_map(move |start| (first_from(start)..start + self.part).step_by(self.slot))
    }
}

fn bits(mask: u64) -> impl Iterator<Item = usize> {
    let masks = core::iter::successors(Some(mask), |&mask| Some(mask & mask.wrapping_sub(1)));
    masks.take_while(|&mask| mask != 0).map(|mask| mask.trailing_zeros() as usize)
}

/// The slabs of one class that have dormant slots. To a slab those are as good as live, so it stays.
pub(super) struct Dormant(*mut Header);

// SAFETY: the headers are reached only together with their `Slabs`.
unsafe impl Send for Dormant {}

#[allow(
    clippy::missing_safety_doc,
    reason = "`slabs` must be those that this list goes with, and `shape` theirs"
)]
impl Dormant {
    pub(super) const EMPTY: Self = Self(null_mut());

    /// Comes before a slab at `base`, which is the caller's, is added to its `Slabs`.
    pub(super) unsafe fn prepare(base: NonNull<u8>) {
        // SAFETY: a slab has room for its header.
        unsafe { (&raw mut (*base.cast::<Header>().as_ptr()).parts).write(0) };
    }

    /// Passes `purge` the start and length of each run of parts that no live slot touches.
    pub(super) unsafe fn purge(
        &mut self,
        slabs: &mut Slabs,
        shape: Shape,
        mut purge: impl FnMut(usize, usize),
    ) {
        let mut next = slabs.open;
        while let Some(header) = NonNull::new(next.cast::<Header>()).filter(|_| shape.part < shape.slab) {
            // SAFETY: an open slab is live, and its free slots are ours.
            unsafe {
                next = header.as_ref().slab.next;
                let free = free_parts(header, shape);
                self.put_to_sleep(slabs, header.as_ptr(), free, shape);
                for first in bits(free & !(free << 1)) {
                    purge(
                        header.addr().get() + first * shape.part,
                        (free >> first).trailing_ones() as usize * shape.part,
                    );
                }
            }
        }
    }

    /// Puts the slots of one part back in their slab, if no slab has any to give.
    pub(super) unsafe fn wake(&mut self, slabs: &mut Slabs, shape: impl FnOnce() -> Shape) {
        let Some(header) = Some(self.0).filter(|header| !header.is_null() && slabs.open.is_null()) else {
            return;
        };
        // SAFETY: a listed slab is live, and its dormant slots are ours. It is not open, since none is.
        unsafe {
            let part = 1 << (*header).parts.trailing_zeros();
            (*header).parts &= !part;
            if (*header).parts == 0 {
                self.0 = (*header).next;
            }
            set_returned(
                header,
                shape().slots_in(part).map(|offset| NonNull::new_unchecked(header.byte_add(offset).cast())),
            );
            slabs.link(header.cast());
        }
    }

    /// Takes out each slab whose slots are all free or dormant. The chain links their bases.
    pub(super) unsafe fn take_empty(&mut self, slabs: &mut Slabs, shape: Shape) -> Chain {
        let (mut link, mut empty) = (&raw mut self.0, Chain::EMPTY);
        // SAFETY: listed slabs are live, and one is open exactly if it has a slot to give.
        unsafe {
            while let Some(header) = NonNull::new(*link) {
                let Header { ref slab, parts, next } = *header.as_ref();
                let spare = usize::from(slab.returned + slab.untouched);
                if spare + shape.slots_in(parts).count() < slab.capacity.into() {
                    link = &raw mut (*header.as_ptr()).next;
                    continue;
                }
                *link = next;
                (spare > 0).then(|| slabs.unlink(header.as_ptr().cast()));
                empty.push(header.cast());
            }
        }
        empty
    }

    /// Takes the returned slots that start in the `free` parts out of an open slab.
    unsafe fn put_to_sleep(&mut self, slabs: &mut Slabs, header: *mut Header, free: u64, shape: Shape) {
        // SAFETY: the slab is live, and its returned slots are ours.
        unsafe {
            let (mut parts, mut returned) = (0, Chain((*header).slab.first));
            let slots = (0..(*header).slab.returned).map_while(|_| returned.pop());
            let bit_of = |slot: &NonNull<u8>| free & 1 << ((slot.addr().get() - header.addr()) / shape.part);
            if free != 0 {
                set_returned(
                    header,
                    slots.inspect(|slot| parts |= bit_of(slot)).filter(|slot| bit_of(slot) == 0),
                );
            }
            if (*header).parts == 0 && parts != 0 {
                (*header).next = core::mem::replace(&mut self.0, header);
            }
            (*header).parts |= parts;
            if (*header).slab.returned + (*header).slab.untouched == 0 {
                slabs.unlink(header.cast());
            }
        }
    }
}

/// Makes `slots` the returned ones of a slab, in that order.
///
/// # Safety
///
/// The slab must be live, and the slots its own and free. `slots` must have read a slot's link before it gives the next.
unsafe fn set_returned(header: *mut Header, slots: impl Iterator<Item = NonNull<u8>>) {
    // SAFETY: the caller's promise.
    unsafe {
        let (slab, mut count) = (&raw mut (*header).slab, 0);
        let mut link = &raw mut (*slab).first;
        for slot in slots.map(|slot| slot.cast::<Slot>().as_ptr()) {
            (*link, (*slab).last) = (slot, slot);
            (link, count) = (&raw mut (*slot).next, count + 1);
        }
        (*slab).returned = count;
    }
}

/// The parts of a slab that hold nothing but free slots. The first has the header, and one with the frontier inside it is left out,
/// since more slots will come to start there.
///
/// # Safety
///
/// The slab must be live, and its returned slots the caller's.
unsafe fn free_parts(header: NonNull<Header>, shape: Shape) -> u64 {
    // SAFETY: the caller's promise.
    let Header { ref slab, parts, .. } = *unsafe { header.as_ref() };
    let (frontier, mut free) = (slab.frontier as usize, [0; u64::BITS as usize]);
    if parts == 0 && usize::from(slab.returned + slab.untouched) * shape.slot < shape.part {
        return 0;
    }
    let mut add = |start: usize, end: usize| {
        for (index, free) in
            free.iter_mut().enumerate().take(end.div_ceil(shape.part)).skip(start / shape.part)
        {
            *free += end.min((index + 1) * shape.part) - start.max(index * shape.part);
        }
    };
    add(size_of::<Header>(), shape.slab - shape.capacity() * shape.slot);
    add(frontier.next_multiple_of(shape.part), shape.slab);
    let mut returned = Chain(slab.first);
    let returned =
        (0..slab.returned).map_while(|_| returned.pop()).map(|slot| slot.addr().get() - header.addr().get());
    returned.chain(shape.slots_in(parts)).for_each(|offset| add(offset, offset + shape.slot));
    (0..free.len()).filter(|&index| free[index] == shape.part).map(|index| 1 << index).sum()
}
