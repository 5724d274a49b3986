//! How much each policy holds on a trace. These are counts on the dry backend, the same on every machine.

use std::path::Path;

use couloir::backend::MemoryKind;
use couloir::{Config, Mode, Pool, Stats};
use couloir_cli::baseline::{self, Device, Policy};
use couloir_cli::driver::{Driver, numbered_streams};
use couloir_cli::dry::Dry;
use couloir_cli::trace::Trace;

use super::{Offset, Pass, Placement, fill, name_of};

const MODELS: [Policy; 3] = [Policy::TorchExpandable, Policy::Torch, Policy::Ge];

/// The counters after one pass, or `None` if memory ran out.
fn replay(trace: &Trace, kind: MemoryKind, mode: Mode, limit: Option<u64>) -> Option<Stats> {
    let mut config = Config::default();
    (config.mode, config.limit, config.use_env) = (Some(mode), limit, false);
    let pool = Pool::with_driver(Dry::new(kind, 0), &config).expect("a pool");
    let mut driver = Driver::new(pool, numbered_streams(&trace.summary), &trace.summary, None);
    trace.events().try_for_each(|event| driver.apply(event?)).ok().map(|()| driver.pool().stats())
}

fn model(trace: &Trace, policy: Policy, limit: Option<u64>) -> Option<u64> {
    baseline::run(policy, Device { limit, ..Device::default() }, trace, 1)
        .expect("a readable trace")
        .peak_held_bytes
}

/// Peak live bytes over the smallest device that `completes`, found by bisection to within a page.
fn on_smallest_device(trace: &Trace, completes: impl Fn(u64) -> bool) -> f64 {
    let live = trace.summary.peak_live_bytes;
    let (mut too_small, mut enough) = (live - 1, 4 * live + (2 << 30));
    while enough - too_small > 1 << 20 {
        let middle = too_small.midpoint(enough);
        *if completes(middle) { &mut enough } else { &mut too_small } = middle;
    }
    100.0 * live as f64 / enough as f64
}

/// One trace's row in each of the three tables.
fn measure(path: &Path) -> (bool, [Vec<f64>; 3]) {
    let (trace, pass) = (Trace::open(path).expect("a readable trace"), Pass::load(path));
    let live = trace.summary.peak_live_bytes;
    let share = |held: Option<u64>| held.map_or(f64::NAN, |held| 100.0 * live as f64 / held as f64);
    let held = |stats: Option<Stats>| share(stats.map(|stats| stats.peak_held_bytes));
    let moved = |stats: Option<Stats>| {
        stats.map_or(f64::NAN, |stats| 100.0 * stats.moved_bytes as f64 / stats.total_bytes as f64)
    };
    let waits = |stats: Option<Stats>| stats.map_or(f64::NAN, |stats| stats.host_waits as f64);
    let paged = |mode, limit| replay(&trace, MemoryKind::Pages, mode, limit);

    let tight = paged(Mode::Tight, None);
    let segments = replay(&trace, MemoryKind::Segments, Mode::Steady, None);
    let mut free = vec![held(tight), moved(tight), held(paged(Mode::Steady, None)), held(segments)];
    free.extend(MODELS.map(|policy| share(model(&trace, policy, None))));
    free.extend([fill::<Placement>(&pass), fill::<Offset>(&pass)].map(|fill| 100.0 * fill));

    let snug = Some(live + live / 50 + (8 << 20));
    let pressed = [Mode::Tight, Mode::Steady].map(|mode| paged(mode, snug));
    let pressed = pressed.into_iter().flat_map(|stats| [moved(stats), waits(stats)]).collect();

    let mut smallest = vec![on_smallest_device(&trace, |limit| paged(Mode::Steady, Some(limit)).is_some())];
    smallest.extend(
        MODELS.map(|policy| on_smallest_device(&trace, |limit| model(&trace, policy, Some(limit)).is_some())),
    );
    (trace.summary.streams == 1, [free, pressed, smallest])
}

/// Prints the tables of docs/performance.md for these traces.
pub fn print_tables(files: &[impl AsRef<Path>]) {
    let tables = [
        (
            "Efficiency with no limit, %",
            "tight|moved|steady|segments|expandable|PyTorch|GE|one range|offset-allocator",
        ),
        ("On a device of 1.02 × peak live + 8 MiB", "tight, moved %|host waits|steady, moved %|host waits"),
        ("Peak live over the smallest device that completes, %", "couloir|expandable|PyTorch|GE"),
    ];
    let rows: Vec<_> = files.iter().map(|path| (name_of(path.as_ref()), measure(path.as_ref()))).collect();
    for (index, (title, columns)) in tables.into_iter().enumerate() {
        let count = columns.split('|').count();
        println!("\n{title}\n\n| trace | {} |\n|---|{}", columns.replace('|', " | "), "--:|".repeat(count));
        let print = |name: &str, values: &mut dyn Iterator<Item = f64>| {
            println!("| {name} |{}", values.map(|value| format!(" {value:.1} |")).collect::<String>());
        };
        rows.iter().for_each(|(name, (_, values))| print(name, &mut values[index].iter().copied()));
        for (name, only_single) in [("**mean**", false), ("mean, one stream", true)] {
            let chosen: Vec<_> = rows.iter().filter(|(_, (single, _))| *single || !only_single).collect();
            let mean = |column: usize| {
                chosen.iter().map(|(_, (_, values))| values[index][column]).sum::<f64>() / chosen.len() as f64
            };
            print(name, &mut (0..count).map(mean));
        }
    }
}
