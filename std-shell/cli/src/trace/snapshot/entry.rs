//! One entry of a snapshot's history.

use super::pickle::{Id, Pickle};

/// The pool of every block that is in no graph's pool and no `MemPool`.
pub(super) const DEFAULT_POOL: u64 = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Action {
    Alloc,
    /// A live block has its memory again. No file has this action: see [`super::sleep`].
    Wake,
    /// The program let go of a block.
    Free,
    /// The work queued on a freed block finished.
    Complete,
    /// The allocator took a segment or pages from the device.
    Reserve,
    Release,
    /// A request failed. The entry's address is the device's free bytes.
    OutOfMemory,
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) action: Action,
    pub(super) address: u64,
    pub(super) size: u64,
    pub(super) stream: u64,
    pub(super) pool: u64,
    /// In microseconds; 0 if the snapshot has no times.
    pub(super) time: u64,
    pub(super) frames: Option<Id>,
}

impl Entry {
    /// `None` for an entry that changes nothing here, such as an action that we do not know.
    pub(super) fn read(pickle: &Pickle, id: Id) -> Result<Option<Self>, String> {
        let keys = ["action", "addr", "size", "stream", "frames", "device_free", "pool_id", "time_us"];
        let [action, address, size, stream, frames, device_free, pool, time] = pickle.fields(id, keys);
        let action = match pickle.text(action).ok_or("it has no `action`")? {
            b"alloc" => Action::Alloc,
            b"free_requested" => Action::Free,
            b"free_completed" => Action::Complete,
            b"segment_alloc" | b"segment_map" => Action::Reserve,
            b"segment_free" | b"segment_unmap" => Action::Release,
            b"oom" => Action::OutOfMemory,
            _ => return Ok(None),
        };
        let address = match action {
            Action::OutOfMemory => pickle.number(device_free).unwrap_or(0),
            _ => required(pickle, address, "addr")?,
        };
        let (size, stream) = (required(pickle, size, "size")?, pickle.bits(stream).unwrap_or(0));
        let (pool, time) = (pool_number(pickle, pool), pickle.number(time).unwrap_or(0));
        Ok((size > 0).then_some(Self { action, address, size, stream, pool, time, frames }))
    }
}

pub(super) fn required(pickle: &Pickle, field: Option<Id>, key: &str) -> Result<u64, String> {
    pickle.number(field).ok_or_else(|| format!("`{key}` is missing, or is not a number from 0 to 2^64"))
}

/// PyTorch names a pool by two counters, of which one is 0.
pub(super) fn pool_number(pickle: &Pickle, pair: Option<Id>) -> u64 {
    let counters = pickle.list(pair).iter().map(|&id| pickle.bits(Some(id)).unwrap_or(0));
    counters.fold(DEFAULT_POOL, |number, counter| number.rotate_left(32) ^ counter)
}
