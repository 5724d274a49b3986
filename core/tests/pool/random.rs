//! Seeded random programs. `COULOIR_SEEDS` raises their number.

use couloir_core::{MemoryKind, Stats};

use super::program;

fn seeds() -> u64 {
    std::env::var("COULOIR_SEEDS").map_or(100, |seeds| seeds.parse().unwrap())
}

fn run_seed(kind: MemoryKind, seed: u64, len: usize) -> program::Outcome {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    std::panic::catch_unwind(|| program::run(kind, &bytes)).unwrap_or_else(|_| panic!("seed {seed} failed"))
}

fn run_seeds(kind: MemoryKind) -> Vec<program::Outcome> {
    let seeds = seeds();
    let runs: Vec<_> = (0..seeds).map(|seed| run_seed(kind, seed, 4000)).collect();
    for counter in [|stats: &Stats| stats.failures, |stats: &Stats| stats.host_waits] {
        assert!(
            runs.iter().map(|run| counter(&run.stats)).sum::<u64>() > seeds / 2,
            "the programs hardly press the pool"
        );
    }
    runs
}

#[test]
fn random_programs_on_fixed_ranges() {
    run_seeds(MemoryKind::Fixed);
}

#[test]
fn random_programs_on_segments() {
    run_seeds(MemoryKind::Segments);
}

#[test]
fn random_programs_on_pages() {
    let runs = run_seeds(MemoryKind::Pages);
    assert!(runs.iter().map(|run| run.stats.moves).sum::<u64>() > 1000);
    let grown = runs.iter().filter(|run| run.has_grown_pages).count();
    // The share varies widely where few seeds are run.
    assert!(grown > runs.len() / 10, "pages grew in only {grown} programs");
    assert!(
        runs.iter().filter(|run| run.stats.stitched_bytes > 4 * run.stats.peak_held_bytes).count()
            > runs.len() / 5
    );
}

#[test]
fn random_programs_that_retire_memory_and_restart() {
    for kind in [MemoryKind::Fixed, MemoryKind::Segments, MemoryKind::Pages] {
        let runs: Vec<_> = (0..seeds() / 2).map(|seed| run_seed(kind, seed, 4001)).collect();
        assert!(runs.iter().filter(|run| run.stats.retired_bytes > 0).count() > runs.len() / 2);
        let restarts: u64 = runs.iter().map(|run| run.restarts).sum();
        assert!(kind == MemoryKind::Segments || restarts > runs.len() as u64 / 8, "only {restarts} restarts");
    }
}

/// The device panics if a check writes where or when the program could notice, and the program if anything is found.
#[test]
fn random_programs_with_checks_on() {
    for kind in [MemoryKind::Fixed, MemoryKind::Segments, MemoryKind::Pages] {
        let runs: Vec<_> = (0..seeds() / 2).map(|seed| run_seed(kind, seed, 4002)).collect();
        assert!(runs.iter().filter(|run| run.queued_fills > 10).count() > runs.len() / 5);
        assert!(
            kind != MemoryKind::Pages || runs.iter().map(|run| run.samples).sum::<usize>() > runs.len() / 4
        );
    }
}

/// In this program, the largest hole starts inside a page, and the largest block may not.
#[test]
fn the_largest_available_size_allows_for_its_alignment() {
    run_seed(MemoryKind::Pages, 706, 4001);
}

/// In this program, a latest free once took a pending range that had been set aside for a live block.
#[test]
fn a_latest_free_keeps_its_own_pending_ranges_spare() {
    run_seed(MemoryKind::Fixed, 385, 4000);
}

/// In this program, a stitched block shrinks under its own work, and grows again within its rounding.
#[test]
fn a_stitched_block_keeps_its_rounding_when_it_shrinks() {
    run_seed(MemoryKind::Pages, 1193, 4000);
}
