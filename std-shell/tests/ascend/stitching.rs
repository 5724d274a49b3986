//! Stitched blocks in every call that takes a block, the trial of a second mapping, and the headroom.

use couloir::acl::{DeviceAllocator, GraphMemory, Lender, Stream};
use couloir::backend::Capabilities;
use couloir::{ArenaConfig, Contents, Error, Pool, Request};

use crate::support::*;

const PIECE: u64 = 4 * MIB - 32;
/// As much as the holes that [`fragment`] leaves.
const STITCHED: u64 = 16 * MIB - 32;

/// Leaves four holes with work queued on them, and returns the blocks between them, each filled with its address.
fn fragment(pool: &Pool, (stream, kernels): &(Stream, couloir_sim::Stream)) -> Vec<u64> {
    let blocks = [(); 8].map(|()| pool.allocate(Request::new(PIECE).on(stream.id())).unwrap());
    blocks.iter().for_each(|&addr| kernels.fill(addr, PIECE, addr));
    blocks.iter().step_by(2).for_each(|&addr| pool.free(addr).unwrap());
    blocks.into_iter().skip(1).step_by(2).collect()
}

fn stitches(pool: &Pool) -> bool {
    pool.properties().capabilities.contains(Capabilities::ALIAS)
}

#[test]
fn a_full_device_serves_what_fits_with_no_unmap_or_wait() {
    let rig = Rig::on(Machine::default().capacity(32 * MIB));
    let stream = rig.stream(0);
    let kept = fragment(rig.pool(0), &stream);
    stream.1.stall();
    rig.sim.reset_counts();
    let large = rig.ascend.malloc_on(STITCHED, &stream.0).unwrap();
    stream.1.fill(large, STITCHED, 1);
    assert_eq!(rig.sim.counts().into_keys().collect::<Vec<_>>(), ["aclrtMapMem", "aclrtReserveMemAddress"]);
    stream.1.release();
    kept.into_iter().for_each(|addr| stream.1.check(addr, PIECE, addr));
    stream.1.check(large, STITCHED, 1);
    drop(stream);
    rig.finish();
}

#[test]
fn copies_reach_a_stitched_block_from_the_host_and_a_peer_and_stay_within_it() {
    let rig = Rig::new();
    let stream = rig.stream(0);
    fragment(rig.pool(0), &stream);
    let (stitched, far) =
        (rig.ascend.malloc_on(STITCHED, &stream.0).unwrap(), rig.ascend.malloc(STITCHED, Some(1)).unwrap());
    assert_eq!((rig.pool(0).stats().view_bytes, rig.ascend.device_of(stitched + 9 * MIB)), (16 * MIB, Ok(0)));
    rig.upload(&pattern(STITCHED, 1), far).unwrap();
    rig.sim.reset_counts();
    rig.copy(far, stitched, STITCHED).unwrap();
    assert_eq!(rig.sim.count("aclrtMemcpyAsync"), 1, "the bytes went through the host");
    assert!(rig.download(stitched, STITCHED).unwrap() == pattern(STITCHED, 1));
    assert!(matches!(rig.download(stitched + 1, STITCHED), Err(Error::OutOfBounds { .. })));
    drop(stream);
    rig.finish();
}

#[test]
fn arenas_keys_and_the_lender_draw_on_one_view_in_turn() {
    let rig = Rig::on(Machine::default().capacity(32 * MIB));
    let (pool, lender, stream) = (rig.pool(0), Lender::new(&rig.ascend), rig.stream(0));
    fragment(pool, &stream);
    lender.register(&stream.0).unwrap();
    let workspace = stream.1.run_operator(STITCHED, None).unwrap();

    let keyed = pool.keyed();
    let named = keyed.acquire("weights", Request::new(STITCHED).on(stream.0.id())).unwrap().addr();
    stream.1.fill(named, STITCHED, 2);
    keyed.release("weights").unwrap();

    let mut config = ArenaConfig::default();
    config.stream = Some(stream.0.id());
    let arena = pool.arena(config).unwrap();
    let bumped = arena.allocate(STITCHED).unwrap().addr();
    stream.1.fill(bumped, STITCHED, 3);
    assert_eq!(([named, bumped], pool.stats().stitched_bytes), ([workspace; 2], 16 * MIB));
    drop((arena, keyed, stream, lender));
    rig.finish();
}

#[test]
fn sleep_keeps_the_contents_around_a_stitched_block_that_is_freed_meanwhile() {
    let rig = Rig::new();
    let (pool, stream) = (rig.pool(0), rig.stream(0));
    // Odd sizes make neighbours share pages.
    let blocks = [(); 12].map(|()| rig.ascend.malloc_on(3 * MIB + 8, &stream.0).unwrap());
    blocks.iter().for_each(|&addr| stream.1.fill(addr, 3 * MIB, addr));
    blocks.iter().step_by(2).for_each(|&addr| pool.free(addr).unwrap());
    let [freed, kept] = [(); 2].map(|()| rig.ascend.malloc_on(5 * MIB, &stream.0).unwrap());
    stream.1.fill(kept, 5 * MIB, 1);
    assert!(pool.stats().view_bytes >= 10 * MIB);

    pool.suspend(Contents::Save).unwrap();
    assert_eq!((rig.sim.physical(0).now, rig.sim.mappings().now), (0, 0));
    pool.free(freed).unwrap();
    pool.resume().unwrap();
    blocks.iter().skip(1).step_by(2).for_each(|&addr| stream.1.check(addr, 3 * MIB, addr));
    stream.1.check(kept, 5 * MIB, 1);
    drop(stream);
    rig.finish();
}

#[test]
fn a_graph_on_a_full_device_keeps_its_view_through_a_trim_and_sleep() {
    let rig = Rig::on(Machine::default().capacity(32 * MIB));
    let (pool, stream) = (rig.pool(0), rig.stream(0));
    let kept = fragment(pool, &stream);
    let capture = GraphMemory::new(pool).unwrap().capture(&stream.0).unwrap();
    let temporary = rig.ascend.malloc_on(STITCHED, &stream.0).unwrap();
    stream.1.fill(temporary, STITCHED, 1);
    stream.1.check(temporary, STITCHED, 1);
    pool.free(temporary).unwrap();
    let graph = capture.finish().unwrap();

    assert_eq!(pool.trim(0), Ok(0));
    pool.suspend(Contents::Save).and_then(|()| pool.resume()).unwrap();
    // SAFETY: the graph uses only its own memory.
    unsafe { graph.launch(&stream.0) }.unwrap();
    kept.into_iter().for_each(|addr| stream.1.check(addr, PIECE, addr));
    drop(graph);
    assert_eq!(pool.trim(0), Ok(16 * MIB));
    drop(stream);
    rig.finish();
}

#[test]
fn a_recording_and_a_snapshot_show_a_stitched_block_once() {
    let (rig, folder) = (Rig::new(), tempfile::tempdir().unwrap());
    let (pool, stream, path) = (rig.pool(0), rig.stream(0), folder.path().join("trace.csv"));
    fragment(pool, &stream);
    let stitched = rig.ascend.malloc_on(STITCHED, &stream.0).unwrap();
    let states = pool
        .snapshot()
        .windows(8)
        .filter(|word| [b"active_a", b"inactive"].contains(&(*word).try_into().unwrap()))
        .count();
    assert_eq!(states, 5);
    pool.record(&path).and_then(|()| pool.free(stitched)).and_then(|()| pool.stop_recording()).unwrap();
    let rows = std::fs::read_to_string(path).unwrap();
    assert_eq!(["alloc,", &format!(",{STITCHED},"), "free,"].map(|row| rows.matches(row).count()), [5, 1, 1]);
    drop(stream);
    rig.finish();
}

#[test]
fn pages_move_where_a_second_mapping_is_refused_incoherent_or_turned_off() {
    let machine = || Machine::default().capacity(32 * MIB);
    let machines = [machine().profile(Profile::NoAlias), machine().coherent_aliases(false), machine()];
    for (machine, stitch) in machines.into_iter().zip([None, Some(true), Some(false)]) {
        let rig = Rig::with(Sim::new(machine), |config| config.stitch = stitch);
        let stream = rig.stream(0);
        fragment(rig.pool(0), &stream);
        stream.1.fill(rig.ascend.malloc_on(STITCHED, &stream.0).unwrap(), STITCHED, 1);
        assert_eq!((stitches(rig.pool(0)), rig.pool(0).stats().moved_bytes), (false, 16 * MIB));
        assert!(stitch != Some(false) || rig.sim.count("aclrtMemcpy") == 0, "it was tried all the same");
        drop(stream);
        rig.finish();
    }
}

#[test]
fn a_trial_that_a_full_device_puts_off_is_made_before_the_first_view() {
    for is_coherent in [true, false] {
        let rig = Rig::on(Machine::default().capacity(64 * MIB).coherent_aliases(is_coherent));
        rig.sim.other_process_takes(0, 64 * MIB);
        let (pool, stream) = (rig.pool(0), rig.stream(0));
        rig.sim.other_process_takes(0, 0);
        fragment(pool, &stream);
        let large = rig.ascend.malloc_on(STITCHED, &stream.0).unwrap();
        stream.1.fill(large, STITCHED, 1);
        stream.1.check(large, STITCHED, 1);
        assert_eq!(pool.stats().stitched_bytes > 0, is_coherent);
        drop(stream);
        rig.finish();
    }
}

#[test]
fn the_trial_does_not_spoil_a_frameworks_capture() {
    let rig = Rig::new();
    rig.sim.set_device(0);
    let kernels = rig.sim.stream();
    kernels.begin_capture();
    assert!(stitches(rig.pool(0)) && rig.sim.count("aclrtMemcpy") > 0);
    kernels.end_capture().unwrap();
    rig.sim.assert_no_violations();
}

#[test]
fn others_can_allocate_beside_a_pool_that_never_tries_the_full_device() {
    for aliasing in [true, false] {
        let rig = Rig::on(Machine::default().capacity(4 * GIB).aliasing(aliasing));
        let (mut rng, mut blocks) = (fastrand::Rng::with_seed(1), Vec::new());
        for _ in 0..1000 {
            let size = rng.u64(MIB..700 * MIB);
            blocks.push(rig.ascend.malloc(size, Some(0)).unwrap());
            while rig.pool(0).stats().live_bytes > 3 * GIB {
                let block = blocks.swap_remove(rng.usize(..blocks.len()));
                rig.pool(0).free_after(block, couloir::After::Nothing).unwrap();
            }
        }
        assert!(rig.sim.physical(0).peak <= 4 * GIB - 256 * MIB);
        assert!(rig.sim.log().iter().all(|call| &*call.name != "aclrtMallocPhysical" || call.code == 0));
        rig.finish();
    }
}
