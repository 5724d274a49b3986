//! The JSON example as a benchmark. A global allocator is chosen at link time, so each has a program of its own.

#[path = "../../../examples/json/rewrite.rs"]
mod rewrite;

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

/// What one run of a JSON program took.
#[derive(Clone, Copy, Debug)]
pub struct JsonRun {
    /// From the sample being ready to the last document being freed.
    pub time: Duration,
    /// The process's peak resident bytes.
    pub peak_resident: u64,
}

impl JsonRun {
    /// The `main` of such a program: four threads rewrite eight documents of 10 MB.
    pub fn main() {
        let sample = rewrite::sample(20_000);
        let start = Instant::now();
        rewrite::rewrite_all(&[sample.as_str(); 8], 4, |_, text| {
            drop(std::hint::black_box(text.expect("valid JSON")))
        });
        println!("{} {}", start.elapsed().as_nanos(), status_bytes("VmHWM:"));
    }

    /// Runs such a program.
    pub fn of(program: impl AsRef<Path>) -> Self {
        let output = Command::new(program.as_ref()).output().expect("the program starts");
        let report = String::from_utf8_lossy(&output.stdout);
        let mut figures = report.split_whitespace().filter_map(|figure| figure.parse().ok());
        let (nanos, peak_resident) = figures.next().zip(figures.next()).expect("the program reports");
        Self { time: Duration::from_nanos(nanos), peak_resident }
    }
}

/// A size from `/proc/self/status`, such as `"VmRSS:"`.
pub fn status_bytes(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("Linux has /proc");
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse::<u64>().ok());
    kib.expect("the field is there") << 10
}
