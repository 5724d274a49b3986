use std::ffi::CStr;

use couloir_sim::{Config, Copied, Rule, Sim};

use crate::client::*;

fn gauge(sim: &Sim, name: &CStr) -> u64 {
    let mut value = 0u64;
    ok!(sim, couloirSimGet(name.as_ptr(), 0, &raw mut value));
    value
}

#[test]
fn copies_count_by_direction_once_they_have_run() {
    let sim = opened(Config::default());
    let (block, pinned, mut root) = (sim.malloc(256), make!(sim, aclrtMallocHost(256)), [0u8; 4108]);
    ok!(sim, aclrtMemcpy(block, 256, pinned, 10, 1));
    ok!(sim, aclrtMemcpy(block + 64, 64, block, 64, 3));
    ok!(sim, couloirSimPeek(pinned, block, 64));
    ok!(sim, aclrtMemcpyAsyncWithCondition(pinned, 256, block, 200, 2, 0));
    ok!(sim, HcclGetRootInfo(root.as_mut_ptr()));
    assert_eq!(sim.copied(), Copied { to_device: 10, to_host: 0 });
    sim.sync_device();
    let read =
        || [c"copied_to_device", c"copied_to_host", c"acl_calls", c"calls"].map(|name| gauge(&sim, name));
    assert_eq!(read(), [10, 200, 4, 5]);
    ok!(sim, couloirSimResetCounts());
    assert_eq!(read(), [0; 4]);
}

#[test]
fn a_reset_peak_is_what_is_held_now() {
    let sim = opened(Config::default());
    sim.malloc(64);
    sim.free(sim.malloc(64));
    ok!(sim, aclrtFreeHost(make!(sim, aclrtMallocHost(64))));
    let read = || [c"peak_physical", c"peak_pinned"].map(|name| gauge(&sim, name));
    assert_eq!(read(), [8192, 64]);
    ok!(sim, couloirSimResetPeaks());
    assert_eq!(read(), [4096, 0]);
}

#[test]
fn a_long_copy_is_counted_and_checked_but_moves_nothing() {
    let sim = opened(Config::default().max_moved_copy(4));
    let (block, pinned) = (sim.malloc(64), make!(sim, aclrtMallocHost(64)));
    let (short, long) = ([1u8; 4], [2u8; 5]);
    ok!(sim, aclrtMemcpy(block, 64, short.as_ptr(), 4, 1));
    ok!(sim, aclrtMemcpy(block, 64, long.as_ptr(), 5, 1));
    assert_eq!(sim.read(block, 4), [1; 4]);
    sim.reset_counts();
    ok!(sim, aclrtMemcpyAsync(pinned, 64, block, 64, 2, 0));
    sim.stream().fill(block, 8, 0);
    sim.sync_device();
    assert_eq!((sim.copied().to_host, sim.broken_rules()), (64, vec![Rule::Race]));
}
