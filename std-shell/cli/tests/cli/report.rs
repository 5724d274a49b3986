//! The report's figures and its page. `.ci/steps/60-report.sh` opens it in a browser.

use couloir::Mode;
use couloir_cli::baseline::{Device, Policy, run};
use couloir_cli::driver::Driver;
use couloir_cli::layout::Kind;
use couloir_cli::report::{Study, Subject, page};
use couloir_cli::trace::Trace;

use crate::commands::couloir;
use crate::snapshots::{MARKUP, begun_mid_run};
use crate::support::{MIB, assert_says, read, recorded, recorded_path, stitched_block};

#[test]
fn each_smallest_device_completes_and_one_page_less_does_not() {
    let trace = Trace::open(recorded_path("mobilenet_edge")).unwrap();
    let study = Study::new(&trace, false, &|| ()).unwrap();
    for policy in Policy::ALL {
        let completes = |limit| {
            run(policy, Device { limit, npu_padding: false }, &trace, 1).unwrap().peak_held_bytes.is_some()
        };
        let smallest = study.smallest_device(Subject::Model(policy)).unwrap();
        assert!(completes(Some(smallest)) && !completes(Some(smallest - 2 * MIB)), "{policy:?}");
    }
    for finding in &study.findings {
        assert_eq!(finding.layout.totals()[0], trace.summary.peak_live_bytes, "{:?}", finding.subject);
    }
    assert_eq!(study.live.iter().max(), Some(&trace.summary.peak_live_bytes));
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
    assert!(maps_with_stitched_blocks > 100, "{maps_with_stitched_blocks}");
}

#[test]
fn holders_are_the_blocks_live_at_the_peak() {
    let trace = read("op,id,bytes\nalloc,0,900\nfree,0,\nalloc,1,400\nalloc,2,500\nalloc,3,400\nfree,2,\n");
    let holders = Study::new(&trace, false, &|| ()).unwrap().holders;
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
    let bytes = page(&trace, &Study::new(&trace, false, &|| ()).unwrap()).len();
    assert!(bytes < 300_000, "{bytes}");
}

#[test]
fn the_page_opens_with_the_answer_and_keeps_names_as_text() {
    let run = couloir("report - -o -", &[], begun_mid_run());
    assert_says(
        &run.output,
        "<main>\n<h1>This workload has 3.81&nbsp;KiB live at its peak, and couloir fits it in 2.00",
    );
    assert_says(&run.output, "ran out of memory: it asked for 8.79 KiB");
    assert_says(&run.output, &MARKUP.replace('<', "&lt;").replace('>', "&gt;"));
    assert!(!run.output.contains("<script"));
}
