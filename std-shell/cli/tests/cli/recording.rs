//! Traces and snapshots that a pool writes, read back.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Output;

use couloir::{Config, Pool, Request, Stream};
use couloir_cli::driver::dry_pool;
use couloir_cli::trace::Trace;

use crate::commands::couloir;
use crate::support::{MIB, assert_says, recorded_path};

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
    let rows = "alloc,0,100,0\nalloc,1,3145728,1\nuse,1,,2\nfree,1,,\nalloc,2,2097152,1\nstep,,,\nfree,0,,\n";
    assert_eq!(fs::read_to_string(&path).unwrap(), format!("op,id,bytes,stream\n{rows}"));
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
