//! Finding a stream's index from the backend's name for it: a hash table chained through the indices.

use super::{NO_STREAM, StreamIndex};
use crate::table::Table;
use crate::{Refusal, Stream, TableSource};

/// What an index stands for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Name {
    /// The work queued on this stream.
    Stream(Stream),
    /// The work, on any stream, that uses the blocks of this stream, or the blocks that have none.
    Owner(Option<Stream>),
}

impl Name {
    pub(crate) fn stream(self) -> Option<Stream> {
        match self {
            Self::Stream(stream) => Some(stream),
            Self::Owner(stream) => stream,
        }
    }
}

#[derive(Clone, Copy)]
struct Entry {
    name: Option<Name>,
    next: StreamIndex,
    /// The first index of the bucket that has this entry's number.
    bucket: StreamIndex,
}

pub(super) struct Names(Table<Entry>);

impl Names {
    pub(super) const fn new(source: &'static dyn TableSource) -> Self {
        Self(Table::new(source))
    }

    pub(super) fn table_bytes(&self) -> u64 {
        self.0.bytes()
    }

    /// Makes room for the indices below `len`.
    pub(super) fn cover(&mut self, len: usize) -> Result<(), Refusal> {
        let known = self.0.len();
        if len > known {
            self.0.extend_to(len, Entry { name: None, next: NO_STREAM, bucket: NO_STREAM })?;
            self.0.iter_mut().for_each(|entry| entry.bucket = NO_STREAM);
            (0..known).for_each(|index| {
                self.0[index].name.into_iter().for_each(|name| self.insert(name, index as _))
            });
        }
        Ok(())
    }

    pub(super) fn name(&self, stream: StreamIndex) -> Option<Name> {
        self.0.get(usize::from(stream))?.name
    }

    pub(super) fn find(&self, name: Name) -> Option<StreamIndex> {
        self.chain(name).find(|&stream| self.name(stream) == Some(name))
    }

    pub(super) fn insert(&mut self, name: Name, stream: StreamIndex) {
        let bucket = self.bucket(name);
        let next = core::mem::replace(&mut self.0[bucket].bucket, stream);
        let entry = &mut self.0[usize::from(stream)];
        (entry.name, entry.next) = (Some(name), next);
    }

    pub(super) fn remove(&mut self, stream: StreamIndex) {
        let Some(name) = self.0[usize::from(stream)].name.take() else { return };
        let (bucket, next) = (self.bucket(name), self.0[usize::from(stream)].next);
        let before = self.chain(name).take_while(|&other| other != stream).last();
        match before {
            Some(before) => self.0[usize::from(before)].next = next,
            None => self.0[bucket].bucket = next,
        }
    }

    fn bucket(&self, name: Name) -> usize {
        let key = name.stream().map_or(0, |stream| stream.handle ^ stream.context.rotate_left(32));
        let hash = key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        ((hash * self.0.len() as u64) >> 32) as usize
    }

    fn chain(&self, name: Name) -> impl Iterator<Item = StreamIndex> {
        let first = self.0.get(self.bucket(name)).map(|entry| entry.bucket);
        core::iter::successors(first, |&stream| Some(self.0[usize::from(stream)].next))
            .take_while(|&stream| stream != NO_STREAM)
    }
}
