//! Every timed workload beside its peer, as the first table of docs/performance.md.
//!
//! The two take turns in short rounds, and each figure is the median of its rounds. The 99.9th percentile is of
//! single steps, each timed on its own, less the cost of reading the clock.

use std::alloc::GlobalAlloc;
use std::hint::black_box;
use std::time::{Duration, Instant};

use couloir::manager::{MemType, MemoryManager};
use couloir::{ArenaConfig, HostHeap, Pool};
use couloir_benches::engine::{Contender, LockedPool, Offset, Pass, Placement, Replay, trace_files};
use couloir_benches::heap::{Churn, JsonRun, Lent, LockedTlsf, Mix, SpinHeap, SpinTalc, shared_workloads};
use couloir_benches::manager::{manager, on_devices, run_session, session, with_keys};
use mimalloc::MiMalloc;

const ROUNDS: usize = 15;
const ROUND: Duration = Duration::from_millis(20);
const TIMED_STEPS: usize = 100_000;

static HEAP: HostHeap = HostHeap::new();

fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share) as usize]
}

fn nanos(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_nanos() as f64
}

/// The median of what each side measures, in turns.
fn in_turns(mut ours: impl FnMut() -> f64, mut theirs: impl FnMut() -> f64) -> [f64; 2] {
    let (ours, theirs) = (0..ROUNDS).map(|_| (ours(), theirs())).unzip();
    [ours, theirs].map(|rounds| quantile(rounds, 0.5))
}

/// Measures nanoseconds a step in rounds of about `ROUND`, given the time for a number of steps.
fn paced(mut time_for: impl FnMut(u64) -> Duration) -> impl FnMut() -> f64 {
    let steps = (4..)
        .map(|power| 1 << power)
        .find(|&steps| time_for(steps).min(time_for(steps)) >= ROUND)
        .unwrap_or(1);
    move || time_for(steps).as_nanos() as f64 / steps as f64
}

fn repeated(mut step: impl FnMut()) -> impl FnMut(u64) -> Duration {
    move |steps| Duration::from_nanos(nanos(|| (0..steps).for_each(|_| step())) as u64)
}

fn tail(steps: usize, mut step: impl FnMut()) -> f64 {
    let clock = quantile((0..1000).map(|_| nanos(|| ())).collect(), 0.5);
    quantile((0..steps).map(|_| nanos(&mut step)).collect(), 0.999) - clock
}

/// Mean and tail, for ours and the peer's.
fn steps(mut ours: impl FnMut(), mut theirs: impl FnMut()) -> [[f64; 2]; 2] {
    let means = in_turns(paced(repeated(&mut ours)), paced(repeated(&mut theirs)));
    [means, [tail(TIMED_STEPS, ours), tail(TIMED_STEPS, theirs)]]
}

fn row(name: &str, peer: &str, [ours, theirs]: [f64; 2], tails: Option<[f64; 2]>) {
    let tails = tails.map_or("|".to_owned(), |[ours, theirs]| format!("{ours:.0} | {theirs:.0}"));
    println!("| {name} | {peer} | **{:.2}** | {ours:.1} | {theirs:.1} | {tails} |", ours / theirs);
}

fn traces<C: Contender>(name: &str, passes: &[Pass]) {
    fn tail_of<C: Contender>(replay: &mut Replay<C>, pass: &Pass) -> f64 {
        let mut events = pass.events.iter();
        tail(events.len(), || events.next().into_iter().for_each(|&event| replay.apply(event)))
    }
    let measure = |pass: &Pass| {
        let (mut ours, mut theirs) = (Replay::<C>::warm(pass), Replay::<Offset>::warm(pass));
        let means = in_turns(|| nanos(|| ours.run(pass)), || nanos(|| theirs.run(pass)));
        [
            means.map(|time| time / pass.events.len() as f64),
            [tail_of(&mut ours, pass), tail_of(&mut theirs, pass)],
        ]
    };
    let figures: Vec<_> = passes.iter().map(measure).collect();
    let mean = |kind: usize| {
        [0, 1].map(|side| {
            (figures.iter().map(|trace| trace[kind][side].ln()).sum::<f64>() / figures.len() as f64).exp()
        })
    };
    row(name, Offset::NAME, mean(0), Some(mean(1)));
}

fn churns(ours: &impl GlobalAlloc, theirs: &impl GlobalAlloc, mix: Mix) -> [[f64; 2]; 2] {
    let (mut ours, mut theirs) = (Churn::new(ours, mix, 1), Churn::new(theirs, mix, 1));
    steps(|| ours.step(), || theirs.step())
}

fn core_heap() {
    const REGION: usize = 64 << 20;
    for mix in Mix::ALL {
        let ours = || Lent::<SpinHeap>::new(REGION);
        let talc = churns(&*ours(), &*Lent::<SpinTalc>::new(REGION), mix);
        let rlsf = churns(&*ours(), &*Lent::<LockedTlsf>::new(REGION), mix);
        let (peer, [means, tails]) = if talc[0][1] < rlsf[0][1] { ("talc", talc) } else { ("rlsf", rlsf) };
        row(&format!("`Heap`: {}", mix.name), peer, means, Some(tails));
    }
}

fn host_heap() {
    for ((name, ours), (_, theirs)) in shared_workloads().into_iter().zip(shared_workloads()) {
        let means = in_turns(paced(|steps| ours(&HEAP, steps)), paced(|steps| theirs(&MiMalloc, steps)));
        // Only a lone thread's steps can be timed one by one without changing the workload.
        let lone = [("one_thread", Mix::SMALL), ("one_thread_to_64k_realloc", Mix::OCTAVES)];
        let tails =
            lone.iter().find(|(lone, _)| *lone == name).map(|&(_, mix)| churns(&HEAP, &MiMalloc, mix)[1]);
        row(&format!("`HostHeap`: {name}"), "mimalloc", means, tails);
    }
    let programs = [env!("CARGO_BIN_EXE_json_couloir"), env!("CARGO_BIN_EXE_json_mimalloc")];
    let runs: Vec<_> = (0..7).map(|_| programs.map(JsonRun::of)).collect();
    let median = |of: fn(&JsonRun) -> f64| {
        [0, 1].map(|side| quantile(runs.iter().map(|run| of(&run[side])).collect(), 0.5))
    };
    row("`HostHeap`: the JSON program, ms", "mimalloc", median(|run| run.time.as_secs_f64() * 1e3), None);
    row(
        "its peak resident size, MiB",
        "mimalloc",
        median(|run| run.peak_resident as f64 / f64::from(1 << 20)),
        None,
    );
}

fn sessions() {
    let (requests, mut bump) = (session(256), bumpalo::Bump::new());
    let mut arena = Pool::host().and_then(|pool| pool.arena(ArenaConfig::new())).expect("an arena");
    let [means, tails] = steps(|| run_session(&mut arena, &requests), || run_session(&mut bump, &requests));
    row("`Arena`: a session of 1,000 blocks", "bumpalo", means, Some(tails));

    let [many, few] = [10_000, 10].map(|count| {
        let ((manager, keys), mut next) = (with_keys(count), (0..count).cycle());
        move || {
            _ = black_box(manager.get_memory_addr(MemType::HBM, keys[next.next().unwrap_or(0)].as_bytes(), 0))
        }
    });
    let [means, tails] = steps(many, few);
    row("a key among 10,000", "among 10", means, Some(tails));

    let manager = manager();
    let [two, one] = in_turns(
        paced(|steps| on_devices(&manager, 2, steps)),
        paced(|steps| on_devices(&manager, 1, steps)),
    );
    row("two threads on two devices", "one thread", [two / 2.0, one], None);
}

fn main() {
    println!(
        "| Workload | Peer | Ratio | Our mean, ns | Peer's | Our 99.9%, ns | Peer's |\n|---|---|--:|--:|--:|--:|--:|"
    );
    let passes: Vec<_> = trace_files().iter().map(|path| Pass::load(path)).collect();
    traces::<Placement>("`Placer`: an event of the traces", &passes);
    traces::<LockedPool>("`Pool`: the same", &passes);
    core_heap();
    host_heap();
    sessions();
}
