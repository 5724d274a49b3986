use couloir_core::{Arena, ArenaConfig, Error, Range, Refusal};

use crate::{PADDING, pool, pool_over};

#[test]
fn random_sessions_never_overlap_and_leave_the_range_whole() {
    for (seed, base) in [(1, 0), (2, 1 << 40), (3, u64::MAX - (1 << 32) + 1)] {
        let (pool, tables) = pool_over(Range::new(base, 1 << 32));
        let whole = pool.largest_available();
        let mut random = fastrand::Rng::with_seed(seed);
        let mut arena = Arena::new(&pool, ArenaConfig::new(), tables).unwrap();
        let (mut live, mut marks) = (Vec::<Range>::new(), Vec::new());
        for _ in 0..5000 {
            match random.u32(..100) {
                0 => {
                    arena.reset().unwrap();
                    live.clear();
                    marks.clear();
                }
                1..8 => marks.push((arena.mark().unwrap(), live.len())),
                8..14 if !marks.is_empty() => {
                    marks.truncate(random.usize(1..=marks.len()));
                    let (mark, blocks) = *marks.last().unwrap();
                    arena.rewind(mark).unwrap();
                    live.truncate(blocks);
                }
                _ => {
                    let (bits, align) = (random.u32(..22), 1 << random.u32(..22));
                    let size = random.u64(1..=1 << bits);
                    let new = Range::new(arena.allocate_aligned(size, align).unwrap().addr(), size + PADDING);
                    assert_eq!(new.addr % align, 0);
                    assert!(live.iter().all(|old| old.end() <= new.addr || new.end() <= old.addr));
                    live.push(new);
                }
            }
            for block in live.iter().rev().take(3) {
                let chunk = pool.block_containing(block.addr).unwrap();
                assert!(Range::new(chunk.block.addr(), chunk.size + PADDING).covers(*block));
            }
            assert_eq!(arena.stats().held_bytes, pool.stats().live_bytes);
        }
        drop(arena);
        pool.check().unwrap();
        assert_eq!(pool.largest_available(), whole);
    }
}

#[test]
fn a_rewind_reuses_the_addresses_and_spoils_later_marks() {
    let (pool, tables) = pool(1 << 20);
    let mut arena = Arena::new(&pool, ArenaConfig::new(), tables).unwrap();
    arena.allocate(100).unwrap();
    let early = arena.mark().unwrap();
    let first = arena.allocate(100).unwrap().addr();
    let late = arena.mark().unwrap();
    arena.rewind(early).unwrap();
    assert_eq!(arena.allocate(5000).unwrap().addr(), first);
    assert_eq!(arena.rewind(late), Err(Refusal::StaleMark));
    arena.reset().unwrap();
    assert_eq!(arena.rewind(early), Err(Refusal::StaleMark));
}

#[test]
fn marking_and_rewinding_in_a_loop_takes_no_more_bookkeeping() {
    let (pool, tables) = pool(1 << 20);
    let mut arena = Arena::new(&pool, ArenaConfig::new(), tables).unwrap();
    for _ in 0..10_000 {
        let mark = arena.mark().unwrap();
        arena.allocate(100_000).unwrap();
        arena.rewind(mark).unwrap();
    }
    assert_eq!(pool.stats().live_blocks, 0);
}

#[test]
fn a_quota_can_be_used_in_full_and_not_passed() {
    let (pool, tables) = pool(16 << 20);
    let mut config = ArenaConfig::new();
    config.quota = Some(1 << 20);
    let mut arena = Arena::new(&pool, config, tables).unwrap();
    arena.allocate(1 << 20).unwrap();
    let refusal = Refusal::QuotaExceeded { quota: 1 << 20, needed: (1 << 20) + PADDING + 1 };
    assert_eq!(arena.allocate(1), Err(refusal.into()));
    arena.reset().unwrap();
    assert_eq!(std::iter::from_fn(|| arena.allocate(1024 - PADDING).ok()).count(), 1024);
}

#[test]
fn an_arena_can_fill_its_pool() {
    let (pool, tables) = pool(3 << 20);
    let arena = Arena::new(&pool, ArenaConfig::new(), tables).unwrap();
    let blocks = std::iter::from_fn(|| arena.allocate(4096 - PADDING).ok()).count();
    assert!(blocks >= 767, "{blocks} of 768");
    assert!(matches!(arena.allocate(8192), Err(Error::OutOfMemory(_))));
}

#[test]
fn releasing_costs_a_free_for_each_chunk() {
    let (pool, tables) = pool(1 << 30);
    let arena = Arena::new(&pool, ArenaConfig::new(), tables).unwrap();
    (0..100_000).for_each(|_| assert!(arena.allocate(32).is_ok()));
    assert_eq!((arena.stats().chunks, pool.stats().allocations), (6, 6));
}

#[test]
fn bad_requests_are_refused_by_name() {
    let (pool, tables) = pool(1 << 20);
    let arena = Arena::new(&pool, ArenaConfig::new(), tables).unwrap();
    arena.allocate(1).unwrap();
    assert_eq!(arena.allocate(0), Err(Refusal::ZeroSize.into()));
    assert_eq!(arena.allocate(u64::MAX), Err(Refusal::TooLarge(u64::MAX).into()));
    for align in [0, 48] {
        assert_eq!(arena.allocate_aligned(1, align), Err(Refusal::BadAlignment(align).into()));
    }
    assert!(arena.allocate_aligned(1, 1 << 63).is_err());
    arena.allocate(1).unwrap();
}

#[test]
fn a_pinned_chunk_refuses_the_reset_until_it_is_unpinned() {
    let (pool, tables) = pool(1 << 20);
    let mut arena = Arena::new(&pool, ArenaConfig::new(), tables).unwrap();
    let chunk = pool.block_containing(arena.allocate(1).unwrap().addr()).unwrap().block;
    pool.pin(chunk).unwrap();
    assert_eq!(arena.reset(), Err(Refusal::Pinned));
    pool.unpin(chunk).unwrap();
    arena.reset().unwrap();
    assert_eq!(pool.stats().live_blocks, 0);
}
