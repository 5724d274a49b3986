//! The table from handles to objects. An id is a serial number, a kind and a slot's index, so it is not reused
//! until 2^37 more have been made.

use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use core::sync::atomic::{AtomicPtr, AtomicU64};
use std::boxed::Box;

use super::protocol::Published;

const INDEX_BITS: u32 = 22;
const KIND_BITS: u32 = 5;
const INDEX_MASK: u64 = (1 << INDEX_BITS) - 1;
const CHUNK_SLOTS: usize = 1024;
const CHUNK_COUNT: usize = (1 << INDEX_BITS) / CHUNK_SLOTS;

#[repr(align(32))]
struct Slot {
    id: Published,
    object: AtomicPtr<()>,
    next_vacant: AtomicU64,
}

type Chunk = [Slot; CHUNK_SLOTS];

const fn vacant_chunk() -> Chunk {
    [const {
        Slot {
            id: Published(AtomicU64::new(0)),
            object: AtomicPtr::new(ptr::null_mut()),
            next_vacant: AtomicU64::new(0),
        }
    }; CHUNK_SLOTS]
}

/// Most programs need no other, and reach this one without following a pointer.
static FIRST_CHUNK: Chunk = vacant_chunk();
/// The later ones are made on demand, and never freed. Entry 0 is not used.
static CHUNKS: [AtomicPtr<Chunk>; CHUNK_COUNT] = [const { AtomicPtr::new(ptr::null_mut()) }; CHUNK_COUNT];
/// The last index that has ever been used. Index 0 is not, and ends the stack.
static LAST_USED: AtomicU64 = AtomicU64::new(0);
/// The top of the stack of vacant slots. A count of changes above the index keeps a stale pop from succeeding.
static VACANT: AtomicU64 = AtomicU64::new(0);
static SERIAL: AtomicU64 = AtomicU64::new(1);

/// A slot that belongs to one thread, and holds no handle.
pub(super) struct Vacancy(&'static Slot, u64);

#[inline]
fn slot(id: u64) -> Option<&'static Slot> {
    let index = (id & INDEX_MASK) as usize;
    if let Some(slot) = FIRST_CHUNK.get(index) {
        return Some(slot);
    }
    // SAFETY: a chunk is complete before it is published, and never freed.
    unsafe { CHUNKS[index / CHUNK_SLOTS].load(Acquire).as_ref() }.map(|chunk| &chunk[index % CHUNK_SLOTS])
}

#[inline(always)]
fn is_of(kind: u8, id: u64) -> bool {
    (id >> INDEX_BITS) % (1 << KIND_BITS) == u64::from(kind)
}

fn with_top(stack: u64, index: u64) -> u64 {
    (stack | INDEX_MASK).wrapping_add(1) | index
}

#[inline(always)]
pub(super) fn find(kind: u8, id: u64) -> Option<NonNull<()>> {
    // A slot that holds the id is the right one, so the rest of the index can wait.
    let holds = |slot: &&Slot| slot.id.holds(id);
    let likely = is_of(kind, id).then(|| &FIRST_CHUNK[id as usize % CHUNK_SLOTS])?;
    NonNull::new(Some(likely).filter(holds).or_else(|| slot(id).filter(holds))?.object.load(Relaxed))
}

/// Of the threads that remove one handle, only one gets its object.
pub(super) fn remove(kind: u8, id: u64) -> Option<(NonNull<()>, Vacancy)> {
    let slot = slot(id).filter(|slot| is_of(kind, id) && slot.id.withdraw(id))?;
    Some((NonNull::new(slot.object.load(Relaxed))?, Vacancy(slot, id & INDEX_MASK)))
}

pub(super) fn claim() -> Option<Vacancy> {
    let popped = VACANT.fetch_update(AcqRel, Acquire, |stack| {
        let top = slot(stack).filter(|_| stack & INDEX_MASK != 0)?;
        Some(with_top(stack, top.next_vacant.load(Relaxed)))
    });
    let index = popped.map(|stack| stack & INDEX_MASK).ok().or_else(unused_index)?;
    Some(Vacancy(slot(index)?, index))
}

fn unused_index() -> Option<u64> {
    let index =
        LAST_USED.fetch_update(Relaxed, Relaxed, |last| (last < INDEX_MASK).then_some(last + 1)).ok()? + 1;
    if slot(index).is_none() {
        let chunk = Box::into_raw(Box::new(vacant_chunk()));
        let place = &CHUNKS[index as usize / CHUNK_SLOTS];
        if place.compare_exchange(ptr::null_mut(), chunk, AcqRel, Acquire).is_err() {
            // SAFETY: another thread's chunk was published, and nobody has seen this one.
            drop(unsafe { Box::from_raw(chunk) });
        }
    }
    Some(index)
}

impl Vacancy {
    pub(super) fn fill(self, kind: u8, object: *mut ()) -> u64 {
        let id = (SERIAL.fetch_add(1, Relaxed) << KIND_BITS | u64::from(kind)) << INDEX_BITS | self.1;
        self.0.object.store(object, Relaxed);
        self.0.id.publish(id);
        id
    }

    /// No call may still be reading the slot.
    pub(super) fn give_back(self) {
        // A leak checker should not take the old pointer for a reference.
        self.0.object.store(ptr::null_mut(), Relaxed);
        let _always = VACANT.fetch_update(AcqRel, Acquire, |stack| {
            self.0.next_vacant.store(stack & INDEX_MASK, Relaxed);
            Some(with_top(stack, self.1))
        });
    }
}
