//! The fences that have been recorded and not yet seen to pass.

use super::{StreamIndex, StreamPoint};
use crate::table::Table;
use crate::{Fence, Refusal, TableSource};

/// From this many on, a fence that can be recorded again later is not kept. A device has as few as 1,023 events for all
/// its users.
const PLENTY: usize = 128;

pub(crate) struct KeptFences(Table<(Fence, StreamPoint)>);

impl KeptFences {
    pub(crate) const fn new(source: &'static dyn TableSource) -> Self {
        Self(Table::new(source))
    }

    pub(crate) fn table_bytes(&self) -> u64 {
        self.0.bytes()
    }

    pub(crate) fn reserve(&mut self, streams: usize) -> Result<(), Refusal> {
        self.0.reserve_exact(streams.min(PLENTY))
    }

    pub(crate) fn are_plenty(&self) -> bool {
        self.0.len() >= PLENTY
    }

    /// Keeps the fence that ends at `point`, and returns whether there was room.
    pub(crate) fn keep(&mut self, fence: Fence, point: StreamPoint) -> bool {
        self.0.push((fence, point)).is_ok()
    }

    pub(crate) fn take_oldest(&mut self, stream: StreamIndex) -> Option<(Fence, StreamPoint)> {
        let (index, _) = self.epochs(stream).min_by_key(|&(_, epoch)| epoch)?;
        self.0.remove(index)
    }

    pub(crate) fn take_newest(&mut self, stream: StreamIndex) -> Option<(Fence, StreamPoint)> {
        let (index, _) = self.epochs(stream).max_by_key(|&(_, epoch)| epoch)?;
        self.0.remove(index)
    }

    /// The place and the epoch of each fence of `stream`.
    fn epochs(&self, stream: StreamIndex) -> impl Iterator<Item = (usize, u64)> {
        let of_stream = self.0.iter().enumerate().filter(move |(_, (_, point))| point.stream == stream);
        of_stream.map(|(index, (_, point))| (index, point.epoch))
    }
}
