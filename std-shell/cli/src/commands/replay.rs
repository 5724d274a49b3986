//! `couloir replay`.

use std::time::Instant;

use clap::ValueEnum;
use couloir::backend::Capabilities;
use couloir::{BackendKind, Config, Mode, Pool, acl, format_size, parse_size};
use couloir_cli::baseline::{self, Device};
use couloir_cli::replay::{Driver, Stop, Verifier, dry_pool, numbered_streams};
use couloir_cli::trace::Trace;
use couloir_cli::verdict::Diagnosis;
use couloir_cli::words::count;
use indicatif::ProgressBar;

use super::summary::{Pass, Replay};
use super::{Failure, Input, print, progress};

/// Events between updates of the progress bar.
const STRIDE: u64 = 256;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Backend {
    /// Addresses only, so that any trace runs anywhere
    Dry,
    /// This machine's memory
    Host,
    /// An Ascend device
    Acl,
    /// Memory that host and device share
    Gmem,
}

#[derive(Clone, Copy, ValueEnum)]
enum ModeName {
    /// Hold the least: small pages, and reuse idle ones before growing
    Tight,
    /// Make few driver calls, and wait only when memory is short
    Steady,
}

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    input: Input,
    /// Where the memory comes from
    #[arg(long, value_enum, ignore_case = true, default_value = "dry")]
    backend: Backend,
    /// What to give up in order to hold less [default: COULOIR_MODE, or else tight on the host and steady elsewhere]
    #[arg(long, value_enum, ignore_case = true)]
    mode: Option<ModeName>,
    /// Whether idle pages may be mapped at a second address [default: COULOIR_STITCH, or else true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    stitch: Option<bool>,
    /// The device's capacity, for the baselines too, such as 24GiB [default: COULOIR_LIMIT, or else none]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    limit: Option<u64>,
    /// Run the trace N times, freeing what is left live after each
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    repeat: u32,
    /// Mark every block, and check the marks when it is freed (on dry: check that no blocks overlap)
    #[arg(long)]
    verify: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<(), Failure> {
    let config = arguments.config()?;
    let (trace, npu_padding) = arguments.input.read()?;
    let is_dry = arguments.backend == Backend::Dry;
    if arguments.verify && matches!(arguments.backend, Backend::Host | Backend::Gmem) {
        ensure_host_has_room(trace.summary.peak_live_bytes.min(config.limit.unwrap_or(u64::MAX)))?;
    }
    let pool = if is_dry { dry_pool(&config, npu_padding) } else { Pool::open(&config) };
    let pool = pool.map_err(Failure::of_input)?;
    let has_real_streams = !is_dry && pool.properties().capabilities.contains(Capabilities::FENCES);
    let real_streams = has_real_streams.then(|| create_streams(&config, trace.summary.streams));
    let real_streams = real_streams.transpose().map_err(Stop::from)?;
    let streams = match &real_streams {
        Some(streams) => streams.iter().map(acl::Stream::id).collect(),
        None => numbered_streams(&trace.summary),
    };
    let verifier = arguments
        .verify
        .then(|| if is_dry { Verifier::of_addresses() } else { Verifier::of_contents(&pool) });
    let mut driver = Driver::new(pool.clone(), streams, &trace.summary, verifier);

    let bar = progress(
        "{spinner} {msg} {wide_bar} {percent}%, {eta} left",
        trace.summary.events * u64::from(arguments.repeat),
    );
    bar.set_message("replaying");
    let mut passes = Vec::new();
    let outcome = (1..=arguments.repeat).try_for_each(|number| {
        let (started, before) = (Instant::now(), driver.stats());
        let outcome = play(&mut driver, &trace, &bar);
        let after = driver.stats();
        passes.push(Pass {
            driver_calls: after.driver_calls - before.driver_calls,
            host_waits: after.host_waits - before.host_waits,
            seconds: started.elapsed().as_secs_f64(),
        });
        outcome.map_err(|cause| if number == 1 { cause } else { format!("pass {number}, {cause}") })
    });
    let stats = driver.stats();
    let outcome = outcome.and(pool.close().map_err(|error| error.to_string()));

    bar.set_message("modelling the baselines");
    let device = Device { limit: config.limit, npu_padding };
    let baselines = baseline::run_all(device, &trace, arguments.repeat).map_err(Stop::from)?;
    let diagnosis = Diagnosis::new(&trace, npu_padding)?;
    drop(bar);

    let replay = Replay {
        trace: &trace,
        backend: pool.backend_name(),
        mode: if pool.mode() == Mode::Tight { "tight" } else { "steady" },
        device,
        stats,
        peak_resident_bytes: proc_bytes("/proc/self/status", "VmHWM:").filter(|_| pool.is_host_memory()),
        verified: arguments.verify && outcome.is_ok(),
        error: outcome.as_ref().err().map(String::as_str),
        passes,
        baselines,
        diagnosis,
    };
    print(&if arguments.json { replay.json() } else { replay.to_string() })?;
    outcome.map_err(|cause| Failure::of_run(format!("{}: {cause}", trace.name)))
}

impl Arguments {
    fn config(&self) -> Result<Config, Failure> {
        let mut config = Config::default();
        config.backend = Some(match self.backend {
            Backend::Dry | Backend::Host => BackendKind::Host,
            Backend::Acl => BackendKind::Acl,
            Backend::Gmem => BackendKind::Gmem,
        });
        config.mode = self.mode.map(|mode| match mode {
            ModeName::Tight => Mode::Tight,
            ModeName::Steady => Mode::Steady,
        });
        (config.limit, config.stitch) = (self.limit, self.stitch);
        // A replay runs no kernel, and red zones would change its figures.
        config.check = Some(couloir::Check::Off);
        let mut config = config.resolved().map_err(Failure::of_input)?;
        config.limit = config.limit_without_device();
        if let Some(recording) = &config.trace {
            self.input.ensure_spared_by(recording, "COULOIR_TRACE")?;
        }
        Ok(config)
    }
}

fn create_streams(config: &Config, count: u32) -> couloir::Result<Vec<acl::Stream>> {
    let runtime = acl::Runtime::load(config.acl_lib.as_deref())?;
    let device = runtime.current_device()?;
    (0..count).map(|_| runtime.create_stream(device)).collect()
}

/// One pass. An error says where it stopped.
fn play(driver: &mut Driver, trace: &Trace, bar: &ProgressBar) -> Result<(), String> {
    for (number, event) in (1u64..).zip(trace.events()) {
        (event.map_err(Stop::from).and_then(|event| driver.apply(event)))
            .map_err(|stop| format!("event {} of {}: {stop}", count(number), count(trace.summary.events)))?;
        if number % STRIDE == 0 {
            bar.inc(STRIDE);
        }
    }
    bar.inc(trace.summary.events % STRIDE);
    driver.end_pass().map_err(|stop| format!("after the last event: {stop}"))
}

/// Linux grants memory that it lacks, and kills some process when the pages are touched.
fn ensure_host_has_room(bytes: u64) -> Result<(), Failure> {
    let swap = proc_bytes("/proc/meminfo", "SwapFree:").unwrap_or(0);
    match proc_bytes("/proc/meminfo", "MemAvailable:").map(|memory| memory + swap) {
        Some(available) if available < bytes => Err(Failure::of_run(format!(
            "out of memory: --verify would touch {}, and this machine has {} available; --backend dry needs none",
            format_size(bytes),
            format_size(available),
        ))),
        _ => Ok(()),
    }
}

fn proc_bytes(file: &str, key: &str) -> Option<u64> {
    parse_size(std::fs::read_to_string(file).ok()?.lines().find_map(|line| line.strip_prefix(key))?).ok()
}
