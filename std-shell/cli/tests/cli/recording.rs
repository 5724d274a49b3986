//! Traces and snapshots that a pool writes, read back.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Output;

use couloir::{Config, Mode, Pool, Request, Stream};
use couloir_cli::baseline::Device;
use couloir_cli::replay::{Driver, dry_pool};
use couloir_cli::trace::{Event, Trace};

use crate::commands::couloir;
use crate::support::{MIB, assert_says, events, read, recorded_path, refusal};

fn scratch() -> (tempfile::TempDir, PathBuf) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("trace.csv");
    (directory, path)
}

fn dry(trace: Option<&Path>) -> Pool {
    let mut config = Config::default();
    (config.trace, config.use_env) = (trace.map(Path::to_owned), false);
    dry_pool(&config, false).unwrap()
}

#[test]
fn a_recording_begins_with_the_live_blocks_and_has_every_kind_of_row() {
    let ((_directory, path), pool) = (scratch(), dry(None));
    let earlier = pool.allocate(100).unwrap();
    pool.record(&path).unwrap();
    assert_says(&pool.record(&path).unwrap_err().to_string(), "already recording");
    let block = pool.allocate(Request::new(3 * MIB).on(Stream::new(0x7f00))).unwrap();
    pool.use_on(block + 9, Stream::new(0x7f80)).unwrap();
    pool.resize(block, 2 * MIB).unwrap();
    pool.mark_step();
    pool.free(earlier).unwrap();
    pool.stop_recording().unwrap();
    pool.free(block).unwrap();
    let rows =
        "alloc,0,100,0,\nalloc,1,3145728,1,\nuse,1,,2,\nfree,1,,,\nalloc,2,2097152,1,\nstep,,,,\nfree,0,,,\n";
    assert_eq!(fs::read_to_string(&path).unwrap(), format!("op,id,bytes,stream,couloir-trace-2\n{rows}"));
}

pub(crate) const RECORDING: &str = "op,id,bytes,stream,couloir-trace-2
alloc,0,100,0,align=4194304 tag=7
alloc,1,4194304,0,set=3
free,1,,,
alloc,2,2097152,1,set=3
use,0,,1,
withdraw,0,,1,
use,0,,2,
withdraw,0,,2,
fail,,67108864,1,held=8388608 peak_held=8388608 pending=0 free=25165824 outside=0
free,2,,,
release,3,,,
";
const STATE: &str = "held=8388608 peak_held=8388608 pending=0 free=25165824";

#[test]
fn a_recording_keeps_alignments_tags_sets_withdrawals_and_failures() {
    let (_directory, path) = scratch();
    let (pool, [a, b, c]) = (dry(Some(&path)), [1, 2, 3].map(Stream::new));
    pool.budget().set_limit(Some(32 * MIB));
    let set = pool.create_private_set().unwrap();
    let small = pool.allocate(Request::new(100).on(a).align(4 * MIB).tag(7)).unwrap();
    pool.begin_capture(a, set).unwrap();
    drop(pool.buffer(Request::new(4 * MIB).on(a)).unwrap());
    pool.end_capture(a).unwrap();
    let output = pool.allocate(Request::new(2 * MIB).on(b).in_set(set)).unwrap();
    pool.use_on(small, b).unwrap();
    // SAFETY: these streams have no work.
    [(c, a), (b, c), (c, a)]
        .into_iter()
        .for_each(|(from, to)| unsafe { pool.withdraw_use(small, from, to) }.unwrap());
    let (held, pending) = match pool.allocate(Request::new(64 * MIB).on(b)) {
        Err(couloir::Error::OutOfMemory(figures)) => (figures.held_bytes, figures.pending_bytes),
        other => panic!("{other:?}"),
    };
    // The failure is on disk before the program can act on it.
    assert_eq!(Trace::open(&path).unwrap().failure.map(|failure| failure.bytes), Some(64 * MIB));
    pool.free(output).unwrap();
    pool.release_private_set(set).unwrap();
    pool.stop_recording().unwrap();
    let state = format!("held={held} peak_held={held} pending={pending} free={}", 32 * MIB - held);
    let expected = RECORDING.replace(STATE, &state).replace("set=3", &format!("set={}", set.number()));
    assert_eq!(
        fs::read_to_string(&path).unwrap(),
        expected.replace("release,3", &format!("release,{}", set.number()))
    );

    let run = couloir("replay - --json --verify --repeat 2", &[], fs::read(&path).unwrap());
    let failed = serde_json::json!({ "bytes": 64 * MIB, "live_bytes": 2 * MIB + 100, "served": false });
    assert_eq!((run.status, &run.json()["failed_request"]), (0, &failed));
    assert_eq!(run.json()["peak_live_bytes"], 68 * MIB + 100);
}

#[test]
fn a_replay_aligns_blocks_and_ends_withdrawn_uses() {
    let header = "op,id,bytes,stream,couloir-trace-2\n";
    let aligned =
        read(format!("{header}alloc,0,512,0,\nalloc,1,512,0,align=1048576\nalloc,2,512,0,align=1048576\n"));
    let mut driver = Driver::dry(Mode::Tight, Device::default(), &aligned.summary).unwrap();
    events(&aligned).into_iter().for_each(|event| driver.apply(event).unwrap());
    assert_eq!(driver.held_bytes(), 4 * MIB);

    let held = |withdrawal: &str| {
        let rows =
            format!("{header}alloc,0,{0},0,\nuse,0,,1,\n{withdrawal}free,0,,,\nalloc,1,{0},0,\n", 20 * MIB);
        let json = couloir("replay - --json --mode tight", &[], rows).json();
        [&json["baselines"]["torch"], &json].map(|run| run["peak_held_bytes"].as_u64().unwrap() / MIB)
    };
    assert_eq!([held(""), held("withdraw,0,,1,\n")], [[40, 40], [20, 20]]);
}

#[test]
fn a_recording_begun_after_a_capture_has_what_the_graph_keeps() {
    let ((_directory, path), pool) = (scratch(), dry(None));
    let request = Request::new(8 * MIB).on(Stream::new(1));
    drop(pool.buffer(request.in_set(pool.create_private_set().unwrap())).unwrap());
    pool.record(&path).unwrap();
    pool.allocate(request).unwrap();
    pool.stop_recording().unwrap();
    let json = couloir("replay - --json", &[], fs::read(&path).unwrap()).json();
    assert_eq!([&json["peak_live_bytes"], &json["peak_held_bytes"]], [pool.stats().held_bytes; 2]);
}

#[test]
fn a_named_pool_tags_its_blocks_and_blames_its_sibling() {
    let ((_directory, path), mut settings) = (scratch(), couloir_sim::Config::default());
    settings.capacity = 256 * MIB;
    let sim = couloir_sim::Sim::new(settings);
    let mut config = Config::default();
    (config.acl_lib, config.use_env) = (Some(sim.acl_path().to_owned()), false);
    let ascend = couloir::acl::Ascend::new(&config).unwrap();
    let _other = ascend.named_pool(0, "weights").unwrap().buffer(160 * MIB).unwrap();
    let pool = ascend.named_pool(0, "kv cache,1").unwrap();
    pool.record(&path).unwrap();
    let _kept = pool.buffer(40 * MIB).unwrap();
    pool.buffer(100 * MIB).unwrap_err();
    pool.stop_recording().unwrap();
    let output = couloir("replay -", &[], fs::read(&path).unwrap()).output;
    assert_says(&output, "MiB was held outside the allocator");
    assert_says(&output, "The largest holder was blocks of 40.00 MiB in \"kv_cache_1\"");
}

#[test]
fn version_2_refuses_details_that_it_does_not_know_and_version_1_has_none() {
    for (row, cause) in [
        ("alloc,0,1,0,algin=8", "\"algin=8\" is no detail"),
        ("alloc,0,1,0,held=8", "\"held=8\" is no detail"),
        ("alloc,0,1,0,align=24", "not a power of two"),
        ("fail,,1,0,free=-1", "no sign"),
        ("withdraw,0,,1,", "is not live"),
    ] {
        assert_says(&refusal(format!("op,id,bytes,stream,couloir-trace-2\n{row}\n")), cause);
    }
    assert_says(&refusal("op,id,bytes\nfail,,1\n"), "is of version 2");
    assert_eq!(events(&read("op,id,bytes,set\nalloc,0,9,set=1\n")), [Event::alloc(0, 9, 0)]);
}

fn churn(pool: &Pool, seed: u64) {
    let (mut random, mut live) = (fastrand::Rng::with_seed(seed), Vec::new());
    for round in 0..20_000 {
        live.push(pool.buffer(random.u64(1..100_000)).unwrap());
        if live.len() > 20 {
            live.swap_remove(random.usize(..20));
        }
        if round % 1000 == 0 {
            pool.mark_step();
        }
    }
}

#[test]
fn threads_record_in_the_order_that_the_pool_saw() {
    let (_directory, path) = scratch();
    let pool = &dry(Some(&path));
    std::thread::scope(|scope| (0..4).for_each(|seed| _ = scope.spawn(move || churn(pool, seed))));
    pool.close().unwrap();
    let trace = Trace::open(&path).unwrap();
    assert_eq!((trace.summary.events, trace.summary.steps, trace.warnings.len()), (160_080, 80, 0));
    assert_eq!(trace.summary.peak_live_bytes, pool.stats().peak_live_bytes);
}

#[test]
fn recordings_start_and_stop_while_threads_allocate() {
    let ((_directory, path), pool) = (scratch(), &dry(None));
    let _kept = pool.buffer(1).unwrap();
    std::thread::scope(|scope| {
        let threads = [0, 1, 2].map(|seed| scope.spawn(move || churn(pool, seed)));
        while !threads.iter().all(|thread| thread.is_finished()) {
            pool.record(&path).unwrap();
            std::thread::yield_now();
            pool.stop_recording().unwrap();
            assert!(Trace::open(&path).unwrap().warnings.is_empty());
        }
    });
}

#[test]
fn pools_that_name_one_file_get_a_file_each() {
    let (directory, path) = scratch();
    dry(Some(&path)).allocate(1).unwrap();
    let second = dry(Some(&path));
    second.allocate(2).unwrap();
    let second_path = directory.path().join(format!("trace.{}-2.csv", std::process::id()));
    assert_says(&dry(None).record(&second_path).unwrap_err().to_string(), "busy");
    drop(second);
    assert_eq!([path, second_path].map(|path| Trace::open(path).unwrap().summary.peak_live_bytes), [1, 2]);
}

#[test]
fn a_full_disk_stops_the_recording_and_not_the_pool() {
    let pool = dry(Some(Path::new("/dev/full")));
    churn(&pool, 0);
    assert_says(&pool.stop_recording().unwrap_err().to_string(), "No space left");
}

#[test]
fn a_replay_recorded_by_the_environment_replays_the_same() {
    let (_directory, path) = scratch();
    let original = fs::read(recorded_path("resnet50_train")).unwrap();
    let first = couloir("replay - --json", &[("COULOIR_TRACE", path.to_str().unwrap())], original).json();
    let second = couloir("replay - --json", &[], fs::read(&path).unwrap()).json();
    for key in ["peak_live_bytes", "peak_held_bytes", "streams", "warnings"] {
        assert_eq!(first[key], second[key], "{key}");
    }
}

#[test]
fn a_snapshot_of_a_pool_reads_back_as_its_live_and_held_bytes() {
    let pool = dry(None);
    let blocks = [100, 30 * MIB, 9 * MIB, 5 * MIB]
        .map(|bytes| pool.allocate(Request::new(bytes).on(Stream::new(u64::MAX))));
    pool.free(blocks[2].clone().unwrap()).unwrap();
    pool.trim(0).unwrap();
    let trace = Trace::read("t", &pool.snapshot()[..], None).unwrap();
    assert_eq!((trace.summary.allocations, trace.summary.peak_live_bytes), (3, 35 * MIB + 100));
    assert_eq!(trace.recorded.unwrap().peak_reserved_bytes, pool.stats().held_bytes);
}

const ENDING: &str = "RECORDING_TEST_ENDING";

/// A process that records 1,000 allocations of a byte in a pool that it never drops.
#[test]
#[ignore = "the tests below run it in a process of its own"]
fn recording_process() {
    let ending = std::env::var(ENDING).expect("only another test can run this one");
    if ending == "file size limit" {
        let limit = rustix::process::Rlimit { current: Some(4096), maximum: Some(4096) };
        rustix::process::setrlimit(rustix::process::Resource::Fsize, limit).unwrap();
    }
    let pool = Pool::host().unwrap();
    (0..1000).for_each(|_| _ = pool.allocate(1).unwrap());
    match &*ending {
        "kill" => {
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap()
        }
        // SAFETY: the only other thread is the harness's, which waits for this one and holds no lock.
        "fork" => match unsafe { libc::fork() } {
            0 => _ = (pool.allocate(5000).unwrap(), Pool::host().unwrap().allocate(7).unwrap()),
            child => {
                _ = rustix::process::waitpid(
                    rustix::process::Pid::from_raw(child),
                    rustix::process::WaitOptions::empty(),
                )
            }
        },
        _ => {}
    }
    std::process::exit(0);
}

/// How the process ended, and the traces that it left, the named one first.
fn record_in_process(ending: &str) -> (Output, Vec<Trace>) {
    let (directory, path) = scratch();
    let mut command = crate::child::test_named("recording::recording_process");
    let output = command.env(ENDING, ending).env("COULOIR_TRACE", &path).output().unwrap();
    let others =
        fs::read_dir(&directory).unwrap().map(|entry| entry.unwrap().path()).filter(|other| *other != path);
    (output, std::iter::once(path.clone()).chain(others).map(|path| Trace::open(path).unwrap()).collect())
}

#[test]
fn exit_finishes_each_recording_and_a_forked_child_has_its_own() {
    let (output, traces) = record_in_process("fork");
    assert!(output.status.success());
    let found: Vec<_> =
        traces.iter().map(|trace| (trace.summary.peak_live_bytes, trace.warnings.len())).collect();
    assert_eq!(found, [(1000, 0), (7, 0)]);
}

#[test]
fn a_killed_process_leaves_most_of_its_trace_with_a_warning() {
    let (_, traces) = record_in_process("kill");
    assert!((900..1000).contains(&traces[0].summary.events), "{:?}", traces[0].summary);
    assert_says(&traces[0].warnings[0], "cut short");
}

#[test]
fn a_file_size_limit_stops_the_recording_and_not_the_process() {
    let (output, traces) = record_in_process("file size limit");
    assert!(output.status.success());
    assert_says(&String::from_utf8_lossy(&output.stderr), "has stopped: File too large");
    assert_says(&traces[0].warnings[0], "cut short");
}
