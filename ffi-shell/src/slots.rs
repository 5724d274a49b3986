//! Checked handles with no allocator, thread-local storage or 64-bit atomics. One compare-and-swap both checks a
//! handle and locks its placer, and nothing ever waits, so an interrupt handler cannot hang.

use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU32};

use couloir_core::Placer;

use super::COULOIR_MAX_PLACERS;
use crate::call::{Failed, Outcome};
use crate::status::{COULOIR_BUSY, COULOIR_TABLES_FULL};

const LOCKED: u32 = 1;
/// Set in an odd generation. A slot moves to the next when it is filled or emptied.
const OPEN: u32 = 2;

struct Slot {
    state: AtomicU32,
    placer: AtomicPtr<Placer>,
}

static SLOTS: [Slot; COULOIR_MAX_PLACERS] =
    [const { Slot { state: AtomicU32::new(0), placer: AtomicPtr::new(ptr::null_mut()) } };
        COULOIR_MAX_PLACERS];

/// A locked slot, and the state that it is left in.
struct Locked(&'static Slot, u32);

impl Drop for Locked {
    #[inline]
    fn drop(&mut self) {
        self.0.state.store(self.1, Release);
    }
}

#[inline]
fn lock(id: u64) -> Outcome<Locked> {
    let state = (id >> 32) as u32;
    match SLOTS.get(id as u32 as usize) {
        Some(slot) if state & (OPEN | LOCKED) == OPEN => {
            match slot.state.compare_exchange(state, state | LOCKED, Acquire, Relaxed) {
                Ok(_) => Ok(Locked(slot, state)),
                Err(found) => Err(refuse(id, found == state | LOCKED)),
            }
        }
        _ => Err(refuse(id, false)),
    }
}

#[cold]
#[inline(never)]
fn refuse(id: u64, busy: bool) -> Failed {
    if busy {
        Failed::new(COULOIR_BUSY, "another call is using the placer")
    } else {
        Failed::bad_handle("placer", id)
    }
}

/// Gives a handle to the placer that `make` returns, which must stay valid and unshared until it is [`close`]d.
pub(super) fn open(make: impl FnOnce() -> Outcome<&'static mut Placer>) -> Outcome<u64> {
    let vacant = |state| (state & (OPEN | LOCKED) == 0).then_some(state | LOCKED);
    let claim = |(index, slot): (u64, &'static Slot)| {
        Some((index, Locked(slot, slot.state.fetch_update(Acquire, Relaxed, vacant).ok()?)))
    };
    let (index, mut locked) = (0..)
        .zip(&SLOTS)
        .find_map(claim)
        .ok_or_else(|| Failed::new(COULOIR_TABLES_FULL, "too many placers are open"))?;
    locked.0.placer.store(make()?, Relaxed);
    locked.1 += OPEN;
    Ok(u64::from(locked.1) << 32 | index)
}

#[inline]
pub(super) fn with<T>(id: u64, body: impl FnOnce(&mut Placer) -> Outcome<T>) -> Outcome<T> {
    let locked = lock(id)?;
    // SAFETY: an open slot points to its placer, and the lock keeps everybody else away.
    body(unsafe { &mut *locked.0.placer.load(Relaxed) })
}

/// All that a placer has is in the caller's buffer, so there is nothing to drop.
pub(super) fn close(id: u64) -> Outcome {
    let mut locked = lock(id)?;
    locked.1 = locked.1.wrapping_add(OPEN);
    Ok(())
}
