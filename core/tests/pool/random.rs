//! Seeded random programs. `COULOIR_SEEDS` raises their number.

use couloir_core::{MemoryKind, Stats};

use super::program;

fn run_seed(kind: MemoryKind, seed: u64) -> program::Outcome {
    let mut bytes = [0; 4000];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    std::panic::catch_unwind(|| program::run(kind, &bytes)).unwrap_or_else(|_| panic!("seed {seed} failed"))
}

fn run_seeds(kind: MemoryKind) -> Vec<program::Outcome> {
    let seeds = std::env::var("COULOIR_SEEDS").map_or(100, |seeds| seeds.parse().unwrap());
    let runs: Vec<_> = (0..seeds).map(|seed| run_seed(kind, seed)).collect();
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

/// In this program, a latest free once took a pending range that had been set aside for a live block.
#[test]
fn a_latest_free_keeps_its_own_pending_ranges_spare() {
    run_seed(MemoryKind::Fixed, 385);
}
