//! Suspend and resume.

use couloir_core::{Error, ExtentKind, MemoryKind, Mode, PoolConfig, Range, Refusal};

use super::device::{Device, Injected};
use super::rig::{A, Family, MIB, PAGE, Rig};

/// Suspends, and returns the runs that were offered for saving.
fn suspend(rig: &Rig) -> Vec<Range> {
    rig.device.machine().live.clear();
    let mut runs = Vec::new();
    let save = || {
        runs = rig.memory();
        Ok(())
    };
    rig.pool.suspend(save).unwrap();
    runs
}

#[test]
fn a_suspended_pool_makes_way_for_another_and_returns_at_the_same_addresses() {
    let (device, family) = (Device::new(MemoryKind::Pages, 20 * PAGE), Family::new(None));
    let [sleeper, other] = [(); 2].map(|()| Rig::on(&device, PoolConfig::new(Mode::Steady), &family));
    let [weights, cache, idle] = [10 * PAGE, 4 * PAGE, 3 * PAGE].map(|size| sleeper.busy(size, A));
    sleeper.free(idle);
    assert_eq!(suspend(&sleeper), [Range::new(weights.addr(), 14 * PAGE)]);
    assert_eq!((device.machine().used, sleeper.held()), (0, 0));
    assert_eq!(sleeper.try_allocate(1), Err(Refusal::Suspended.into()));

    let large = other.allocate(15 * PAGE);
    assert!(matches!(sleeper.pool.resume(|| Ok(())), Err(Error::OutOfMemory(_))));
    assert_eq!((sleeper.pool.is_suspended(), sleeper.held()), (true, 0));
    other.free(large);
    sleeper.pool.free(cache).unwrap();
    sleeper.pool.resume(|| Ok(())).unwrap();
    assert_eq!(sleeper.held(), 10 * PAGE, "what was freed meanwhile does not come back");
    assert!(device.machine().is_backed(weights.addr(), weights.addr() + 10 * PAGE));
    drop(other);
    sleeper.finish();
}

#[test]
fn a_graphs_freed_temporaries_come_back_too() {
    let rig = Rig::paged(Mode::Steady, None);
    rig.pool.begin_capture(A, rig.pool.create_private_set().unwrap()).unwrap();
    let temporary = rig.busy(3 * PAGE, A);
    rig.free(temporary);
    assert_eq!(rig.pool.suspend(|| Ok(())), Err(Refusal::Capturing.into()));
    rig.pool.end_capture(A).unwrap();
    suspend(&rig);
    rig.pool.resume(|| Ok(())).unwrap();
    assert!(rig.device.machine().is_backed(temporary.addr(), temporary.addr() + 3 * PAGE));
    rig.finish();
}

#[test]
fn a_refused_or_unsaved_suspend_leaves_the_pool_running() {
    let rig = Rig::paged(Mode::Steady, None);
    let block = rig.busy(MIB, A);
    rig.pool.pin(block).unwrap();
    assert_eq!(rig.pool.suspend(|| Ok(())), Err(Refusal::Pinned.into()));
    rig.pool.unpin(block).unwrap();
    assert_eq!(rig.pool.suspend(|| Err(Injected("save"))), Err(Error::Backend(Injected("save"))));
    assert_eq!(rig.pool.resume(|| Ok(())), Err(Refusal::NotSuspended.into()));
    let _more = rig.allocate(MIB);
    let segments = Rig::new(MemoryKind::Segments, Mode::Steady, None);
    assert!(matches!(segments.pool.suspend(|| Ok(())), Err(Error::Refused(Refusal::Unsupported(_)))));
}

#[test]
fn a_suspended_pool_can_be_dropped() {
    let rig = Rig::paged(Mode::Steady, None);
    let _block = rig.busy(5 * PAGE, A);
    suspend(&rig);
    rig.finish();
}

/// A pool that is meant to sleep.
fn sleeper() -> Rig {
    let mut config = PoolConfig::new(Mode::Steady);
    config.large_pages = true;
    Rig::on(&Device::aliasing(u64::MAX), config, &Family::new(None))
}

fn sleep_and_wake(rig: &Rig) {
    let live = std::mem::take(&mut rig.device.machine().live);
    rig.pool.suspend(|| Ok(())).unwrap();
    rig.pool.resume(|| Ok(())).unwrap();
    assert!(live.iter().all(|(&start, &end)| rig.device.machine().is_backed(start, end)));
    rig.device.machine().live = live;
}

#[test]
fn weights_take_little_more_than_their_size_and_no_more_pages_than_torchs_segments() {
    // In MiB, and the segments that torch_npu's allocator takes for 32 such layers.
    for (layer, segments) in [(&[8, 4, 12, 6][..], 64), (&[3; 24], 128), (&[48, 32, 224, 112], 128)] {
        let rig = sleeper();
        layer.repeat(32).into_iter().for_each(|size| _ = rig.allocate(size * MIB + 64));
        assert!(rig.pool.stats().efficiency() >= 1.0 / 1.03, "{layer:?}");
        assert!(rig.device.machine().page_lengths().len() <= segments, "{layer:?}");
        rig.finish();
    }
}

#[test]
fn no_neighbour_keeps_a_large_weights_page_in_use() {
    let rig = sleeper();
    let layers: Vec<_> = (0..8).map(|_| [192, 32, 4].map(|size| rig.allocate(size * MIB + 64))).collect();
    layers.iter().for_each(|layer| rig.free(layer[0]));
    assert_eq!(rig.pool.trim(0), Ok(8 * 194 * MIB));
    rig.finish();
}

#[test]
fn blocks_share_pages_after_a_resume_and_the_next_one_leaves_out_what_was_freed() {
    let rig = sleeper();
    let blocks: Vec<_> = (0..640).map(|_| rig.allocate(3 * PAGE)).collect();
    sleep_and_wake(&rig);
    assert_eq!(rig.device.machine().page_lengths(), [30 * PAGE; 64]);

    blocks.iter().skip(1).step_by(2).for_each(|&block| rig.free(block));
    sleep_and_wake(&rig);
    assert_eq!(rig.held(), 320 * 3 * PAGE);
    rig.finish();
}

#[test]
fn what_a_graph_has_freed_is_saved_through_the_address_that_it_used_last() {
    let rig = Rig::stitching(None);
    rig.pool.begin_capture(A, rig.pool.create_private_set().unwrap()).unwrap();
    let blocks = [(); 4].map(|()| rig.busy(2 * PAGE, A));
    [blocks[0], blocks[2]].into_iter().for_each(|block| rig.free(block));
    let output = rig.busy(4 * PAGE, A);
    rig.free(output);
    let later = rig.busy(PAGE, A);
    rig.free(later);
    rig.pool.end_capture(A).unwrap();
    rig.device.machine().live.clear();
    let mut saved = Vec::<Range>::new();
    let save = || {
        for extent in rig.extents() {
            let mut rest = extent.range;
            match extent.kind {
                ExtentKind::Live(_) => saved.push(rest),
                ExtentKind::Free | ExtentKind::Pending => {
                    while rest.len > 0 {
                        saved.push(rig.pool.last_used_at(rest));
                        rest = Range::between(rest.addr + saved[saved.len() - 1].len, rest.end());
                    }
                }
                _ => {}
            }
        }
        Ok(())
    };
    rig.pool.suspend(save).unwrap();
    let bytes_in = |addr, len| -> u64 {
        saved.iter().map(|run| run.end().min(addr + len).saturating_sub(run.addr.max(addr))).sum()
    };
    assert_eq!([bytes_in(output.addr(), 4 * PAGE), bytes_in(later.addr(), PAGE)], [3 * PAGE, PAGE]);
    assert_eq!(bytes_in(0, u64::MAX), 8 * PAGE);
}
