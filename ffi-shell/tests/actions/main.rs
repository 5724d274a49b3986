//! Seeded lists of actions on the C API.
#![cfg(feature = "std")]

#[path = "../../../tests/support/child.rs"]
mod child;
mod device;
mod handles;
mod interpreter;
#[path = "../../../tests/support/seccomp.rs"]
mod seccomp;

#[test]
fn any_calls_in_any_order_keep_blocks_apart_and_leak_nothing() {
    let mut blocks = 0;
    for seed in 0..100 {
        let mut input = vec![0; 2000];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        blocks += interpreter::run(&input);
    }
    assert!(blocks > 1500, "only {blocks} allocations succeeded");
}
