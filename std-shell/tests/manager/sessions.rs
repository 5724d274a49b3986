//! Arenas, on their own and under a session's number.

use couloir::manager::{Error, MemType, MemoryManager};
use couloir::{ArenaConfig, Pool, Refusal, Request};

use crate::support::*;

fn on(stream: &couloir::acl::Stream) -> ArenaConfig {
    let mut config = ArenaConfig::new();
    config.stream = Some(stream.id());
    config
}

#[test]
fn a_session_can_have_what_small_blocks_have_freed() {
    let mut limited = host_config();
    limited.pool.limit = Some(100 * MIB);
    let (_sim, on_device) = on_sim(100 * MIB);
    for manager in [started(limited), on_device] {
        let small: Vec<_> =
            (0..70 * 64).map(|_| manager.malloc_memory(HBM, "", MIB / 64, 0).unwrap()).collect();
        small.into_iter().for_each(|addr| manager.free_memory(HBM, addr, 0).unwrap());
        let sessions = manager.session_scope_mem_instance(HBM).unwrap();
        sessions.malloc(70 * MIB, 1, 0).unwrap();
        sessions.free(1, 0).unwrap();
        // Chunks must not lose the space between blocks that fit them badly.
        (0..19).for_each(|_| _ = sessions.malloc(5 * MIB, 1, 0).unwrap());
    }
}

#[test]
fn a_repeated_session_makes_no_driver_call() {
    for (memory, largest) in [(HBM, 4096), (HBM, MIB), (HBM, 8 * MIB), (MemType::P2P_DDR, MIB)] {
        let (sim, manager) = on_sim(16 * GIB);
        let ((stream, kernels), sessions) =
            (stream(&sim), manager.session_scope_mem_instance(memory).unwrap());
        let calls = [1, 2, 3, 4].map(|session| {
            let (before, mut random) = (sim.calls(), fastrand::Rng::with_seed(3));
            sessions.open(session, on(&stream), 0).unwrap();
            for _ in 0..1000 {
                kernels.fill(sessions.malloc(random.u64(8..largest), session, 0).unwrap(), 8, session);
            }
            manager.free_session_memory(session, 0).unwrap();
            sim.calls() - before
        });
        // Which blocks are kept apart depends on the size of the pool, so the second session can need a page more.
        assert!(
            calls[0] > 0 && calls[1] <= 4 && calls[2..] == [0; 2],
            "{memory}, up to {largest}: {calls:?}"
        );
        drop((stream, sessions));
        finish(&sim, manager);
    }
}

#[test]
fn a_freed_session_is_reused_only_after_its_work() {
    let (sim, manager) = on_sim(16 * MIB);
    let ((first, reader), (second, writer)) = (stream(&sim), stream(&sim));
    let sessions = manager.session_scope_mem_instance(HBM).unwrap();
    sessions.open(1, on(&first), 0).unwrap();
    let addr = sessions.malloc(10 * MIB, 1, 0).unwrap();
    reader.fill(addr, 4096, 1);
    reader.check(addr, 4096, 1);
    sessions.free(1, 0).unwrap();
    assert_eq!(reader.queued(), 2);
    assert_eq!(
        manager.caching_instance(HBM).unwrap().malloc(Request::new(10 * MIB).on(second.id()), 0),
        Ok(addr)
    );
    writer.fill(addr, 4096, 2);
    drop((first, second, sessions));
    finish(&sim, manager);
}

#[test]
fn a_rewind_never_hands_out_what_another_stream_or_the_cpu_would_race_with() {
    let (sim, manager) = on_sim(GIB);
    manager.initialize(&[MemType::HOST]).unwrap();
    let ((own, _), (side, _)) = (stream(&sim), stream(&sim));
    for (memory, is_shared, is_reused) in
        [(HBM, false, true), (HBM, true, false), (MemType::HOST, false, false)]
    {
        let mut arena = manager.mem_instance(memory).unwrap().pool(0).unwrap().arena(on(&own)).unwrap();
        arena.allocate(64).unwrap();
        let mark = arena.mark().unwrap();
        let addr = arena.allocate(64).unwrap().addr();
        if is_shared {
            arena.use_on(side.id()).unwrap();
        }
        arena.rewind(mark).unwrap();
        assert_eq!(arena.allocate(64).unwrap().addr() == addr, is_reused, "{memory}, {is_shared}");
    }
}

#[test]
fn a_session_has_a_quota_marks_and_a_number_that_can_be_used_again() {
    let manager = on_host();
    let (sessions, mut config) = (manager.session_scope_mem_instance(HBM).unwrap(), ArenaConfig::new());
    config.quota = Some(1024);
    sessions.open(1, config, 0).unwrap();
    assert_eq!(sessions.open(1, config, 0), Err(Error::SessionExists(1)));
    let mark = sessions.with_arena(1, 0, |arena| arena.mark()).unwrap();
    sessions.malloc(1024, 1, 0).unwrap();
    assert_eq!(refusal(sessions.malloc(1, 1, 0)), Refusal::QuotaExceeded { quota: 1024, needed: 1025 });
    sessions.with_arena(1, 0, |arena| arena.rewind(mark)).unwrap();
    sessions.malloc(1, 1, 0).unwrap();
    sessions.free(1, 0).unwrap();
    assert_eq!(refusal(sessions.malloc(0, 1, 0)), Refusal::ZeroSize);
    assert_eq!(sessions.free(1, 0), Err(Error::UnknownSession(1)));
    sessions.malloc(MIB, 1, 0).unwrap();
}

#[test]
fn threads_that_share_a_session_get_distinct_blocks() {
    let manager = on_host();
    let sessions = manager.session_scope_mem_instance(HBM).unwrap();
    let blocks = || (0..5000).map(|_| sessions.malloc(4096, 1, 0).unwrap()).collect::<Vec<_>>();
    let mut all =
        std::thread::scope(|scope| [(); 3].map(|()| scope.spawn(blocks)).map(|one| one.join().unwrap()))
            .concat();
    all.sort_unstable();
    assert!(all.windows(2).all(|pair| pair[0] + 4096 <= pair[1]));
}

#[test]
fn an_arena_block_cannot_reach_its_neighbour() {
    let arena = Pool::host().unwrap().arena(ArenaConfig::new()).unwrap();
    let (mut low, mut high) = (arena.allocate_aligned(3, 1).unwrap(), arena.allocate_aligned(3, 1).unwrap());
    high.write(0, b"two").unwrap();
    low.write(0, b"one").unwrap();
    assert!(matches!(low.write(1, b"one"), Err(couloir::Error::OutOfBounds { .. })));
    let mut seen = [0; 3];
    high.read(0, &mut seen).unwrap();
    assert_eq!((&seen, high.addr()), (b"two", low.addr() + 3));
}

#[test]
fn collections_of_the_other_versions_of_the_trait_work_too() {
    let pool = Pool::host().unwrap();
    let arena = pool.host_arena(ArenaConfig::new()).unwrap();
    let hasher = std::hash::RandomState::new();
    let mut squares = hashbrown::HashMap::with_hasher_in(hasher, &arena);
    squares.extend((0..1000_u64).map(|number| (number, number * number)));
    let mut values = allocator_api2_newest::vec::Vec::new_in(&arena);
    values.extend((0..1000).map(|number| squares[&number]));
    assert_eq!(values.iter().sum::<u64>(), 332_833_500);
    assert!(pool.owns(values.as_ptr().addr() as u64) && pool.owns((&raw const squares[&7]).addr() as u64));
}

#[test]
fn collections_live_in_a_host_arena_whose_pool_cannot_go_from_under_them() {
    let pool = Pool::host().unwrap();
    let mut arena = pool.host_arena(ArenaConfig::new()).unwrap();
    let mut numbers = allocator_api2::vec::Vec::new_in(&arena);
    (0..100_000_u64).for_each(|number| numbers.push(number));
    assert_eq!(pool.close(), Err(Refusal::Pinned.into()));
    assert_eq!(numbers.iter().sum::<u64>(), 4_999_950_000);
    drop(numbers);
    arena.reset().unwrap();
    pool.close().unwrap();
    assert!(allocator_api2::boxed::Box::try_new_in(1, &arena).is_err());

    let (_sim, manager) = on_sim(GIB);
    assert!(manager.mem_instance(HBM).unwrap().pool(0).unwrap().host_arena(ArenaConfig::new()).is_err());
}

#[test]
fn a_session_that_is_freed_on_the_wrong_device_says_where_it_is() {
    let (_sim, manager) = on_sim(GIB);
    manager.session_scope_mem_instance(HBM).unwrap().malloc(MIB, 7, 1).unwrap();
    let freed = manager.free_session_memory(7, 0);
    assert!(
        matches!(freed, Err(Error::SessionElsewhere { session: 7, device: 1, named: 0, .. })),
        "{freed:?}"
    );
    [1, 0].iter().for_each(|&device| manager.free_session_memory(7, device).unwrap());
}

#[test]
fn a_thread_that_has_a_sessions_arena_does_not_wait_for_itself() {
    let manager = started(host_config());
    let sessions = manager.session_scope_mem_instance(HBM).unwrap();
    sessions.malloc(1, 7, 0).unwrap();
    let inner = sessions.with_arena(7, 0, |_| Ok(sessions.malloc(1, 7, 0))).unwrap();
    assert!(matches!(inner, Err(Error::Pool(couloir::Error::Refused(Refusal::Busy)))), "{inner:?}");
}
