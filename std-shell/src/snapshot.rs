//! The present state of a pool, or of a device, as a PyTorch memory snapshot.

use std::path::Path;

use couloir_core::{Extent, ExtentKind, MemoryKind};

use crate::record::file_error;
use crate::{Device, Pool, Result};

/// PyTorch calls blocks up to this size small.
const SMALL_BYTES: u64 = 1 << 20;

impl Pool {
    /// The pool's blocks and holes at this moment, as a pickle that PyTorch's memory viewer and
    /// `torch/cuda/_memory_viz.py` read. It is filed under device 0, whatever the pool's device. A pool that is
    /// asleep shows nothing.
    ///
    /// A pool keeps no history, so the snapshot's just allocates the live blocks in address order. For the real
    /// one, [`record`](Self::record) a trace.
    #[must_use]
    pub fn snapshot(&self) -> Vec<u8> {
        snapshot_of(std::slice::from_ref(self), 0)
    }

    /// Writes a [`snapshot`](Self::snapshot) to a file.
    pub fn write_snapshot(&self, path: impl AsRef<Path>) -> Result<()> {
        write(path.as_ref(), &self.snapshot())
    }
}

impl Device {
    /// A [snapshot](Pool::snapshot) of all its pools, filed under its number. A named pool's segments have its name as
    /// their `region`.
    #[must_use]
    pub fn snapshot(&self) -> Vec<u8> {
        snapshot_of(&self.pools().filter_map(Pool::from_list).collect::<Vec<_>>(), self.number())
    }

    /// Writes a [`snapshot`](Self::snapshot) to a file.
    pub fn write_snapshot(&self, path: impl AsRef<Path>) -> Result<()> {
        write(path.as_ref(), &self.snapshot())
    }
}

fn write(path: &Path, snapshot: &[u8]) -> Result<()> {
    std::fs::write(path, snapshot).map_err(|error| file_error("write", path, &error))
}

fn snapshot_of(pools: &[Pool], device: u32) -> Vec<u8> {
    let walks: Vec<_> =
        pools.iter().filter(|pool| !pool.is_suspended()).map(|pool| (pool, pool.walk())).collect();
    // As in PyTorch, each run of mapped pages is a segment.
    let is_gap = |extent: &Extent| {
        matches!(
            extent.kind,
            ExtentKind::Region | ExtentKind::Unbacked | ExtentKind::Aliased | ExtentKind::Retired
        )
    };
    let runs =
        walks.iter().flat_map(|(pool, extents)| extents.split(is_gap).map(move |blocks| (*pool, blocks)));
    let mut segments: Vec<_> = runs.filter(|(_, blocks)| !blocks.is_empty()).collect();
    segments.sort_by_key(|(_, blocks)| blocks[0].range.addr);

    let mut pickle = Pickle(b"\x80\x02".to_vec());
    pickle.dict(|top| {
        top.key("segments").list(&segments, |pickle, (pool, blocks)| pickle.segment(blocks, pool, device));
        top.key("device_traces").list(0..=device, |pickle, number| {
            let entries =
                segments.iter().filter(|_| number == device).flat_map(|(_, blocks)| history(blocks));
            pickle.list(entries, |pickle, (action, addr, size, stream)| {
                pickle.dict(|entry| {
                    entry.key("action").text(action);
                    entry.numbers([("addr", addr), ("size", size), ("stream", stream), ("time_us", 0)]);
                    entry.no_frames();
                });
            });
        });
    });
    pickle.0.push(b'.');
    pickle.0
}

/// The bytes that a live block asked for, and its stream.
fn request(block: &Extent) -> Option<(u64, u64)> {
    let ExtentKind::Live(info) = block.kind else { return None };
    Some((info.size, info.stream.map_or(0, |stream| stream.handle)))
}

fn total(blocks: &[Extent], counts: impl Fn(&Extent) -> bool) -> u64 {
    blocks.iter().filter(|block| counts(block)).map(|block| block.range.len).sum()
}

/// Memory belongs to no stream for life, so a segment is filed under its first block's.
fn stream_of(blocks: &[Extent]) -> u64 {
    blocks.iter().find_map(request).map_or(0, |(_, stream)| stream)
}

/// The action, address, size and stream of the entries that would build a segment.
fn history(blocks: &[Extent]) -> impl Iterator<Item = (&'static str, u64, u64, u64)> {
    let allocation =
        |block: &Extent| request(block).map(|(size, stream)| ("alloc", block.range.addr, size, stream));
    let segment = ("segment_alloc", blocks[0].range.addr, total(blocks, |_| true), stream_of(blocks));
    std::iter::once(segment).chain(blocks.iter().filter_map(allocation))
}

/// The few opcodes of pickle protocol 2 that a snapshot needs.
struct Pickle(Vec<u8>);

impl Pickle {
    fn segment(&mut self, blocks: &[Extent], pool: &Pool, device: u32) {
        let is_expandable = pool.properties().kind == MemoryKind::Pages;
        let sizes = || blocks.iter().filter_map(request).map(|(size, _)| size);
        let is_small = sizes().max().is_some_and(|largest| largest <= SMALL_BYTES);
        self.dict(|segment| {
            segment.numbers([
                ("device", device.into()),
                ("address", blocks[0].range.addr),
                ("total_size", total(blocks, |_| true)),
                ("allocated_size", total(blocks, |block| request(block).is_some())),
                ("active_size", total(blocks, |block| block.kind != ExtentKind::Free)),
                ("requested_size", sizes().sum()),
                ("stream", stream_of(blocks)),
            ]);
            segment.key("segment_type").text(if is_small { "small" } else { "large" });
            // The tuple (0, 0).
            segment.key("segment_pool_id").0.extend(b"K\0K\0\x86");
            segment.key("is_expandable").0.push(if is_expandable { 0x88 } else { 0x89 });
            pool.name().inspect(|name| segment.key("region").text(name));
            segment.no_frames();
            segment.key("blocks").list(blocks, Self::block);
        });
    }

    fn block(&mut self, extent: &Extent) {
        self.dict(|block| {
            let requested = request(extent).map_or(0, |(size, _)| size);
            block.numbers([
                ("address", extent.range.addr),
                ("size", extent.range.len),
                ("requested_size", requested),
            ]);
            block.key("state").text(match extent.kind {
                ExtentKind::Live(_) => "active_allocated",
                ExtentKind::Pending => "active_pending_free",
                _ => "inactive",
            });
            block.no_frames();
        });
    }

    fn dict(&mut self, fields: impl FnOnce(&mut Self)) {
        self.0.extend(b"}(");
        fields(self);
        self.0.push(b'u');
    }

    fn list<T>(&mut self, items: impl IntoIterator<Item = T>, write: impl Fn(&mut Self, T)) {
        self.0.push(b']');
        for item in items {
            write(self, item);
            self.0.push(b'a');
        }
    }

    fn key(&mut self, key: &str) -> &mut Self {
        self.text(key);
        self
    }

    fn text(&mut self, text: &str) {
        self.0.push(b'X');
        self.0.extend((text.len() as u32).to_le_bytes());
        self.0.extend(text.as_bytes());
    }

    fn numbers<const N: usize>(&mut self, fields: [(&str, u64); N]) {
        for (key, number) in fields {
            // Integers are signed, so the top bit must be clear.
            let length = (u64::BITS - number.leading_zeros()) as usize / 8 + 1;
            self.key(key).0.extend([0x8a, length as u8]);
            self.0.extend(&u128::from(number).to_le_bytes()[..length]);
        }
    }

    fn no_frames(&mut self) {
        self.key("frames").0.push(b']');
    }
}
