//! Handles: many at once, and calls on one that another thread is destroying.

use std::mem::MaybeUninit;
use std::ptr::null;
use std::sync::Barrier;

use couloir_ffi::arena::{couloir_arena_allocate, couloir_arena_create, couloir_arena_destroy};
use couloir_ffi::blocks::{couloir_pool_allocate, couloir_pool_free};
use couloir_ffi::config::{
    COULOIR_BACKEND_HOST, couloir_budget_destroy, couloir_budget_held, couloir_budget_with_limit,
    couloir_config,
};
use couloir_ffi::pool::{couloir_pool, couloir_pool_destroy, couloir_pool_open};
use couloir_ffi::status::{COULOIR_BAD_HANDLE, COULOIR_BUSY, COULOIR_CLOSED, COULOIR_OK, couloir_status};

use crate::child::alone;

fn made<T>(call: impl FnOnce(Option<&mut MaybeUninit<T>>) -> couloir_status) -> Result<T, couloir_status> {
    let mut result = MaybeUninit::uninit();
    match call(Some(&mut result)) {
        // SAFETY: a call that succeeds writes its result.
        COULOIR_OK => Ok(unsafe { result.assume_init() }),
        status => Err(status),
    }
}

fn open() -> couloir_pool {
    let config = couloir_config { backend: COULOIR_BACKEND_HOST, ..Default::default() };
    // SAFETY: the settings are as long as they say.
    made(|pool| unsafe { couloir_pool_open(&config, pool) }).unwrap()
}

/// Two threads call until the handle is gone, and each may be told only `meanwhile` before that.
fn race(call: impl Fn() -> couloir_status + Sync, destroy: impl Fn(), meanwhile: &[couloir_status]) {
    let started = Barrier::new(3);
    let keep_calling = || {
        let mut status = call();
        started.wait();
        while status != COULOIR_BAD_HANDLE {
            assert!(status == COULOIR_OK || meanwhile.contains(&status), "status {status}");
            std::thread::yield_now();
            status = call();
        }
    };
    std::thread::scope(|scope| {
        (0..2).for_each(|_| _ = scope.spawn(keep_calling));
        started.wait();
        destroy();
    });
}

fn destroy_under_calls() {
    for _ in 0..50 {
        let pool = open();
        // SAFETY: there are no settings and no stream, and the block is freed once.
        unsafe {
            let arena = made(|arena| couloir_arena_create(pool, null(), arena)).unwrap();
            let bump = || made(|addr| couloir_arena_allocate(arena, 8, 0, addr)).err().unwrap_or(COULOIR_OK);
            race(bump, || assert_eq!(couloir_arena_destroy(arena), COULOIR_OK), &[COULOIR_BUSY]);

            let cycle = || match made(|addr| couloir_pool_allocate(pool, 4096, 0, None, addr)) {
                Ok(addr) => couloir_pool_free(pool, addr),
                Err(status) => status,
            };
            race(
                cycle,
                || assert_eq!(couloir_pool_destroy(pool), COULOIR_OK),
                &[COULOIR_BUSY, COULOIR_CLOSED],
            );
        }
    }
}

#[test]
fn a_destroy_waits_for_the_calls_in_progress() {
    destroy_under_calls();
}

#[test]
fn so_it_does_where_membarrier_is_forbidden() {
    alone(|| {
        if crate::seccomp::forbid(libc::SYS_membarrier, None) {
            destroy_under_calls();
        }
    });
}

#[test]
fn thousands_of_handles_stay_apart() {
    let budgets: Vec<_> =
        (0..3000).map(|_| made(|budget| couloir_budget_with_limit(0, budget)).unwrap()).collect();
    budgets.iter().step_by(3).for_each(|&budget| assert_eq!(couloir_budget_destroy(budget), COULOIR_OK));
    for (index, &budget) in budgets.iter().enumerate() {
        let expected = if index % 3 == 0 { Err(COULOIR_BAD_HANDLE) } else { Ok(0) };
        assert_eq!(made(|held| couloir_budget_held(budget, held)), expected);
        assert_eq!(couloir_pool_destroy(couloir_pool { id: budget.id }), COULOIR_BAD_HANDLE);
    }
}
