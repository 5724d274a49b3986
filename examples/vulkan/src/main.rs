//! couloir's pool on a driver that couloir's authors did not write. docs/new-device.md is the guide to this program.

mod backend;
mod gpu;
mod queue;
mod replay;
mod shader;

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use clap::Parser;
use couloir::{Config, format_size, parse_size};
use couloir_cli::trace::Trace;

use gpu::{COMPLAINTS, Gpu};
use replay::{Outcome, replay};

/// Replays allocation traces on Vulkan's sparse buffers, with shaders that fill and check every block.
#[derive(Parser)]
struct Arguments {
    /// Anything that `couloir replay` reads
    #[arg(required = true)]
    traces: Vec<PathBuf>,
    /// Scale each trace down to this many live bytes at its peak
    #[arg(long, default_value = "32MiB", value_parser = parse_size)]
    peak: u64,
    /// The pool's limit, as a multiple of that [default: none]
    #[arg(long, value_name = "FACTOR")]
    limit: Option<f64>,
    /// Replay each trace without stitching too
    #[arg(long)]
    compare: bool,
}

fn main() -> ExitCode {
    run(&Arguments::parse()).map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(arguments: &Arguments) -> Result<(), Box<dyn Error>> {
    let gpu = Arc::new(Gpu::open()?);
    println!("{}", gpu.name);
    row([
        "trace",
        "stitching",
        "result",
        "blocks",
        "written",
        "stitched",
        "held / live",
        "calls",
        "waits",
        "time",
    ]
    .map(String::from));
    let mut all_fit = true;
    for path in &arguments.traces {
        let trace = Trace::open(path)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let (peak, mut config) = (arguments.peak.min(trace.summary.peak_live_bytes), Config::default());
        config.limit = arguments.limit.map(|factor| (factor * peak as f64) as u64);
        for stitches in [true, false].into_iter().filter(|&stitches| stitches || arguments.compare) {
            config.stitch = Some(stitches);
            let outcome =
                replay(&gpu, &trace, peak, &config).map_err(|error| format!("{}: {error}", trace.name))?;
            all_fit &= outcome.fits || !stitches;
            report(name.split('.').next().unwrap_or_default(), stitches, &outcome);
        }
    }

    // The layer reports leaks as the device closes.
    let is_validated = gpu.is_validated();
    drop(gpu);
    match COMPLAINTS.load(Relaxed) {
        0 if is_validated => println!("Every block kept its bytes, and the validation layer was silent."),
        0 => println!("Every block kept its bytes. The validation layer is not installed."),
        count => return Err(format!("the validation layer made {count} complaints").into()),
    }
    if all_fit { Ok(()) } else { Err("a trace did not fit".into()) }
}

fn report(name: &str, stitches: bool, Outcome { fits, stats, time }: &Outcome) {
    let ratio = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
    row([
        name.to_owned(),
        if stitches { "on" } else { "off" }.to_owned(),
        if *fits { "fits" } else { "no room" }.to_owned(),
        stats.allocations.to_string(),
        format_size(stats.cumulative_bytes),
        format!("{:.1}%", 100.0 * ratio(stats.stitched_bytes, stats.cumulative_bytes)),
        format!("{:.3}", ratio(stats.peak_held_bytes, stats.peak_live_bytes)),
        stats.driver_calls.to_string(),
        stats.host_waits.to_string(),
        format!("{:.1} s", time.as_secs_f64()),
    ]);
}

fn row([name, cells @ ..]: [String; 10]) {
    println!("{name:<18}{}", cells.map(|cell| format!("{cell:>12}")).concat());
}
