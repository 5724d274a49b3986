//! The segments and blocks that a device had when its snapshot was taken.

use std::collections::HashMap;

use super::entry::{Action, Entry, pool_number, required};
use super::pickle::{Id, Pickle};
use super::ranges::Ranges;

#[derive(Default)]
pub(super) struct Segments {
    pub(super) ranges: Ranges,
    /// The allocation of each live block.
    pub(super) live: Vec<Entry>,
    /// The size of each freed block that queued work still uses, by address.
    pub(super) pending: HashMap<u64, u64>,
    /// A stream of each pool.
    pub(super) pool_streams: HashMap<u64, u64>,
    pub(super) is_expandable: bool,
}

pub(super) fn device_of(pickle: &Pickle, segment: Id) -> usize {
    pickle.number(pickle.fields(segment, ["device"])[0]).unwrap_or(0) as usize
}

impl Segments {
    pub(super) fn read(pickle: &Pickle, list: &[Id], device: usize) -> Result<Self, String> {
        let mut segments = Self::default();
        for (index, &id) in list.iter().enumerate().filter(|&(_, &id)| device_of(pickle, id) == device) {
            segments.add(pickle, id).map_err(|cause| format!("segment {index}: {cause}"))?;
        }
        Ok(segments)
    }

    fn add(&mut self, pickle: &Pickle, id: Id) -> Result<(), String> {
        let [address, size, stream, blocks, pool, is_expandable] = pickle
            .fields(id, ["address", "total_size", "stream", "blocks", "segment_pool_id", "is_expandable"]);
        let (stream, pool) = (pickle.bits(stream).unwrap_or(0), pool_number(pickle, pool));
        let mut next = required(pickle, address, "address")?;
        self.ranges.insert(next, required(pickle, size, "total_size")?, pool);
        self.pool_streams.entry(pool).or_insert(stream);
        self.is_expandable |= pickle.is_true(is_expandable);
        for &block in pickle.list(blocks) {
            let [address, size, requested, state, frames, history] =
                pickle.fields(block, ["address", "size", "requested_size", "state", "frames", "history"]);
            // Older releases give no address, since blocks tile their segment, and keep the stack in a list of owners.
            let (address, whole) = (pickle.number(address).unwrap_or(next), required(pickle, size, "size")?);
            let owner =
                pickle.list(history).first().map(|&owner| pickle.fields(owner, ["real_size", "frames"]));
            let [real_size, older_frames] = owner.unwrap_or_default();
            next = address.saturating_add(whole);
            let size =
                pickle.number(requested.or(real_size)).filter(|&requested| requested > 0).unwrap_or(whole);
            match pickle.text(state) {
                Some(b"active_allocated") if size > 0 => {
                    let frames = frames.or(older_frames);
                    self.live.push(Entry {
                        action: Action::Alloc,
                        address,
                        size,
                        stream,
                        pool,
                        time: 0,
                        frames,
                    });
                }
                Some(b"active_pending_free" | b"active_awaiting_free") => {
                    _ = self.pending.insert(address, size)
                }
                _ => {}
            }
        }
        Ok(())
    }
}
