//! PyTorch and torch_npu snapshots as traces.

use couloir_cli::trace::{Event, Failure, Trace};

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
    let alloc = |slot, bytes| Event::Alloc { slot, bytes, stream: 0 };
    let frees = [Event::Free { slot: 0 }, Event::Free { slot: 2 }];
    assert_eq!(events(&trace), [&[alloc(0, 400), alloc(1, 500), alloc(2, 3000)][..], &frees].concat());
    let real = trace.snapshot.unwrap();
    assert_eq!((real.inherited_blocks, real.peak_reserved_bytes), (2, 6144));
    assert_eq!(real.reserved, [(0, 2048), (2, 6144), (5, 2048)]);
    assert_eq!(real.layout.totals(), [3900, 0, 2244, 0, 0]);
    let failure =
        Failure { requested_bytes: 9000, live_bytes: 3900, reserved_bytes: 6144, device_free_bytes: 10 };
    assert_eq!(real.failure, Some(failure));
    assert_eq!(real.stacks.of_allocation(0), None);
    let names: Vec<_> =
        real.stacks.frames(real.stacks.of_allocation(2).unwrap()).map(|frame| &frame.name).collect();
    assert_eq!(names, [MARKUP]);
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
    let real = read(snapshot(&segments, &[&history])).snapshot.unwrap();
    assert_eq!(real.reserved, [(0, 0), (0, 1024), (0, 4096), (1, 3072)]);
    assert_eq!(real.layout.totals(), [1000, 0, 3096, 0, 0]);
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
fn a_snapshot_with_no_history_says_how_to_record_one() {
    let segments = [segment(0, 0, &[(512, "active_allocated")])];
    for file in [
        snapshot(&segments, &[&[], &[entry("snapshot", 0, 0)]]),
        snapshot(&segments, &[]),
        pickle(&list(&segments)),
    ] {
        assert_says(&refusal(file), "_record_memory_history()");
    }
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
        assert_eq!(events(&trace), events(&public(&format!("{name}.csv.gz"))));
        let real = trace.snapshot.unwrap();
        assert_eq!((real.npu_padding, real.peak_reserved_bytes), (padded, reserved), "{name}");
        assert_eq!(real.layout.totals()[0], trace.summary.peak_live_bytes);
    }
}
