//! PyTorch and torch_npu snapshots as traces.

use couloir_cli::trace::{Event, Evidence, Failure, Trace};

use crate::dumps::Dump;
use crate::pickles::{Object, dict, int, list, pickle, text};
use crate::support::{assert_says, events, gzip, public, read, refusal};

/// A name that would run a script if a page took it for markup.
pub(crate) const MARKUP: &str = "</pre><script>document.title='run'</script>";

pub(crate) fn entry(action: &str, address: u64, size: u64) -> Object {
    let frame = |name, file| dict(&[("name", text(name)), ("filename", text(file)), ("line", int(7))]);
    let frames = list(&[frame("unwind", "??"), frame(MARKUP, "train.py")]);
    dict(&[
        ("action", text(action)),
        ("addr", int(address)),
        ("size", int(size)),
        ("new", list(&[])),
        ("frames", frames),
    ])
}

fn segment(device: u64, address: u64, blocks: &[(u64, &str)]) -> Object {
    let size = blocks.iter().map(|block| block.0).sum();
    let block = |&(size, state): &(u64, &str)| {
        dict(&[("size", int(size)), ("requested_size", int(size - 12)), ("state", text(state))])
    };
    let blocks = list(&blocks.iter().map(block).collect::<Vec<_>>());
    dict(&[("device", int(device)), ("address", int(address)), ("total_size", int(size)), ("blocks", blocks)])
}

fn snapshot(segments: &[Object], traces: &[&[Object]]) -> Vec<u8> {
    let traces: Vec<Object> = traces.iter().map(|entries| list(entries)).collect();
    pickle(&dict(&[("unknown", int(1)), ("segments", list(segments)), ("device_traces", list(&traces))]))
}

/// A recording that begins with two live blocks, one of which it frees.
pub(crate) fn begun_mid_run() -> Vec<u8> {
    let oom = dict(&[("action", text("oom")), ("size", int(9000)), ("device_free", int(10))]);
    let history = [
        entry("free_completed", 0x1400, 100),
        entry("segment_alloc", 0x8000, 4096),
        entry("alloc", 0x8000, 3000),
        oom,
        entry("free_requested", 0x1000, 400),
        entry("free_completed", 0x1000, 400),
        entry("annotate", 0, 0),
        entry("free_requested", 0x8000, 3000),
        entry("segment_free", 0x8000, 4096),
    ];
    let blocks = [(512, "inactive"), (512, "active_allocated"), (1024, "active_awaiting_free")];
    snapshot(&[segment(0, 0x1000, &blocks), segment(1, 0x4000, &blocks)], &[&history])
}

#[test]
fn blocks_from_before_the_recording_come_first() {
    let trace = read(gzip(begun_mid_run()));
    let alloc = |slot, bytes| Event::alloc(slot, bytes, 0);
    let failed = [alloc(3, 9000), Event::Free { slot: 3 }];
    let frees = [Event::Free { slot: 0 }, Event::Free { slot: 2 }];
    let from_train = Event::Alloc { slot: 2, bytes: 3000, stream: 0, align_log: 0, set: 0, origin: 1 };
    assert_eq!(events(&trace), [&[alloc(0, 400), alloc(1, 500), from_train][..], &failed, &frees].concat());
    let real = trace.recorded.unwrap();
    assert_eq!((real.inherited_blocks, real.peak_reserved_bytes, real.peak_live_bytes), (2, 6144, 3900));
    assert_eq!(real.reserved, [(0, 2048), (2, 6144), (7, 2048)]);
    assert_eq!(real.layout.unwrap().totals(), [3900, 0, 2244, 0, 0, 0]);
    let Failure { bytes, live_bytes, held_bytes, free_bytes, pending_bytes, .. } = trace.failure.unwrap();
    assert_eq!((bytes, live_bytes, held_bytes, free_bytes, pending_bytes), (9000, 3900, 6144, Some(10), 0));
    assert_eq!(trace.origins.frames(1).map(|frame| &frame.name).collect::<Vec<_>>(), [MARKUP]);
}

#[test]
fn part_of_an_expandable_segment_can_be_unmapped() {
    let history = [
        entry("segment_map", 0, 1024),
        entry("segment_map", 1024, 3072),
        entry("alloc", 512, 1000),
        entry("segment_unmap", 2048, 1024),
    ];
    let segments = [segment(0, 0, &[(2048, "inactive")]), segment(0, 3072, &[(1024, "inactive")])];
    let real = read(snapshot(&segments, &[&history])).recorded.unwrap();
    assert_eq!(real.reserved, [(0, 0), (0, 1024), (0, 4096), (1, 3072)]);
    assert_eq!(real.layout.as_ref().unwrap().totals(), [1000, 0, 3096, 0, 0, 0]);
}

#[test]
fn a_gap_in_the_history_gets_a_warning() {
    let history =
        ["alloc", "alloc", "free_requested", "free_requested"].map(|action| entry(action, 512, 100));
    let trace = read(snapshot(&[], &[&history]));
    assert_eq!((trace.summary.events, trace.summary.peak_live_bytes), (4, 100));
    assert_says(&trace.warnings[0], "2 allocations or frees");
}

#[test]
fn one_device_of_several_is_chosen() {
    let file =
        snapshot(&[], &[&[], &[entry("alloc", 0, 1)], &[entry("alloc", 0, 2), entry("alloc", 512, 2)]]);
    let busiest = read(&file);
    assert_eq!(busiest.summary.peak_live_bytes, 4);
    assert_says(&busiest.warnings[0], "devices 1, 2 have a history; this is device 2");
    assert_eq!(Trace::read("t", &file[..], Some(1)).unwrap().summary.peak_live_bytes, 1);
    assert_says(&Trace::read("t", &file[..], Some(0)).unwrap_err().to_string(), "device 0, only for 1, 2");
}

#[test]
fn the_device_that_ran_out_of_memory_is_chosen() {
    let busy = [0, 512, 1024].map(|address| entry("alloc", address, 2));
    let trace = read(snapshot(&[], &[&busy, &[entry("alloc", 0, 1), entry("oom", 0, 7)]]));
    assert_eq!((trace.recorded.unwrap().device, trace.failure.unwrap().bytes), (1, 7));
}

#[test]
fn a_snapshot_with_no_history_is_a_final_state_and_says_how_to_record_one() {
    let segments = [segment(0, 0, &[(512, "active_allocated"), (512, "inactive")])];
    for file in [
        snapshot(&segments, &[&[], &[entry("snapshot", 0, 0)]]),
        snapshot(&segments, &[&[entry("free_completed", 512, 8)]]),
        snapshot(&segments, &[]),
        pickle(&list(&segments)),
    ] {
        let trace = read(file);
        assert_eq!((trace.evidence, events(&trace)), (Evidence::FinalState, vec![Event::alloc(0, 500, 0)]));
        assert_says(&trace.warnings[0], "_record_memory_history()");
    }
    assert_says(&refusal(snapshot(&[segment(0, 0, &[(512, "inactive")])], &[])), "_record_memory_history()");
}

#[test]
fn a_short_history_shows_a_peak_only_if_it_has_one() {
    let segments =
        [segment(0, 0, &[[(512, "active_allocated"); 200].as_slice(), &[(50_000, "inactive")]].concat())];
    let with_temporary = |size| {
        let history = ["alloc", "free_requested"].map(|action| entry(action, 200 * 512, size));
        let trace = read(snapshot(&segments, &[&history]));
        (trace.evidence, trace.summary.peak_live_bytes)
    };
    assert_eq!(with_temporary(8), (Evidence::FinalState, 100_000));
    assert_eq!(with_temporary(50_000), (Evidence::History, 150_000));
}

#[test]
fn the_older_form_of_stacks_names_the_holders() {
    let frames = list(&[dict(&[("name", text("load")), ("filename", text("old.py")), ("line", int(3))])]);
    let owner = dict(&[("addr", int(0)), ("real_size", int(400)), ("frames", frames)]);
    let block = dict(&[("size", int(512)), ("state", text("active_allocated")), ("history", list(&[owner]))]);
    let segment = dict(&[("address", int(0)), ("total_size", int(512)), ("blocks", list(&[block]))]);
    let run = crate::commands::couloir("replay -", &[], snapshot(&[segment], &[]));
    assert_says(&run.output, "a final state and not a peak: 400 B was live in 1 block, of 512 B reserved");
    assert_says(&run.output, "The largest holder was load (old.py:3)");
}

#[test]
fn more_live_than_was_ever_reserved_cannot_be_true() {
    let evidence =
        |size| read(snapshot(&[segment(0, 0, &[(512, "inactive")])], &[&[entry("alloc", 0, size)]])).evidence;
    assert_eq!([evidence(512), evidence(513)], [Evidence::History, Evidence::Contradictory]);
}

#[test]
fn a_history_with_no_segment_entry_shows_what_was_reserved_only_if_its_blocks_lie_in_the_last_segments() {
    let peaks = |let_go: fn(&mut Dump, u64)| {
        let mut dump = Dump::default();
        let [_, gone] = [100, 900].map(|size| dump.alloc(size, "forward"));
        let_go(&mut dump, gone);
        dump.omit("segment_");
        let trace = read(dump.file());
        assert_eq!((trace.evidence, trace.warnings.len()), (Evidence::History, 0));
        [trace.summary.peak_live_bytes, trace.recorded.unwrap().peak_reserved_bytes].map(|bytes| bytes >> 20)
    };
    assert_eq!([peaks(Dump::discard), peaks(Dump::free)], [[1000, 0], [1000, 1000]]);
}

/// Reads a history in which every entry names `pool`, and that ends with nothing mapped.
fn read_history(pool: u64, history: &[(&str, u64, u64)]) -> Trace {
    let pool = list(&[int(pool), int(0)]);
    let entry = |&(action, address, size): &(&str, u64, u64)| {
        dict(&[
            ("action", text(action)),
            ("addr", int(address)),
            ("size", int(size)),
            ("pool_id", pool.clone()),
        ])
    };
    let trace = read(snapshot(&[], &[&history.iter().map(entry).collect::<Vec<_>>()]));
    trace.assert_consistent();
    assert_eq!((trace.evidence, &trace.warnings[..]), (Evidence::History, &[][..]));
    trace
}

#[test]
fn stitching_moves_mapped_bytes_and_does_not_end_a_private_pool() {
    let history = [
        ("segment_map", 0, 3000),
        ("alloc", 1001, 999),
        ("segment_unmap", 0, 1001),
        ("segment_unmap", 2000, 1000),
        ("segment_map", 9000, 2001),
        ("alloc", 9000, 2001),
        ("free_completed", 9000, 2001),
        ("segment_unmap", 9000, 2001),
        ("segment_map", 0, 1001),
        ("segment_map", 2000, 1000),
        ("free_completed", 1001, 999),
        ("segment_unmap", 0, 3000),
    ];
    for pool in [0, 5] {
        let trace = read_history(pool, &history);
        let release = events(&trace).iter().position(|event| matches!(event, Event::Release { .. }));
        assert_eq!(release, (pool > 0).then_some(4));
        let real = trace.recorded.unwrap();
        assert_eq!((real.peak_live_bytes, real.peak_reserved_bytes), (3000, 3000));
        assert_eq!(real.layout.unwrap().totals(), [3000, 0, 0, 0, 0, 0]);
    }
}

#[test]
fn a_block_needs_no_memory_while_its_region_sleeps() {
    let history = [
        ("segment_map", 0, 1000),
        ("alloc", 0, 600),
        ("alloc", 600, 400),
        ("segment_unmap", 0, 1000),
        ("segment_map", 5000, 900),
        ("alloc", 5000, 900),
        ("free_completed", 600, 400),
        ("free_completed", 5000, 900),
        ("segment_unmap", 5000, 900),
        ("segment_map", 0, 1000),
        ("free_completed", 0, 600),
        ("segment_unmap", 0, 1000),
    ];
    let sizes = |trace: &Trace| {
        let size = |event| if let Event::Alloc { bytes, .. } = event { Some(bytes) } else { None };
        events(trace).into_iter().filter_map(size).collect::<Vec<_>>()
    };
    for pool in [0, 5] {
        let trace = read_history(pool, &history);
        assert_eq!((sizes(&trace), trace.summary.peak_live_bytes), (vec![600, 400, 900, 600], 1000));
        let begun_asleep = read_history(pool, &history[4..]);
        assert_eq!((sizes(&begun_asleep), begun_asleep.summary.peak_live_bytes), (vec![900, 600], 900));
    }
}

#[test]
fn a_few_entries_cannot_wake_endless_blocks() {
    let blocks = (0..2001).map(|address| entry("alloc", address, 1));
    let cycle = ["segment_unmap", "segment_map"].map(|action| entry(action, 0, 4096));
    let history: Vec<_> = blocks.chain(cycle.into_iter().cycle().take(4000)).collect();
    assert_says(&refusal(snapshot(&[], &[&history])), "limit of 4000000 blocks woken");
}

#[test]
fn a_completion_alone_frees_a_block() {
    let history: Vec<_> = (0..10)
        .flat_map(|index| ["alloc", "free_completed"].map(|action| entry(action, index * 512, 100)))
        .collect();
    let trace = read(snapshot(&[], &[&history]));
    assert_eq!((trace.summary.peak_live_bytes, trace.summary.events, trace.warnings.len()), (100, 20, 0));
}

#[test]
fn a_bad_entry_is_named() {
    let history =
        [entry("alloc", 0, 1), dict(&[("action", text("alloc")), ("addr", int(0)), ("size", text("1"))])];
    assert_says(&refusal(snapshot(&[], &[&history])), "device 0, entry 1: `size`");
}

#[test]
#[ignore = "needs recordings from real devices, in the folder that COULOIR_PUBLIC_TRACES names"]
fn real_snapshots_give_their_traces_and_what_was_reserved() {
    for (name, extension, padded, reserved) in [
        ("cuda_opt_federated", "pickle", false, 1_897_922_560),
        ("npu_resnet_train", "pkl", true, 551_550_976),
    ] {
        let trace = public(&format!("originals/{name}.{extension}"));
        let without_origin = |event| match event {
            Event::Alloc { slot, bytes, stream, .. } => Event::alloc(slot, bytes, stream),
            event => event,
        };
        assert!(
            events(&trace).into_iter().map(without_origin).eq(events(&public(&format!("{name}.csv.gz"))))
        );
        let real = trace.recorded.unwrap();
        assert_eq!((real.npu_padding, real.peak_reserved_bytes), (padded, reserved), "{name}");
        assert_eq!(real.layout.as_ref().unwrap().totals()[0], trace.summary.peak_live_bytes);
    }
}

#[test]
#[ignore = "needs recordings from real devices, in the folder that COULOIR_PUBLIC_TRACES names"]
fn real_dumps_and_logs_give_their_own_peaks() {
    for (name, evidence, peak) in [
        ("cuda_no_history.pickle", Evidence::FinalState, 11_840_159_744_u64),
        // It has no segment entries and its blocks lie in no segment, so it does not say what was reserved.
        ("generated_completed_frees.pickle", Evidence::History, 2_255_398_598),
        ("ascend/training_operator_memory.csv", Evidence::History, 10_782_243_840),
        ("ascend/two_streams_operator_memory.csv", Evidence::History, 1_245_688_832),
        ("ascend/msleaks_leaks.csv", Evidence::History, 20_782_080),
        // Its `total` stays at 2 MiB while its `used` passes that, and its rows lack a free of 3,584 bytes.
        ("ascend/memscope_dump.csv", Evidence::Contradictory, 3_659_776 + 3584),
    ] {
        let trace = public(&format!("originals/{name}"));
        assert_eq!((trace.evidence, trace.summary.peak_live_bytes), (evidence, peak), "{name}");
    }
}
