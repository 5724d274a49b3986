//! Rewrites large JSON documents on several threads, with couloir as the global allocator.
//!
//! `cargo run --release -p couloir-examples --example json [FILE...]` prints each file rewritten, in the order that
//! they finish. With no files it works on a sample, and prints only the heap's figures.

mod rewrite;

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use couloir::{HostHeap, format_size};

#[global_allocator]
static HEAP: HostHeap = HostHeap::new();

const THREADS: usize = 4;

fn main() -> ExitCode {
    let paths: Vec<_> = std::env::args_os().skip(1).map(std::path::PathBuf::from).collect();
    let succeeded = if paths.is_empty() { rewrite_sample() } else { rewrite_files(&paths) };

    let size = |bytes| format_size(bytes as u64);
    let stats = HEAP.stats();
    HEAP.trim();
    let [peak, done, trimmed] = [stats.peak_held_bytes, stats.held_bytes, HEAP.stats().held_bytes].map(size);
    eprintln!("the heap held {peak} at its peak, {done} when the work was done, and {trimmed} after a trim");
    if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn rewrite_sample() -> bool {
    let sample = rewrite::sample(20_000);
    rewrite::rewrite_all(&[sample.as_str(); 2 * THREADS], THREADS, |_, rewritten| {
        assert!(rewritten.is_ok_and(|text| text.contains("\"request_id\":19999") && !text.contains(":null")));
    });
    true
}

fn rewrite_files(paths: &[std::path::PathBuf]) -> bool {
    let read = |path: &std::path::PathBuf| {
        std::fs::read_to_string(path).inspect_err(|error| eprintln!("{}: {error}", path.display()))
    };
    let Ok(texts) = paths.iter().map(read).collect::<Result<Vec<_>, _>>() else { return false };
    let all_valid = AtomicBool::new(true);
    rewrite::rewrite_all(&Vec::from_iter(texts.iter().map(String::as_str)), THREADS, |index, result| {
        match result {
            Ok(text) => println!("{text}"),
            Err(error) => {
                eprintln!("{}: {error}", paths[index].display());
                all_valid.store(false, Ordering::Relaxed);
            }
        }
    });
    all_valid.into_inner()
}
