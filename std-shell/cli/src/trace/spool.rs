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
}

impl Spool {
    pub(super) fn push(&mut self, event: Event) -> io::Result<()> {
        let head = |slot: u32, kind: u64| u64::from(slot) << 2 | kind;
        match event {
            Event::Alloc { slot, bytes, stream } => self.put([head(slot, 0), bytes, stream.into()]),
            Event::Free { slot } => self.put([head(slot, 1)]),
            Event::Use { slot, stream } => self.put([head(slot, 2), stream.into()]),
            Event::Step => self.put([head(0, 3)]),
        }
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

    fn put<const N: usize>(&mut self, numbers: [u64; N]) {
        for mut number in numbers {
            while number >= 0x80 {
                self.tail.push(number as u8 | 0x80);
                number >>= 7;
            }
            self.tail.push(number as u8);
        }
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
        let Spool { file, chunk_lengths, tail } = self.spool;
        self.chunk.clear();
        self.position = 0;
        if let (Some(file), Some(&length)) = (file, chunk_lengths.get(self.next_chunk)) {
            self.chunk.resize(length, 0);
            file.read_exact_at(&mut self.chunk, self.file_offset).inspect_err(|_| self.chunk.clear())?;
            self.file_offset += length as u64;
        } else if self.next_chunk == chunk_lengths.len() {
            self.chunk.extend_from_slice(tail);
        }
        self.next_chunk += 1;
        Ok(())
    }

    #[inline]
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

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.position == self.chunk.len() {
            if let Err(error) = self.refill() {
                return Some(Err(error));
            }
            self.chunk.first()?;
        }
        let head = self.number();
        let slot = (head >> 2) as u32;
        Some(Ok(match head & 3 {
            0 => Event::Alloc { slot, bytes: self.number(), stream: self.number() as u32 },
            1 => Event::Free { slot },
            2 => Event::Use { slot, stream: self.number() as u32 },
            _ => Event::Step,
        }))
    }
}
