//! Builds the dump that a PyTorch program would leave. Sizes are in MiB, and each segment is cut from the bottom up.

use std::collections::BTreeMap;

use crate::pickles::{Object, dict, int, list, pickle, text};
use crate::support::MIB;

struct Segment {
    size: u64,
    pool: u64,
    /// The size, state and frames of each block, by address.
    blocks: BTreeMap<u64, (u64, &'static str, Object)>,
}

#[derive(Default)]
pub(crate) struct Dump {
    history: Vec<Object>,
    segments: BTreeMap<u64, Segment>,
    annotations: Vec<Object>,
    top: u64,
    /// The private pool that new segments belong to.
    pub(crate) pool: u64,
    /// Whether entries name their pool, as they do in later releases.
    pub(crate) names_pools: bool,
    pub(crate) is_expandable: bool,
}

fn frames(caller: &str) -> Object {
    let (file, name) = caller.rsplit_once(' ').unwrap_or(("train.py", caller));
    list(&[dict(&[("name", text(name)), ("filename", text(file)), ("line", int(88))])])
}

impl Dump {
    fn note(&mut self, action: &str, address: u64, size: u64, pool: u64, caller: &str) {
        let key = if action == "oom" { "device_free" } else { "addr" };
        let mut fields = vec![("action", text(action)), (key, int(address * MIB)), ("size", int(size * MIB))];
        fields.extend([("frames", frames(caller)), ("time_us", int(self.history.len() as u64 + 1))]);
        fields.extend(self.names_pools.then(|| ("pool_id", list(&[int(pool), int(0)]))));
        self.history.push(dict(&fields));
    }

    /// Blocks that share a new segment. A `caller` is a function, with its file before it unless that is `train.py`.
    pub(crate) fn alloc_together(&mut self, sizes: &[u64], caller: &str) -> Vec<u64> {
        let (start, size, pool) = (self.top, sizes.iter().sum(), self.pool);
        self.note("segment_alloc", start, size, pool, caller);
        let mut blocks = BTreeMap::new();
        for &size in sizes {
            self.note("alloc", self.top, size, pool, caller);
            blocks.insert(self.top, (size, "active_allocated", frames(caller)));
            self.top += size;
        }
        let addresses = blocks.keys().copied().collect();
        self.segments.insert(start, Segment { size, pool, blocks });
        addresses
    }

    pub(crate) fn alloc(&mut self, size: u64, caller: &str) -> u64 {
        self.alloc_together(&[size], caller)[0]
    }

    fn change(&mut self, address: u64, action: &str, state: &'static str) {
        let Segment { pool, blocks, .. } = self.segments.range_mut(..=address).next_back().unwrap().1;
        let (block, pool) = (blocks.get_mut(&address).unwrap(), *pool);
        block.1 = state;
        let size = block.0;
        self.note(action, address, size, pool, "free");
    }

    /// Frees a block whose work does not finish.
    pub(crate) fn let_go(&mut self, address: u64) {
        self.change(address, "free_requested", "active_pending_free");
    }

    pub(crate) fn free(&mut self, address: u64) {
        self.let_go(address);
        self.change(address, "free_completed", "inactive");
    }

    /// Frees a block that has a segment to itself, and gives that back.
    pub(crate) fn discard(&mut self, address: u64) {
        self.free(address);
        let Segment { size, pool, .. } = self.segments.remove(&address).unwrap();
        self.note("segment_free", address, size, pool, "empty_cache");
    }

    pub(crate) fn refuse(&mut self, size: u64, device_free: u64) {
        self.note("oom", device_free, size, self.pool, "compute_logits");
    }

    pub(crate) fn annotate(&mut self, name: &str) {
        let time = int(self.history.len() as u64);
        self.annotations.push(dict(&[("name", text(name)), ("stage", text("END")), ("time_us", time)]));
    }

    /// As when the ring of entries has gone round.
    pub(crate) fn forget_history(&mut self) {
        self.history.clear();
    }

    /// Drops the entries whose action starts with `action`.
    pub(crate) fn omit(&mut self, action: &str) {
        self.history.retain(|entry| !entry.windows(action.len()).any(|bytes| bytes == action.as_bytes()));
    }

    pub(crate) fn file(&self) -> Vec<u8> {
        let block = |(size, state, frames): &(u64, &str, Object)| {
            dict(&[("size", int(size * MIB)), ("state", text(state)), ("frames", frames.clone())])
        };
        let segment = |(&address, segment): (&u64, &Segment)| {
            dict(&[
                ("address", int(address * MIB)),
                ("total_size", int(segment.size * MIB)),
                ("segment_pool_id", list(&[int(segment.pool), int(0)])),
                ("is_expandable", vec![if self.is_expandable { 0x88 } else { 0x89 }]),
                ("blocks", list(&segment.blocks.values().map(block).collect::<Vec<_>>())),
            ])
        };
        pickle(&dict(&[
            ("segments", list(&self.segments.iter().map(segment).collect::<Vec<_>>())),
            ("device_traces", list(&[list(&self.history)])),
            ("external_annotations", list(&self.annotations)),
        ]))
    }
}
