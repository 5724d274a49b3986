//! How a heap of some capacity serves each size.
//!
//! | Kind | Up to | Lies in | A thread caches it |
//! |---|---|---|---|
//! | slot | 16 KiB | a slab | yes |
//! | span | 512 KiB | a block of the pool, of its class's size | yes |
//! | large block | | a block of the pool, or a mapping of its own | if its length recurs |

use core::alloc::Layout;

use super::{Class, SHARDS};
use crate::heap::classes::{LARGEST_CLASS, LARGEST_SLOT};

/// A slab has room for more than this many slots, and is no smaller than this if the heap's size allows.
const SLOTS_PER_SLAB: usize = 8;
const USUAL_SLAB: usize = 32 << 10;
/// In a heap of limited size a slab or a span is at most this fraction, so that one for each class is a small part of it.
const SLABS_PER_HEAP: u64 = 256;
/// A shard can have a partly used slab of each class, 5 MiB in all, so there is one for each this many bytes.
const BYTES_PER_SHARD: u64 = 128 << 20;
/// A large block's length is a multiple of this share of it, within these bounds. So one that grows in small steps seldom needs
/// the pool.
const STEPS_PER_BLOCK: usize = 64;
const STEP: (usize, usize) = (64, 64 << 10);

/// The caches of all threads together hold up to this share of the capacity, and this share of what is in use or the least.
/// The second gives way to the bounds for each thread.
const CACHED_SHARE_OF_CAPACITY: u64 = 32;
const CACHED_SHARE_OF_USE: usize = 2;
/// A cramped thread gets this many times as much. Threads that work briefly and then idle never do.
const CRAMPED_FACTOR: usize = 4;
const LEAST_CACHED: usize = 4 << 20;
const CACHED_PER_THREAD: (usize, usize) = (48 << 10, 32 << 20);

/// How a block is served. Two layouts of one kind can have the same block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind(pub(super) Served);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Served {
    Slot(Class),
    Span(Class),
    Large(usize),
}

impl Kind {
    /// The bytes that a block has.
    #[inline]
    #[must_use]
    pub fn size(self) -> usize {
        match self.0 {
            Served::Slot(class) | Served::Span(class) => class.size(),
            Served::Large(len) => len,
        }
    }

    /// That of a block of the pool that has `len` bytes, in a heap with no limit.
    #[inline]
    pub(super) fn of_len(len: usize) -> Self {
        let class = Class::of_large(len).filter(|class| len > LARGEST_SLOT && class.size() == len);
        Self(class.map_or(Served::Large(len), Served::Span))
    }
}

/// Which sizes come from slabs and caches, and how large those are.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    largest_slot: usize,
    largest_class: usize,
    capacity: u64,
}

impl Geometry {
    /// The geometry of a heap that can hold `capacity` bytes. A limit that is set later changes no [`Kind`].
    #[must_use]
    pub const fn new(capacity: u64) -> Self {
        const fn power_below(share: u64, most: usize) -> usize {
            if share < most as u64 { 1 << (share | 64).ilog2() } else { most }
        }
        let share = capacity / SLABS_PER_HEAP;
        let largest_slot = power_below(share / (2 * SLOTS_PER_SLAB as u64), LARGEST_SLOT);
        let largest_class =
            if largest_slot < LARGEST_SLOT { largest_slot } else { power_below(share, LARGEST_CLASS) };
        Self { largest_slot, largest_class, capacity }
    }

    /// How a block of this layout is served.
    #[inline(always)]
    #[must_use]
    pub fn kind_of(self, layout: Layout) -> Kind {
        // SAFETY: `new` sees to it.
        unsafe { core::hint::assert_unchecked(self.largest_slot <= LARGEST_SLOT) };
        if let Some(class) = Class::of(layout, self.largest_slot) {
            return Kind(Served::Slot(class));
        }
        // A small block that is aligned too far for a slot takes the least span.
        let size = layout.size().max(self.largest_slot + 1);
        Kind(match Class::of_large(size).filter(|_| size <= self.largest_class) {
            Some(class) => Served::Span(class),
            None => Served::Large(
                size.next_multiple_of(((1 << size.ilog2()) / STEPS_PER_BLOCK).clamp(STEP.0, STEP.1)),
            ),
        })
    }

    /// The same for a slot alone, from a size that may be invalid.
    #[inline(always)]
    #[must_use]
    pub fn kind_of_slot(self, size: usize, align: usize) -> Option<Kind> {
        Class::of_last_byte(size.wrapping_sub(1) | (align - 1), self.largest_slot)
            .map(|class| Kind(Served::Slot(class)))
    }

    pub(super) fn is_slot(self, class: Class) -> bool {
        class.size() <= self.largest_slot
    }

    pub(super) fn slab_size(self, class: Class) -> usize {
        let largest = 2 * SLOTS_PER_SLAB * self.largest_slot;
        (class.size() * SLOTS_PER_SLAB + 1).next_power_of_two().max(USUAL_SLAB).min(largest)
    }

    /// More than the CPUs that run at once would only waste slabs.
    pub(super) fn shards(self, cpus: usize, limit: u64) -> usize {
        (self.capacity.min(limit) / BYTES_PER_SHARD).min(cpus as u64).clamp(1, SHARDS as u64) as usize
    }

    /// The most that each of these `threads` may cache, while the heap has `used` bytes of the pool.
    pub(super) fn allowance(self, threads: usize, used: usize, limit: u64, is_cramped: bool) -> usize {
        let share = (used / CACHED_SHARE_OF_USE).max(LEAST_CACHED) / threads.max(1);
        let usual =
            share.max(CACHED_PER_THREAD.0).saturating_mul(if is_cramped { CRAMPED_FACTOR } else { 1 });
        let most = self.capacity.min(limit) / CACHED_SHARE_OF_CAPACITY / threads.max(1) as u64;
        (usual.min(CACHED_PER_THREAD.1) as u64).min(most) as usize
    }
}
