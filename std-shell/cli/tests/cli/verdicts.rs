//! Why a run ran out of memory, and what is advised.

use couloir_cli::trace::Evidence;
use couloir_cli::verdict::{Cause, Diagnosis, Explanation};
use serde_json::json;

use crate::commands::couloir;
use crate::dumps::Dump;
use crate::support::{MIB, assert_says, read};

/// The cause, whether couloir and expandable segments serve the request, and the explanation.
fn judge(file: impl AsRef<[u8]>) -> ((Cause, bool, bool), String) {
    let trace = read(file);
    trace.assert_consistent();
    let diagnosis = Diagnosis::new(&trace, false).unwrap();
    let (verdict, text) =
        (diagnosis.verdict.as_ref().unwrap(), Explanation::new(&trace, &diagnosis).to_string());
    assert_eq!(
        text.contains("couloir would have served"),
        verdict.served && trace.recorded.is_some(),
        "{text}"
    );
    assert_eq!(text.contains("expandable_segments:True"), verdict.served_by_expandable, "{text}");
    ((verdict.cause, verdict.served, verdict.served_by_expandable), text)
}

fn too_much_live() -> Dump {
    let mut dump = Dump::default();
    (0..12).for_each(|_| _ = dump.alloc(100, "load_weights"));
    (0..8).for_each(|_| _ = dump.alloc(100, "forward"));
    dump.refuse(800, 400);
    dump
}

/// Every other block of one segment is freed.
fn fragmented(block: u64, blocks: usize) -> Dump {
    let mut dump = Dump::default();
    dump.alloc_together(&vec![block; blocks], "forward")
        .into_iter()
        .step_by(2)
        .for_each(|address| dump.free(address));
    dump
}

#[test]
fn too_much_live_says_by_how_much_and_who_held_it() {
    let (verdict, text) = judge(too_much_live().file());
    assert_eq!(verdict, (Cause::TooMuchLive, false, false));
    assert_says(&text, "too much was live: the run needed 2.73 GiB, 400.00 MiB more than the 2.34 GiB");
    assert_says(
        &text,
        "A request for 800.00 MiB, in compute_logits (train.py:88), failed with 1.95 GiB live",
    );
    assert_says(&text, "The largest holder was load_weights (train.py:88): 1.17 GiB in 12 blocks, 60.0%");
}

#[test]
fn the_failed_request_counts_under_a_limit_and_in_the_smallest_device() {
    let file = too_much_live().file();
    for (limit, status) in [(2798, 1), (2800, 0)] {
        let run = couloir(&format!("replay - --json --limit {limit}MiB"), &[], &file);
        let failed = json!({ "bytes": 800 * MIB, "live_bytes": 2000 * MIB, "served": false });
        assert_eq!((run.status, &run.json()["failed_request"]), (status, &failed));
        assert_eq!(run.json()["baselines"]["torch"]["peak_held_bytes"].is_null(), status == 1);
    }
    assert!(couloir("replay -", &[], &file).output.starts_with("Out of memory because too much was live"));
    let page = couloir("report - -o -", &[], &file).output;
    assert_says(
        page.lines().find(|line| line.contains("couloir steady <small>")).unwrap(),
        "<b>2.73 GiB</b>",
    );
    assert_says(&page, "<pre>compute_logits  train.py:88</pre>");
    assert_eq!(
        couloir("replay - --json", &[], fragmented(100, 2).file()).json().get("failed_request"),
        Some(&json!(null))
    );
}

#[test]
fn fragmentation_says_which_allocators_would_have_served() {
    let refused = |mut dump: Dump, size| {
        dump.refuse(size, 0);
        judge(dump.file())
    };
    let (verdict, text) = refused(fragmented(100, 20), 600);
    assert_eq!(verdict, (Cause::Fragmented, true, true));
    assert_says(&text, "600.00 MiB was refused while 1000.00 MiB was free in pieces");
    assert_says(&text, "That leaves 400.00 MiB");
    // No page of 20 MiB is wholly free.
    assert_eq!(refused(fragmented(10, 40), 100).0, (Cause::Fragmented, true, false));
    let mut expandable = fragmented(100, 20);
    expandable.is_expandable = true;
    assert_eq!(refused(expandable, 600).0, (Cause::Fragmented, true, false));
    // Nor is any page of 2 MiB.
    let (verdict, text) = refused(fragmented(1, 200), 60);
    assert_eq!(verdict, (Cause::Fragmented, false, false));
    assert_says(&text, "Neither couloir nor expandable segments");
    let mut full = fragmented(1, 6);
    full.alloc(1000, "load_weights");
    let (verdict, text) = refused(full, 3);
    assert_eq!(verdict, (Cause::TooMuchLive, false, false));
    assert_says(
        &text,
        "needed 1006.00 MiB of the 1006.00 MiB that it could have, and rounding takes the rest",
    );
}

#[test]
fn the_holders_are_those_at_the_failure_and_not_at_the_peak() {
    let mut dump = Dump::default();
    let [early, _, late] = dump.alloc_together(&[500, 100, 500], "warm_up")[..] else { unreachable!() };
    [early, late].into_iter().for_each(|address| dump.free(address));
    dump.alloc(200, "cache");
    dump.refuse(600, 0);
    assert_says(&judge(dump.file()).1, "The largest holder was cache (train.py:88): 200.00 MiB in 1 block");
}

/// 1,000 MiB of weights, and a graph that has freed its 600 MiB of temporaries. Returns their addresses too.
fn with_graph(names_pools: bool) -> (Dump, Vec<u64>) {
    let mut dump = Dump::default();
    dump.names_pools = names_pools;
    dump.alloc(1000, "load_weights");
    dump.pool = 1;
    let temporaries: Vec<_> = (0..6).map(|_| dump.alloc(100, "captured")).collect();
    dump.pool = 0;
    (dump, temporaries)
}

#[test]
fn a_graph_keeps_its_pool_under_every_allocator() {
    for (names_pools, forgets) in [(false, false), (true, false), (false, true)] {
        let (mut dump, temporaries) = with_graph(names_pools);
        temporaries.into_iter().for_each(|address| dump.free(address));
        if forgets {
            dump.forget_history();
        }
        let eager = dump.alloc(600, "forward");
        dump.discard(eager);
        let json = couloir("replay - --json --limit 2200MiB", &[], dump.file()).json();
        assert_eq!([&json["peak_live_bytes"], &json["peak_held_bytes"]], [2200 * MIB; 2]);
        let json = couloir("replay - --json --limit 2198MiB", &[], dump.file()).json();
        assert_eq!(json["completed"], false);
        assert!(
            json["baselines"].as_object().unwrap().values().all(|model| model["peak_held_bytes"].is_null())
        );

        dump.refuse(800, 600);
        let (verdict, text) = judge(dump.file());
        assert_eq!(verdict, (Cause::Graphs, false, false));
        assert_says(
            &text,
            "graphs kept 600.00 MiB of freed memory in their pools, and the request lacked 200.00 MiB",
        );
    }
}

#[test]
fn a_deleted_graph_keeps_nothing() {
    let (mut dump, temporaries) = with_graph(true);
    temporaries.into_iter().for_each(|address| dump.discard(address));
    dump.alloc(600, "forward");
    let json = couloir("replay - --json --limit 1600MiB --repeat 2", &[], dump.file()).json();
    assert_eq!((&json["completed"], &json["peak_live_bytes"]), (&true.into(), &(1600 * MIB).into()));
    assert_eq!(json["baselines"]["torch"]["peak_held_bytes"], 1600 * MIB);
}

#[test]
fn queued_work_is_blamed_only_until_it_completes() {
    let refused = |finish: fn(&mut Dump, u64)| {
        let mut dump = fragmented(100, 2);
        dump.alloc_together(&[300, 20, 300], "prefetch")
            .into_iter()
            .step_by(2)
            .for_each(|address| finish(&mut dump, address));
        dump.refuse(500, 0);
        judge(dump.file())
    };
    let (verdict, text) = refused(Dump::let_go);
    assert_eq!(verdict, (Cause::QueuedWork, false, false));
    assert_says(
        &text,
        "queued work still held 600.00 MiB of freed memory, and the request lacked 400.00 MiB",
    );
    assert_eq!(refused(Dump::free).0, (Cause::Fragmented, true, true));
}

#[test]
fn memory_that_the_allocator_once_had_is_held_outside() {
    let mut dump = Dump::default();
    dump.alloc(500, "load_weights");
    let activations = dump.alloc(1500, "forward");
    dump.discard(activations);
    dump.refuse(1500, 100);
    let (verdict, text) = judge(dump.file());
    assert_eq!(verdict, (Cause::Outside(1400 * MIB), false, false));
    assert_says(&text, "at least 1.37 GiB was held outside the allocator");
}

#[test]
fn a_refusal_with_room_on_the_device_is_a_cap_that_couloir_would_meet_too() {
    let refused = |size| {
        let mut dump = fragmented(100, 20);
        dump.refuse(size, 30_000);
        judge(dump.file()).0
    };
    assert_eq!(
        [refused(1200), refused(600)],
        [(Cause::Capped, false, false), (Cause::Fragmented, true, true)]
    );
}

#[test]
fn where_free_memory_is_unknown_the_allocator_could_have_what_it_once_held() {
    let rows = "op,id,bytes,stream,couloir-trace-2\nalloc,0,4194304,0,\nfail,,8388608,0,held=6291456 peak_held=12582912\n";
    assert_eq!(judge(rows).0, (Cause::Fragmented, true, false));
}

#[test]
fn only_the_last_failure_is_replayed_and_judged() {
    let rows = "op,id,bytes,stream,couloir-trace-2\nalloc,0,100,0,\nfail,,9000,0,held=100 free=50\nalloc,1,20,0,\n\
        fail,,70,0,held=120 free=30\nfree,0,,,\nalloc,0,5,0,\n";
    let (verdict, text) = judge(rows);
    assert_eq!((verdict.0, read(rows).summary.peak_live_bytes), (Cause::TooMuchLive, 190));
    assert_says(
        &text,
        "1 request had failed before this one.\n  The run went on, and allocated 1 block after it.",
    );
}

#[test]
fn a_failure_keeps_its_place_in_a_trace_that_is_spooled_to_disk() {
    let filler = "alloc,1,1073741824,0,\nfree,1,,,\n".repeat(200_000);
    let trace = read(format!("op,id,bytes,stream,couloir-trace-2\n{filler}fail,,1073741825,0,\n{filler}"));
    trace.assert_consistent();
    assert_eq!((trace.summary.peak_event, trace.summary.events), (400_000, 800_002));
}

#[test]
fn a_request_beyond_any_device_gets_a_verdict_and_no_replay() {
    let mut dump = fragmented(100, 2);
    dump.refuse(1 << 40, 100);
    let (verdict, text) = judge(dump.file());
    assert_eq!(verdict, (Cause::TooMuchLive, false, false));
    assert_says(&text, "The request alone");
    assert_says(&read(dump.file()).warnings[0], "is not replayed");
}

#[test]
fn more_live_than_reserved_gives_a_warning_and_no_headline() {
    let rows = "op,id,bytes,stream,couloir-trace-2\nalloc,0,4096,0,\nfail,,10,0,held=2048 free=0\n";
    assert_eq!(read(rows).evidence, Evidence::Contradictory);
    let run = couloir("report - -o -", &[], rows);
    assert_says(&run.errors, "4.00 KiB is live in 2.00 KiB of reserved memory, which cannot be true");
    assert!(run.status == 0 && !run.output.contains("<h1>") && !run.output.contains("What to do"));
    assert!(!couloir("replay -", &[], rows).output.contains("because"));
}
