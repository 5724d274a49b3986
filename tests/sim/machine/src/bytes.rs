//! Sparse storage: memory is a list of runs, so a fill costs the same whatever its length.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::card::{Replica, put_words, take_words};

/// What memory holds before it is written. The driver does not zero it.
const UNWRITTEN: u64 = 0xA5A5_A5A5_A5A5_A5A5;

#[derive(Clone)]
enum Content {
    /// A little-endian word, repeated from the run's start.
    Word(u64),
    Bytes(Arc<[u8]>, usize),
}

#[derive(Clone)]
pub(crate) struct Run {
    pub(crate) len: u64,
    content: Content,
}

impl Run {
    pub(crate) fn repeat(word: u64, len: u64) -> Self {
        Self { len, content: Content::Word(word) }
    }

    pub(crate) fn of(bytes: &[u8]) -> Self {
        Self { len: bytes.len() as u64, content: Content::Bytes(bytes.into(), 0) }
    }

    pub(crate) fn slice(&self, start: u64, len: u64) -> Self {
        let content = match &self.content {
            Content::Word(word) => Content::Word(word.rotate_right(8 * (start % 8) as u32)),
            Content::Bytes(bytes, at) => Content::Bytes(bytes.clone(), at + start as usize),
        };
        Self { len, content }
    }

    /// Fills `out`, which is as long as the run.
    pub(crate) fn copy_to(&self, out: &mut [u8]) {
        match &self.content {
            Content::Word(word) => {
                let mut done = out.len().min(8);
                out[..done].copy_from_slice(&word.to_le_bytes()[..done]);
                while done < out.len() {
                    let more = done.min(out.len() - done);
                    out.copy_within(..more, done);
                    done += more;
                }
            }
            Content::Bytes(bytes, at) => out.copy_from_slice(&bytes[*at..at + out.len()]),
        }
    }

    /// Appends the change that writes this run at an offset: the offset, the length, and the word or the bytes.
    pub(crate) fn encode(&self, at: u64, changes: &mut Vec<u8>) {
        match &self.content {
            Content::Word(word) => put_words(changes, &[at, self.len, 0, *word]),
            Content::Bytes(bytes, start) => {
                put_words(changes, &[at, self.len, self.len, 0]);
                changes.extend_from_slice(&bytes[*start..][..self.len as usize]);
            }
        }
    }

    fn byte(&self, index: u64) -> u8 {
        match &self.content {
            Content::Word(word) => word.to_le_bytes()[(index % 8) as usize],
            Content::Bytes(bytes, at) => bytes[at + index as usize],
        }
    }

    /// The offset of the first byte that differs from `expected`, a repeated word.
    pub(crate) fn first_difference(&self, expected: &Run) -> Option<u64> {
        let period = if matches!(self.content, Content::Word(_)) { self.len.min(8) } else { self.len };
        (0..period).find(|&i| self.byte(i) != expected.byte(i))
    }
}

#[derive(Default)]
pub(crate) struct Sparse(BTreeMap<u64, Run>);

impl Replica for Sparse {
    fn apply(&mut self, mut changes: &[u8]) {
        while let Some([at, len, byte_count, word]) = take_words(&mut changes) {
            match changes.split_off(..byte_count as usize) {
                Some([]) => self.write(at, Run::repeat(word, len)),
                Some(bytes) => self.write(at, Run::of(bytes)),
                None => return,
            }
        }
    }

    fn snapshot(&self) -> Vec<u8> {
        let mut changes = Vec::new();
        self.0.iter().for_each(|(&at, run)| run.encode(at, &mut changes));
        changes
    }
}

impl Sparse {
    pub(crate) fn into_runs(self) -> impl Iterator<Item = (u64, Run)> {
        self.0.into_iter()
    }

    fn split_at(&mut self, at: u64) {
        let Some((&start, run)) = self.0.range_mut(..at).next_back() else { return };
        let kept = at - start;
        if run.len > kept {
            let tail = run.slice(kept, run.len - kept);
            run.len = kept;
            self.0.insert(at, tail);
        }
    }

    pub(crate) fn write(&mut self, at: u64, run: Run) {
        let end = at + run.len;
        self.split_at(at);
        self.split_at(end);
        while let Some((&covered, _)) = self.0.range(at..end).next() {
            self.0.remove(&covered);
        }
        self.0.insert(at, run);
    }

    pub(crate) fn read(&self, mut at: u64, len: u64, out: &mut Vec<Run>) {
        let end = at + len;
        let first = self.0.range(..=at).next_back().map_or(at, |(&start, _)| start);
        for (&start, run) in self.0.range(first..end) {
            if start > at {
                out.push(Run::repeat(UNWRITTEN, start - at));
                at = start;
            }
            let stop = end.min(start + run.len);
            if stop > at {
                out.push(run.slice(at - start, stop - at));
                at = stop;
            }
        }
        if at < end {
            out.push(Run::repeat(UNWRITTEN, end - at));
        }
    }
}
