//! How much each policy holds on a trace. These are counts on the dry backend, the same on every machine.

use std::path::Path;

use couloir::backend::MemoryKind;
use couloir::{Config, Mode, Pool, Stats};
use couloir_cli::dry::Dry;
use couloir_cli::replay::{Driver, numbered_streams};
use couloir_cli::report::{Study, Subject};
use couloir_cli::trace::Trace;

use super::{Offset, Pass, Placement, fill, name_of};

/// The counters after one pass, or `None` if memory ran out.
fn replay(trace: &Trace, kind: MemoryKind, mode: Mode, stitch: bool, limit: Option<u64>) -> Option<Stats> {
    let mut config = Config::default();
    (config.mode, config.stitch, config.limit, config.use_env) = (Some(mode), Some(stitch), limit, false);
    let pool = Pool::with_driver(Dry::new(kind, 0), &config).expect("a pool");
    let mut driver = Driver::new(pool, numbered_streams(&trace.summary), &trace.summary, None);
    trace.events().try_for_each(|event| driver.apply(event?)).ok().map(|()| driver.pool().stats())
}

/// One trace's row in each of the three tables, and whether it has a single stream.
fn measure(path: &Path) -> (bool, [Vec<f64>; 3]) {
    let (trace, pass) = (Trace::open(path).expect("a readable trace"), Pass::load(path));
    let study = Study::new(&trace, false, &|_| ()).expect("a trace that replays");
    let live = trace.summary.peak_live_bytes;
    let share = |held: Option<u64>| held.map_or(f64::NAN, |held| 100.0 * live as f64 / held as f64);
    let findings = Subject::replayed().map(|subject| study.finding(subject));
    let mut roomy: Vec<_> =
        findings.map(|finding| share(finding.map(|finding| finding.peak_held_bytes))).collect();
    let segments = replay(&trace, MemoryKind::Segments, Mode::Steady, false, None);
    roomy.push(share(segments.map(|stats| stats.peak_held_bytes)));
    roomy.extend([fill::<Placement>(&pass), fill::<Offset>(&pass)].map(|fill| 100.0 * fill));
    let smallest = Subject::replayed().map(|subject| share(study.smallest_device(subject))).collect();

    let snug = Some(live + live / 50 + (8 << 20));
    let [steady, tight, snug] = [(Mode::Steady, None), (Mode::Tight, None), (Mode::Steady, snug)]
        .map(|(mode, limit)| replay(&trace, MemoryKind::Pages, mode, false, limit));
    let held = |stats: Option<Stats>| share(stats.map(|stats| stats.peak_held_bytes));
    let moved = |stats: Option<Stats>| {
        stats.map_or(f64::NAN, |stats| 100.0 * stats.moved_bytes as f64 / stats.cumulative_bytes as f64)
    };
    let waits = snug.map_or(f64::NAN, |stats| stats.host_waits as f64);
    let unstitched = vec![held(steady), held(tight), moved(tight), moved(snug), waits];
    (trace.summary.streams == 1, [roomy, smallest, unstitched])
}

/// Prints the tables of docs/performance.md for these traces.
pub fn print_tables(files: &[impl AsRef<Path>]) {
    let tables = [
        "No limit, %|`steady`|`tight`|PyTorch|expandable|GE|GE expandable|segments only|one range|`offset-allocator`",
        "Smallest device, %|`steady`|`tight`|PyTorch|expandable|GE|GE expandable",
        "Stitching off|`steady`, %|`tight`, %|its bytes moved, %|snug `steady`: bytes moved, %|its host waits",
    ];
    let rows: Vec<_> = files.iter().map(|path| (name_of(path.as_ref()), measure(path.as_ref()))).collect();
    for (index, header) in tables.into_iter().enumerate() {
        let count = header.matches('|').count();
        println!("\n| {} |\n|---|{}", header.replace('|', " | "), "--:|".repeat(count));
        let print = |name: &str, values: &mut dyn Iterator<Item = f64>| {
            println!("| {name} |{}", values.map(|value| format!(" {value:.1} |")).collect::<String>());
        };
        rows.iter().for_each(|(name, (_, values))| print(name, &mut values[index].iter().copied()));
        for (name, only_single) in [("**mean**", false), ("**mean, one stream**", true)] {
            let chosen = || rows.iter().map(|(_, row)| row).filter(|(single, _)| *single || !only_single);
            let mean = |column: usize| {
                chosen().map(|(_, values)| values[index][column]).sum::<f64>() / chosen().count() as f64
            };
            print(name, &mut (0..count).map(mean));
        }
    }
}
