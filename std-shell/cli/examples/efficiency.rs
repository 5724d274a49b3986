//! Prints each allocator's efficiency on some traces, with no limit and on its smallest device, as Markdown.
//!
//! `cargo run --release --example efficiency -- benches/traces/*.csv.gz`

use std::path::Path;

use couloir_cli::report::{Finding, Study};
use couloir_cli::trace::{Summary, Trace};

type Run = (String, Summary, Study);

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut runs = Vec::new();
    for path in std::env::args_os().skip(1) {
        let trace = Trace::open(&path)?;
        let name = Path::new(&path).file_name().unwrap_or_default().to_string_lossy().replace(".csv.gz", "");
        runs.push((name, trace.summary, Study::new(&trace, false, &|| ())?));
    }
    let single_stream = runs.iter().filter(|(_, summary, _)| summary.streams == 1);
    table("No limit, one stream", single_stream, |finding| Some(finding.peak_held_bytes));
    table("Smallest device", runs.iter(), |finding| finding.smallest_device);
    Ok(())
}

fn table<'a>(title: &str, runs: impl Iterator<Item = &'a Run>, bytes: fn(&Finding) -> Option<u64>) {
    let row = |name: &str, figures: [f64; 5]| {
        println!("| {name} | {} |", figures.map(|figure| format!("{figure:.1}%")).join(" | "))
    };
    println!(
        "| {title} | `steady` | `tight` | PyTorch default | PyTorch expandable | GE |\n|---|--:|--:|--:|--:|--:|"
    );
    let mut rows = Vec::new();
    for (name, summary, study) in runs {
        let efficiency = |column: usize| {
            bytes(&study.findings[column])
                .map_or(f64::NAN, |held| 100.0 * summary.peak_live_bytes as f64 / held as f64)
        };
        let figures = std::array::from_fn(efficiency);
        row(&format!("`{name}`"), figures);
        rows.push(figures);
    }
    row(
        "**Mean**",
        std::array::from_fn(|column| rows.iter().map(|row| row[column]).sum::<f64>() / rows.len() as f64),
    );
    println!();
}
