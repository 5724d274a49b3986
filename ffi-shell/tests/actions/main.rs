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
    let (mut blocks, mut stitched) = (0, 0);
    for seed in 0..400 {
        let mut input = vec![0; 2000];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        let counts = interpreter::run(&input);
        (blocks, stitched) = (blocks + counts.0, stitched + counts.1);
    }
    println!("{blocks} allocations succeeded, of which {stitched} were stitched");
    assert!(blocks > 6000 && stitched > 100);
}
