//! The default against the model of expandable segments, on jobs that do not repeat. `cargo bench` has the long search.

use couloir_benches::workloads::{NAMED, composed, measure};

#[test]
fn jobs_that_change_phase_complete_on_a_snug_device_and_lose_in_nothing() {
    let is_quick = |name: &str| {
        name.contains("offload") || ["quantising", "generate_llama2", "rl_on_one_card"].contains(&name)
    };
    for (name, write) in NAMED.into_iter().filter(|(name, _)| is_quick(name)) {
        let job = write();
        let figures = measure(&job.events, &job.summary);
        assert!(figures.losses().is_empty(), "{name}: {figures:?}");
    }
}

/// Where sizes never recur, either allocator's peak is partly luck, so that is compared on average.
#[test]
fn composed_jobs_take_few_calls_and_hold_less_on_average() {
    let ratios = (0..16).map(|seed| {
        let job = composed(seed);
        let figures = measure(&job.events, &job.summary);
        let ((held, calls), (their_held, their_calls)) = (figures.ours, figures.theirs);
        assert!(calls <= 2 * their_calls + 5000 && figures.waits == 0, "seed {seed}: {figures:?}");
        assert!(
            figures.our_snug_calls.is_some() || figures.their_snug_calls.is_none(),
            "seed {seed}: {figures:?}"
        );
        held as f64 / their_held as f64
    });
    let mean = ratios.sum::<f64>() / 16.0;
    assert!(mean <= 1.0, "{mean}");
}
