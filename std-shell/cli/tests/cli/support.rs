//! Files that several tests read.

use std::io::Write;
use std::path::{Path, PathBuf};

use couloir::{ExtentKind, Pool, Range};
use couloir_cli::trace::{Event, Trace};

pub(crate) const MIB: u64 = 1 << 20;

/// Two holes of 4 MiB on either side of a live block, and then a request that only both together can serve.
pub(crate) const FRAGMENTED: &str = "op,id,bytes\nalloc,0,4194272\nalloc,1,4194272\nalloc,2,4194272\nalloc,3,4194272\n\
    free,0,\nfree,2,\nalloc,4,8388576\nfree,4,\n";

/// A live block in a view. It is alone in its region, but for the spare end of the view.
pub(crate) fn stitched_block(pool: &Pool) -> Option<Range> {
    let extents = pool.walk();
    let mut regions = extents.split(|extent| extent.kind == ExtentKind::Region);
    regions.find_map(|region| match region {
        [block] | [block, _] if matches!(block.kind, ExtentKind::Live(_)) => {
            region[1..].iter().all(|rest| rest.kind == ExtentKind::Aliased).then_some(block.range)
        }
        _ => None,
    })
}

pub(crate) fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

pub(crate) fn recorded_path(name: &str) -> PathBuf {
    repository().join(format!("benches/traces/{name}.csv.gz"))
}

/// The ten recorded traces, read once.
pub(crate) fn recorded() -> &'static [Trace] {
    static TRACES: std::sync::LazyLock<[Trace; 10]> = std::sync::LazyLock::new(|| {
        [
            "bert_serve",
            "deeplab_train",
            "gpt2_train",
            "llama7b_generate",
            "llama7b_lora",
            "mixed_serve",
            "mixtral_train",
            "mobilenet_edge",
            "resnet50_train",
            "sd15_infer",
        ]
        .map(|name| Trace::open(recorded_path(name)).unwrap())
    });
    &*TRACES
}

pub(crate) fn single_stream() -> impl Iterator<Item = &'static Trace> {
    recorded().iter().filter(|trace| trace.summary.streams == 1)
}

/// A device with 2% and 8 MiB to spare.
pub(crate) fn snug_limit(trace: &Trace) -> u64 {
    trace.summary.peak_live_bytes * 102 / 100 + 8 * MIB
}

pub(crate) fn efficiency(trace: &Trace, held: u64) -> f64 {
    100.0 * trace.summary.peak_live_bytes as f64 / held as f64
}

pub(crate) fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let values: Vec<f64> = values.collect();
    values.iter().sum::<f64>() / values.len() as f64
}

/// A recording from a real device. These belong to others, so they are not in the repository.
pub(crate) fn public(name: &str) -> Trace {
    let folder = std::env::var_os("COULOIR_PUBLIC_TRACES").expect("COULOIR_PUBLIC_TRACES names no folder");
    Trace::open(Path::new(&folder).join(name)).unwrap()
}

pub(crate) fn read(file: impl AsRef<[u8]>) -> Trace {
    Trace::read("t", file.as_ref(), None).unwrap_or_else(|error| panic!("{error}"))
}

pub(crate) fn refusal(file: impl AsRef<[u8]>) -> String {
    Trace::read("t", file.as_ref(), None).expect_err("the file should be refused").to_string()
}

pub(crate) fn events(trace: &Trace) -> Vec<Event> {
    trace.events().map(Result::unwrap).collect()
}

pub(crate) fn gzip(data: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(data.as_ref()).unwrap();
    encoder.finish().unwrap()
}

#[track_caller]
pub(crate) fn assert_says(message: &str, part: &str) {
    assert!(message.contains(part), "{part:?} is not in {message:?}");
}
