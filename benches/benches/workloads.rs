//! couloir beside expandable segments on every trace with one stream, and then a search for a job on which it loses.
//! `COULOIR_SEEDS` is the number of jobs to compose, and `COULOIR_FIRST_SEED` where to begin. With `COULOIR_JOBS_DIR`, it only
//! writes the jobs that have names to that folder, as traces.

use couloir_benches::engine::{name_of, trace_files};
use couloir_benches::workloads::{Figures, NAMED, composed, measure};

fn print_row(name: &str, figures: &Figures) {
    let Figures { live, ours, theirs, our_snug_calls, their_snug_calls, .. } = *figures;
    let [our_share, their_share] = [ours.0, theirs.0].map(|held| 100.0 * live as f64 / held as f64);
    let [our_snug, their_snug] = [our_snug_calls, their_snug_calls]
        .map(|calls| calls.map_or("fails".into(), |calls| calls.to_string()));
    let (gibibytes, losses) = (live as f64 / f64::from(1 << 30), figures.losses().join("; "));
    println!(
        "| {name} | {gibibytes:.1} | {our_share:.1} | {their_share:.1} | {} | {} | {our_snug} | {their_snug} | {losses} |",
        ours.1, theirs.1
    );
}

fn main() {
    if let Some(folder) = std::env::var_os("COULOIR_JOBS_DIR") {
        for (name, write) in NAMED {
            let path = std::path::Path::new(&folder).join(name).with_extension("csv");
            std::fs::write(path, write().to_csv()).expect("a folder to write to");
        }
        return;
    }
    println!(
        "| | Live, GiB | Live, % of held | expandable | Calls | expandable | Snug: calls | expandable | Broken |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|---|");
    let mut shares = Vec::new();
    for path in trace_files() {
        let (events, summary) = couloir_cli::trace::load(&path).expect("a readable trace");
        if summary.streams == 1 {
            let figures = measure(&events, &summary);
            print_row(&name_of(&path), &figures);
            shares.push(100.0 * figures.live as f64 / figures.ours.0 as f64);
        }
    }
    println!(
        "| **mean of those recorded** | | {:.1} | | | | | | |",
        shares.iter().sum::<f64>() / shares.len() as f64
    );
    for (name, write) in NAMED {
        let job = write();
        print_row(name, &measure(&job.events, &job.summary));
    }

    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().expect("a number"));
    let (first, count, mut losses) = (number("COULOIR_FIRST_SEED", 0), number("COULOIR_SEEDS", 1000), 0);
    for seed in first..first + count {
        let job = composed(seed);
        let figures = measure(&job.events, &job.summary);
        if !figures.losses().is_empty() {
            print_row(&format!("seed {seed}: {}", job.phases.join(", ")), &figures);
            losses += 1;
        }
    }
    println!("\ncouloir loses on {losses} of {count} composed jobs.");
}
