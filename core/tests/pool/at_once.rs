//! Allocating without blocking.

use couloir_core::{Mode, Refusal, Request};

use super::rig::{A, B, MIB, PAGE, Rig};

#[test]
fn only_memory_that_is_ready_is_taken_and_nothing_is_called() {
    let rig = Rig::paged(Mode::Steady, None);
    let on = |stream| Request::new(MIB).on(stream);
    assert_eq!((rig.pool.try_allocate(on(A)), rig.calls()), (Err(Refusal::WouldBlock), 0));
    let _known = rig.allocate(Request::new(PAGE).on(B));
    rig.free(rig.busy(2 * PAGE, A));
    rig.pool.reserve(8).unwrap();

    let (calls, tables) = (rig.calls(), rig.pool.stats().table_bytes);
    assert_eq!(rig.pool.try_allocate(on(B)), Err(Refusal::WouldBlock));
    let blocks = [on(A), on(A).align(PAGE)].map(|request| rig.pool.try_allocate(request).unwrap());
    assert_eq!((blocks[1].addr() - blocks[0].addr(), blocks[1].addr() % PAGE), (PAGE, 0));
    assert_eq!(rig.pool.try_allocate(Request::new(PAGE).on(A)), Err(Refusal::WouldBlock));
    assert_eq!(rig.pool.try_allocate(Request::new(0).on(A)), Err(Refusal::ZeroSize));
    assert!(matches!(rig.pool.try_allocate(on(A).at(0)), Err(Refusal::Unsupported(_))));
    assert_eq!((rig.calls(), rig.pool.stats().table_bytes), (calls, tables));
    rig.finish();
}

#[test]
fn a_lock_that_the_interrupted_code_holds_is_not_waited_for() {
    let rig = Rig::paged(Mode::Steady, None);
    rig.free(rig.allocate(PAGE));
    rig.pool.reserve(2).unwrap();
    let request = Request::new(MIB).declared();
    rig.pool.before_fork();
    assert_eq!(rig.pool.try_allocate(request), Err(Refusal::WouldBlock));
    // SAFETY: this thread has just called `before_fork`.
    unsafe { rig.pool.after_fork(false, true) };

    let budget = couloir_core::Platform::budget(rig.pool.platform());
    budget.before_fork();
    let served = [1, 4096].map(|align| rig.pool.try_allocate(request.align(align)).is_ok());
    // SAFETY: likewise.
    unsafe { budget.after_fork(false) };
    assert_eq!(served, [true; 2]);
    rig.finish();
}
