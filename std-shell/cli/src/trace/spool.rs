//! Checked events in about five bytes each: in memory while they are few, then in an unnamed file.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use super::Event;

const CHUNK_BYTES: usize = 1 << 20;

/// Chunks of whole events. The last stays in memory.
#[derive(Debug, Default)]
pub(super) struct Spool {
    file: Option<File>,
    chunk_lengths: Vec<usize>,
    tail: Vec<u8>,
    /// Events that were added out of turn.
    insertion: Option<(Position, Vec<u8>)>,
}

/// A place between two events.
#[derive(Clone, Copy, Debug)]
pub(super) struct Position {
    chunk: usize,
    offset: usize,
}

fn encode(event: Event, bytes: &mut Vec<u8>) {
    let head = |number: u32, kind: u64| u64::from(number) << 3 | kind;
    let mut put = |numbers: &[u64]| {
        for mut number in numbers.iter().copied() {
            while number >= 0x80 {
                bytes.push(number as u8 | 0x80);
                number >>= 7;
            }
            bytes.push(number as u8);
        }
    };
    match event {
        Event::Alloc { slot, bytes, stream: 0, align_log: 0, set: 0, origin: 0 } => {
            put(&[head(slot, 0), bytes])
        }
        Event::Free { slot } => put(&[head(slot, 1)]),
        Event::Alloc { slot, bytes, stream, align_log, set, origin } => put(&[
            head(slot, 2),
            bytes,
            stream.into(),
            u64::from(set) << 6 | u64::from(align_log),
            origin.into(),
        ]),
        Event::Use { slot, stream } => put(&[head(slot, 3), stream.into()]),
        Event::Withdraw { slot, stream } => put(&[head(slot, 4), stream.into()]),
        Event::Release { set } => put(&[head(set.into(), 5)]),
        Event::Step => put(&[head(0, 6)]),
    }
}

impl Spool {
    pub(super) fn push(&mut self, event: Event) -> io::Result<()> {
        encode(event, &mut self.tail);
        if self.tail.len() >= CHUNK_BYTES {
            let file = match &mut self.file {
                Some(file) => file,
                none => none.insert(tempfile::tempfile()?),
            };
            file.write_all(&self.tail)?;
            self.chunk_lengths.push(self.tail.len());
            self.tail.clear();
        }
        Ok(())
    }

    /// Where the next event will go.
    pub(super) fn position(&self) -> Position {
        Position { chunk: self.chunk_lengths.len(), offset: self.tail.len() }
    }

    /// Adds events at an earlier position, in place of any that were added so before.
    pub(super) fn insert(&mut self, position: Position, events: impl IntoIterator<Item = Event>) {
        let mut bytes = Vec::new();
        events.into_iter().for_each(|event| encode(event, &mut bytes));
        self.insertion = Some((position, bytes));
    }

    pub(super) fn events(&self) -> Events<'_> {
        Events { spool: self, next_chunk: 0, file_offset: 0, chunk: Vec::new(), position: 0 }
    }
}

/// One pass over the events of a trace.
#[derive(Debug)]
pub struct Events<'a> {
    spool: &'a Spool,
    next_chunk: usize,
    file_offset: u64,
    chunk: Vec<u8>,
    position: usize,
}

impl Events<'_> {
    /// Loads the next chunk, which is empty after the last.
    #[cold]
    fn refill(&mut self) -> io::Result<()> {
        let Spool { file, chunk_lengths, tail, insertion } = self.spool;
        self.chunk.clear();
        self.position = 0;
        if let (Some(file), Some(&length)) = (file, chunk_lengths.get(self.next_chunk)) {
            self.chunk.resize(length, 0);
            file.read_exact_at(&mut self.chunk, self.file_offset).inspect_err(|_| self.chunk.clear())?;
            self.file_offset += length as u64;
        } else if self.next_chunk == chunk_lengths.len() {
            self.chunk.extend_from_slice(tail);
        }
        if let Some((Position { offset, .. }, bytes)) =
            insertion.as_ref().filter(|(at, _)| at.chunk == self.next_chunk)
        {
            self.chunk.splice(offset..offset, bytes.iter().copied());
        }
        self.next_chunk += 1;
        Ok(())
    }

    #[inline(always)]
    fn number(&mut self) -> u64 {
        let (mut number, mut shift) = (0, 0);
        loop {
            let byte = self.chunk[self.position];
            self.position += 1;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return number;
            }
            shift += 7;
        }
    }
}

impl Iterator for Events<'_> {
    type Item = io::Result<Event>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.position == self.chunk.len() {
            if let Err(error) = self.refill() {
                return Some(Err(error));
            }
            self.chunk.first()?;
        }
        let head = self.number();
        let slot = (head >> 3) as u32;
        Some(Ok(match head & 7 {
            0 => Event::alloc(slot, self.number(), 0),
            1 => Event::Free { slot },
            2 => {
                let (bytes, stream, place) = (self.number(), self.number() as u32, self.number());
                let (align_log, set) = (place as u8 & 63, (place >> 6) as u16);
                Event::Alloc { slot, bytes, stream, align_log, set, origin: self.number() as u32 }
            }
            3 => Event::Use { slot, stream: self.number() as u32 },
            4 => Event::Withdraw { slot, stream: self.number() as u32 },
            5 => Event::Release { set: slot as u16 },
            _ => Event::Step,
        }))
    }
}
