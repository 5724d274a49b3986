//! Checked handles with no allocator, thread-local storage or 64-bit atomics. One compare-and-swap both checks a
//! handle and locks its object, and nothing ever waits, so an interrupt handler cannot hang.

use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU32};

use crate::call::{Failed, Outcome};
use crate::status::{COULOIR_BUSY, COULOIR_TABLES_FULL};

const LOCKED: u32 = 1;
/// Set in an odd generation. A slot moves to the next when it is filled or emptied.
const OPEN: u32 = 2;

struct Slot<T> {
    state: AtomicU32,
    object: AtomicPtr<T>,
}

/// The handles of up to `N` objects of one kind.
pub(crate) struct Slots<T, const N: usize> {
    slots: [Slot<T>; N],
    kind: &'static str,
}

/// A locked slot, and the state that it is left in.
struct Locked<'a, T>(&'a Slot<T>, u32);

impl<T> Drop for Locked<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.state.store(self.1, Release);
    }
}

impl<T> Locked<'_, T> {
    #[inline]
    fn object(&mut self) -> &mut T {
        // SAFETY: an open slot points to its object, and the lock keeps everybody else away.
        unsafe { &mut *self.0.object.load(Relaxed) }
    }
}

impl<T, const N: usize> Slots<T, N> {
    pub(crate) const fn new(kind: &'static str) -> Self {
        Self {
            slots: [const { Slot { state: AtomicU32::new(0), object: AtomicPtr::new(ptr::null_mut()) } }; N],
            kind,
        }
    }

    #[inline]
    fn lock(&self, id: u64) -> Outcome<Locked<'_, T>> {
        let state = (id >> 32) as u32;
        match self.slots.get(id as u32 as usize) {
            Some(slot) if state & (OPEN | LOCKED) == OPEN => {
                match slot.state.compare_exchange(state, state | LOCKED, Acquire, Relaxed) {
                    Ok(_) => Ok(Locked(slot, state)),
                    Err(found) => Err(self.refuse(id, found == state | LOCKED)),
                }
            }
            _ => Err(self.refuse(id, false)),
        }
    }

    #[cold]
    #[inline(never)]
    fn refuse(&self, id: u64, busy: bool) -> Failed {
        if busy {
            Failed::new(COULOIR_BUSY, format_args!("another call is using the {}", self.kind))
        } else {
            Failed::bad_handle(self.kind, id)
        }
    }

    /// Gives a handle to the object that `make` returns, which must stay valid and unshared until it is
    /// [closed](Self::close).
    pub(crate) fn open(&'static self, make: impl FnOnce() -> Outcome<&'static mut T>) -> Outcome<u64> {
        let vacant = |state| (state & (OPEN | LOCKED) == 0).then_some(state | LOCKED);
        let claimed = (0_u64..).zip(&self.slots).find_map(|(index, slot)| {
            Some((index, Locked(slot, slot.state.fetch_update(Acquire, Relaxed, vacant).ok()?)))
        });
        let (index, mut locked) = claimed.ok_or_else(|| {
            Failed::new(COULOIR_TABLES_FULL, format_args!("too many {}s are open", self.kind))
        })?;
        locked.0.object.store(make()?, Relaxed);
        locked.1 += OPEN;
        Ok(u64::from(locked.1) << 32 | index)
    }

    #[inline]
    pub(crate) fn with<R>(&self, id: u64, body: impl FnOnce(&mut T) -> Outcome<R>) -> Outcome<R> {
        body(self.lock(id)?.object())
    }

    /// Empties the slot, unless `finish` fails. All the object's tables are in the caller's buffer, so it is not dropped.
    pub(crate) fn close(&self, id: u64, finish: impl FnOnce(&mut T) -> Outcome) -> Outcome {
        let mut locked = self.lock(id)?;
        finish(locked.object())?;
        locked.1 = locked.1.wrapping_add(OPEN);
        Ok(())
    }
}
