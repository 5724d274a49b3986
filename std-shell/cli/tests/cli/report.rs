//! The report's figures and its page. `.ci/steps/60-report.sh` opens it in a browser.

use std::sync::atomic::{AtomicU64, Ordering};

use couloir::Mode;
use couloir_cli::baseline::{Device, Policy, run};
use couloir_cli::holders::holdings;
use couloir_cli::layout::Kind;
use couloir_cli::replay::Driver;
use couloir_cli::report::search::{PAGE, Trial, WhenFull, smallest_device};
use couloir_cli::report::{Study, Subject, page};
use couloir_cli::trace::{Summary, Trace};
use couloir_cli::verdict::Diagnosis;

use crate::commands::couloir;
use crate::snapshots::{MARKUP, begun_mid_run};
use crate::support::{MIB, assert_says, read, recorded, recorded_path, stitched_block};

#[test]
fn each_smallest_device_completes_and_one_page_less_does_not() {
    let trace = Trace::open(recorded_path("mobilenet_edge")).unwrap();
    let work = AtomicU64::new(0);
    let study = Study::new(&trace, false, &|more| _ = work.fetch_add(more, Ordering::Relaxed)).unwrap();
    assert_eq!(work.into_inner(), Study::work(&trace));
    for policy in Policy::ALL {
        let completes = |limit| {
            run(policy, Device { limit, npu_padding: false }, &trace, 1).unwrap().peak_held_bytes.is_some()
        };
        let smallest = study.smallest_device(Subject::Model(policy)).unwrap();
        assert!(completes(Some(smallest)) && !completes(Some(smallest - 2 * MIB)), "{policy:?}");
    }
    for mode in [Mode::Steady, Mode::Tight] {
        let completes = |limit| {
            let device = Device { limit: Some(limit), npu_padding: false };
            let mut driver = Driver::dry(mode, device, &trace.summary).unwrap();
            trace.events().all(|event| driver.apply(event.unwrap()).is_ok())
        };
        let smallest = study.smallest_device(Subject::Couloir(mode)).unwrap();
        assert!(completes(smallest) && !completes(smallest - 2 * MIB), "{mode:?}");
    }
    for finding in &study.findings {
        assert_eq!(
            finding.layout.as_ref().unwrap().totals()[0],
            trace.summary.peak_live_bytes,
            "{:?}",
            finding.subject
        );
    }
    assert_eq!(study.live.iter().max(), Some(&trace.summary.peak_live_bytes));
}

#[test]
fn a_device_of_what_an_allocator_holds_with_no_limit_is_enough() {
    // The search takes this for granted.
    for trace in recorded().iter().filter(|trace| trace.summary.events < 70_000) {
        for policy in Policy::ALL {
            let held =
                |limit| run(policy, Device { limit, npu_padding: true }, trace, 1).unwrap().peak_held_bytes;
            assert_eq!(held(held(None)), held(None), "{policy:?} on {}", trace.name);
        }
    }
}

#[test]
fn every_allocator_is_studied_where_sizes_never_recur() {
    let (mut random, mut rows) = (fastrand::Rng::with_seed(5), "op,id,bytes\n".to_owned());
    let mut live = Vec::new();
    for id in 0..4000 {
        if live.len() == 1000 {
            rows += &format!("free,{},\n", live.swap_remove(random.usize(..1000)));
        }
        rows += &format!("alloc,{id},{}\n", random.u64(1..256 * MIB));
        live.push(id);
    }
    let (trace, work) = (read(&rows), AtomicU64::new(0));
    let study = Study::new(&trace, false, &|more| _ = work.fetch_add(more, Ordering::Relaxed)).unwrap();
    let missing: Vec<_> = Subject::replayed().filter(|&subject| study.finding(subject).is_none()).collect();
    assert_eq!((missing, work.into_inner()), (vec![], Study::work(&trace)));
}

#[test]
fn the_search_is_exact_on_a_short_trace_and_takes_few_replays_on_a_long_one() {
    let mut random = fastrand::Rng::with_seed(3);
    for (events, most_replays) in [(1000, 300), (250_000, 17), (1_000_000, 4), (100_000_000, 2)].repeat(20) {
        let live = random.u64(1..64 << 30);
        let needs = (live + random.u64(..=live / 2)).next_multiple_of(PAGE);
        let (summary, mut replays) = (Summary { events, peak_live_bytes: live, ..Summary::default() }, 0);
        let replay = |limit: u64, when_full| {
            replays += 1;
            let limit = if when_full == WhenFull::Grow { limit.max(needs) } else { limit };
            Ok(Trial { completes: limit >= needs, cost: events, limit })
        };
        let found = smallest_device(&summary, 2 * needs, replay).unwrap();
        assert!(
            found.fails < needs && (needs..=needs + needs / 1000 + PAGE).contains(&found.completes),
            "{found:?}"
        );
        assert!(replays <= most_replays && (found.is_tight() || events > 250_000), "{replays} for {events}");
    }
}

#[test]
fn the_map_of_a_pool_accounts_for_every_held_byte() {
    let mut maps_with_stitched_blocks = 0;
    for (trace, mode) in recorded().iter().flat_map(|trace| [(trace, Mode::Tight), (trace, Mode::Steady)]) {
        let mut driver = Driver::dry(mode, Device::default(), &trace.summary).unwrap();
        for (index, event) in trace.events().take(20_000).enumerate() {
            driver.apply(event.unwrap()).unwrap();
            if index % 499 == 0 {
                let (totals, stats) = (driver.layout().totals(), driver.stats());
                assert_eq!(totals.iter().sum::<u64>(), driver.held_bytes(), "{}", trace.name);
                assert_eq!(totals[Kind::Live as usize], stats.live_bytes, "{}", trace.name);
                // The pool counts pending pages as idle, and the map does so only for a lone stream.
                if trace.summary.streams == 1 {
                    assert_eq!(totals[Kind::Idle as usize], stats.idle_bytes, "{}", trace.name);
                }
                maps_with_stitched_blocks += usize::from(stitched_block(driver.pool()).is_some());
            }
        }
    }
    assert!(maps_with_stitched_blocks > 50, "{maps_with_stitched_blocks}");
}

#[test]
fn holders_are_the_blocks_live_at_the_peak() {
    let trace = read("op,id,bytes\nalloc,0,900\nfree,0,\nalloc,1,400\nalloc,2,500\nalloc,3,400\nfree,2,\n");
    let holders = holdings(&trace, trace.summary.peak_event + 1).unwrap().holders;
    let holders: Vec<_> =
        holders.iter().map(|holder| (holder.blocks, holder.bytes, holder.first_event)).collect();
    assert_eq!(holders, [(2, 800, 2), (1, 500, 3)]);
}

#[test]
fn the_page_stays_small_however_ragged_the_trace() {
    let mut random = fastrand::Rng::with_seed(1);
    let allocations = (0..20_000).map(|id| format!("alloc,{id},{}\n", random.u64(1..100_000)));
    let frees = (0..10_000).map(|id| format!("free,{},\n", id * 2));
    let rows: String = allocations.chain(frees).collect();
    let trace = read(format!("op,id,bytes\n{rows}alloc,0,600000000\n"));
    let bytes =
        page(&trace, &Diagnosis::new(&trace, false).unwrap(), &Study::new(&trace, false, &|_| ()).unwrap())
            .len();
    assert!(bytes < 300_000, "{bytes}");
}

#[test]
fn the_page_opens_with_the_verdict_and_keeps_names_as_text() {
    let run = couloir("report - -o -", &[], begun_mid_run());
    assert_says(&run.output, "<main><h1>Out of memory because too much was live");
    assert_says(&run.output, &MARKUP.replace('<', "&lt;").replace('>', "&gt;"));
    assert!(!run.output.contains("<script") && !run.output.contains("couloir fits it"));
}

#[test]
fn a_files_name_its_tags_and_its_warnings_stay_text() {
    let markup = |place| format!("<{place}>&amp;\u{202e}");
    let rows = format!("op,id,bytes,couloir-trace-2\nalloc,0,9,tag={0}\nfail,,9,tag={0}\n", markup("tag"));
    let mut trace = Trace::read(&markup("name"), rows.as_bytes(), None).unwrap();
    trace.warnings.push(markup("warning"));
    let study = Study::new(&trace, false, &|_| ()).unwrap();
    let page = page(&trace, &Diagnosis::new(&trace, false).unwrap(), &study);
    for place in ["name", "tag", "warning"] {
        assert_says(&page, &format!("&lt;{place}&gt;&amp;amp;\u{fffd}"));
        assert!(!page.contains(&format!("<{place}>")) && !page.contains('\u{202e}'), "{place}");
    }
}

#[test]
fn the_page_says_when_couloir_would_not_help() {
    let opening = |trace| couloir("report - -o /dev/null", &[], trace).output;
    assert_says(&opening("op,id,bytes\nalloc,0,1073741824\n"), "couloir would not help here");
    let pinned = "op,id,bytes\nalloc,0,4294967296\nfree,0,\nalloc,1,20971520\nalloc,2,4294967296\n";
    assert_says(&opening(pinned), "Expandable segments are enough here");
}
