//! Counts that must not grow with the size of a pool. The `scale` benchmark has the instructions.

use couloir_core::{Mode, Request, Stream};

use super::rig::{MIB, Rig};

#[test]
fn one_allocation_over_the_frees_of_many_streams_waits_once_for_each() {
    let rig = Rig::paged(Mode::Tight, Some(400 * MIB));
    let blocks: Vec<_> = (0..400).map(|index| rig.busy(MIB, Stream::new(index % 20))).collect();
    blocks.into_iter().for_each(|block| rig.free(block));
    let _all = rig.allocate(Request::new(400 * MIB).on(Stream::new(20)));
    assert_eq!((rig.pool.stats().host_waits, rig.held()), (20, 400 * MIB));
    rig.finish();
}

#[test]
fn more_streams_than_there_are_indices_can_each_leave_a_live_block() {
    let rig = Rig::paged(Mode::Steady, None);
    for stream in (0..70_000).map(Stream::new) {
        let _kept = rig.pool.allocate(Request::new(64).on(stream)).unwrap();
        rig.pool.forget_stream(stream).unwrap();
    }
    assert_eq!(rig.pool.stats().live_blocks, 70_000);
    rig.finish();
}
