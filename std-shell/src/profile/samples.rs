//! The sampled blocks that are live, and their stacks.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use foldhash::quality::FixedState;

use super::chance::weight;
use crate::os::fork::{Member, Rank};
use crate::os::lock::HeapLock;
use crate::os::memory::OsTables;
use crate::stacks::Stack;

type Map<K, V> = hashbrown::HashMap<K, V, FixedState, OsTables>;

const HASHER: FixedState = FixedState::with_seed(0);
const FILTER_BITS: u32 = 16;

static TABLES: lock_api::Mutex<HeapLock, Tables> = lock_api::Mutex::new(Tables {
    blocks: Map::with_hasher_in(HASHER, OsTables),
    holders: Map::with_hasher_in(HASHER, OsTables),
});
/// How many sampled blocks have each hash, so that freeing any other seldom takes the lock. It changes under the lock.
static FILTER: [AtomicU32; 1 << FILTER_BITS] = [const { AtomicU32::new(0) }; 1 << FILTER_BITS];
static ADDED: AtomicU64 = AtomicU64::new(0);

struct Tables {
    /// By address.
    blocks: Map<usize, Sample>,
    /// By the hash of the stack. Each has a sample in `blocks`.
    holders: Map<u64, Holder>,
}

struct Sample {
    size: usize,
    holder: u64,
    owner: usize,
}

/// A stack, and an estimate of what it holds.
#[derive(Clone)]
pub(super) struct Holder {
    pub(super) stack: Stack,
    pub(super) blocks: f64,
    pub(super) bytes: f64,
    samples: usize,
}

#[inline]
fn filter(addr: usize) -> &'static AtomicU32 {
    &FILTER[((addr as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - FILTER_BITS)) as usize]
}

/// Returns `false` if the system has no memory for it.
pub(super) fn insert(addr: usize, size: usize, owner: usize, stack: &Stack) -> bool {
    let (key, blocks) = (HASHER.hash_one(stack.frames()), weight(size));
    let mut tables = TABLES.lock();
    if tables.blocks.try_reserve(1).is_err() || tables.holders.try_reserve(1).is_err() {
        return false;
    }
    let new = || Holder { stack: stack.clone(), blocks: 0.0, bytes: 0.0, samples: 0 };
    let holder = tables.holders.entry(key).or_insert_with(new);
    holder.samples += 1;
    holder.blocks += blocks;
    holder.bytes += blocks * size as f64;
    filter(addr).fetch_add(1, Relaxed);
    ADDED.fetch_add(1, Relaxed);
    if let Some(stale) = tables.blocks.insert(addr, Sample { size, holder: key, owner }) {
        subtract(&mut tables.holders, addr, &stale);
    }
    true
}

/// Forgets a block, before its address can be used again, and returns whether it was sampled.
#[inline]
pub(crate) fn remove(addr: usize) -> bool {
    filter(addr).load(Relaxed) != 0 && remove_under_lock(addr)
}

#[cold]
fn remove_under_lock(addr: usize) -> bool {
    let mut tables = TABLES.lock();
    tables.blocks.remove(&addr).map(|sample| subtract(&mut tables.holders, addr, &sample)).is_some()
}

/// Forgets many blocks, such as those of a heap that is dropped. `is_gone` must neither allocate nor take a lock.
pub(crate) fn remove_if(mut is_gone: impl FnMut(usize) -> bool) {
    remove_all(|addr, _| is_gone(addr));
}

pub(crate) fn remove_owned(owner: usize) {
    remove_all(|_, sample| sample.owner == owner);
}

fn remove_all(mut is_gone: impl FnMut(usize, &Sample) -> bool) {
    let Tables { blocks, holders } = &mut *TABLES.lock();
    blocks
        .extract_if(|&addr, sample| is_gone(addr, sample))
        .for_each(|(addr, sample)| subtract(holders, addr, &sample));
}

fn subtract(holders: &mut Map<u64, Holder>, addr: usize, sample: &Sample) {
    filter(addr).fetch_sub(1, Relaxed);
    let Some(holder) = holders.get_mut(&sample.holder) else { return };
    let blocks = weight(sample.size);
    holder.samples -= 1;
    holder.blocks -= blocks;
    holder.bytes -= blocks * sample.size as f64;
    if holder.samples == 0 {
        holders.remove(&sample.holder);
    }
}

pub(super) fn is_empty() -> bool {
    TABLES.lock().blocks.is_empty()
}

/// How many samples have been taken.
pub(super) fn added() -> u64 {
    ADDED.load(Relaxed)
}

/// A copy of the holders, unless the system has no memory for one.
pub(super) fn holders() -> Option<Vec<Holder>> {
    let mut copy = Vec::new();
    loop {
        let tables = TABLES.lock();
        let count = tables.holders.len();
        if count <= copy.capacity() {
            copy.extend(tables.holders.values().cloned());
            return Some(copy);
        }
        // The global allocator may come back here.
        drop(tables);
        copy.try_reserve_exact(count + count / 8 + 8).ok()?;
    }
}

/// Holds the tables' lock across a fork.
pub(super) struct Samples;

impl Member for Samples {
    fn rank(&self) -> Rank {
        // The last, since nothing is locked under it.
        Rank::Budget
    }

    fn before_fork(&self) {
        std::mem::forget(TABLES.lock());
    }

    unsafe fn after_fork(&self, _: bool) {
        // SAFETY: `before_fork` took the lock on this thread.
        unsafe { TABLES.force_unlock() };
    }
}
