//! The C API's hazard pointers: the shell's own source, compiled over loom's atomics.

#[path = "../../../ffi-shell/src/handle/protocol.rs"]
mod protocol;

use std::sync::atomic::Ordering::SeqCst;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::{AtomicU64, fence};
use protocol::{Hazard, Published};

const ID: u64 = 7;

struct World {
    hazard: Hazard,
    slot: Published,
    /// Whether the object exists. Loom fails any unordered access.
    object: UnsafeCell<bool>,
}

impl World {
    fn set_alive(&self, alive: bool) {
        // SAFETY: loom checks that the access is exclusive before it happens.
        self.object.with_mut(|object| assert_ne!(unsafe { object.replace(alive) }, alive));
    }

    fn call(&self, fence: fn()) {
        self.hazard.protect(ID, fence);
        if self.slot.holds(ID) {
            // SAFETY: as above.
            assert!(self.object.with(|object| unsafe { *object }), "a call found a dropped object");
        }
        self.hazard.clear();
    }

    /// Returns whether this thread won the object. The real one asks again until the hazard is clear.
    fn destroy(&self, barrier: fn()) -> bool {
        let won = self.slot.withdraw(ID);
        barrier();
        if won && !self.hazard.protects(ID) {
            self.set_alive(false);
        }
        won
    }
}

/// One thread makes two calls on a handle while it is made, and two others try to destroy it.
fn calls_and_destroyers(call_fence: fn(), barrier: fn()) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(3);
    model.check(move || {
        let (hazard, slot) = (Hazard(AtomicU64::new(0)), Published(AtomicU64::new(0)));
        let world = Arc::new(World { hazard, slot, object: UnsafeCell::new(false) });
        let (called, destroyed) = (world.clone(), world.clone());
        let caller = loom::thread::spawn(move || (0..2).for_each(|_| called.call(call_fence)));
        world.set_alive(true);
        world.slot.publish(ID);
        let rival = loom::thread::spawn(move || destroyed.destroy(barrier));
        assert_ne!(world.destroy(barrier), rival.join().unwrap(), "exactly one destroyer wins");
        caller.join().unwrap();
    });
}

/// The OS's barrier acts as this on the destroyer, and on each caller where the compiler may not reorder.
fn full_fence() {
    fence(SeqCst);
}

#[test]
fn no_call_meets_a_dropped_object() {
    calls_and_destroyers(full_fence, full_fence);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn without_the_fence_on_the_callers_side_one_would() {
    calls_and_destroyers(|| (), full_fence);
}
