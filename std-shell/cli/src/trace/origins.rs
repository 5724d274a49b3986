//! Where blocks came from: call stacks, operators and tags, each kept once.

use indexmap::IndexSet;

use super::limits;

const NAME_CHARS: usize = 160;

/// One call in a stack, or a bare name such as an operator's. Its texts come from the file, and may hold anything.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    /// The function, operator or tag.
    pub name: String,
    /// Its file; empty for a bare name.
    pub file: String,
    /// The line in it.
    pub line: u64,
}

impl Frame {
    /// Its file's name and its line, such as `train.py:88`, unless it is a bare name.
    pub fn place(&self) -> Option<String> {
        let file = self.file.rsplit(['/', '\\']).next().filter(|_| !self.file.is_empty())?;
        Some(format!("{file}:{}", self.line))
    }

    pub(super) fn new(name: &[u8], file: &[u8], line: u64) -> Self {
        let file = String::from_utf8_lossy(file);
        // The end of a path says more than its start.
        let start = file.char_indices().rev().nth(NAME_CHARS - 1).map_or(0, |(index, _)| index);
        let name = String::from_utf8_lossy(name).chars().take(NAME_CHARS).collect();
        Self { name, file: file[start..].to_owned(), line }
    }

    /// Reads `train.py(88): forward`, as profilers write a Python call. Anything else is a bare name.
    pub(super) fn parse(text: &[u8]) -> Self {
        let call = || {
            let close = memchr::memmem::rfind(text, b"): ")?;
            let open = memchr::memrchr(b'(', &text[..close])?;
            let line = str::from_utf8(&text[open + 1..close]).ok()?.parse().ok()?;
            Some(Self::new(&text[close + 3..], &text[..open], line))
        };
        call().unwrap_or_else(|| Self::new(text, b"", 0))
    }
}

/// A trace's origins, by number. 0 stands for none.
#[derive(Debug, Default)]
pub struct Origins {
    frames: IndexSet<Frame>,
    stacks: IndexSet<Box<[u32]>>,
    /// Whether some were left out, past the limit.
    pub(super) is_full: bool,
}

impl Origins {
    /// How many of a stack's innermost frames are kept.
    pub(super) const DEPTH: usize = 24;

    /// An origin's frames, innermost first.
    pub fn frames(&self, origin: u32) -> impl Iterator<Item = &Frame> {
        let stack = origin.checked_sub(1).map(|index| &self.stacks[index as usize]);
        stack.into_iter().flatten().map(|&frame| &self.frames[frame as usize])
    }

    /// Whether they tell blocks apart, which the one name that a named pool gives to all its blocks does not.
    pub fn are_telling(&self) -> bool {
        self.stacks.len() > 1 || self.frames.iter().any(|frame| !frame.file.is_empty())
    }

    pub(super) fn mention(&self, package: &str) -> bool {
        self.frames.iter().any(|frame| frame.file.contains(package))
    }

    /// The number of a frame, for [`stack`](Self::stack).
    pub(super) fn frame(&mut self, frame: Frame) -> Option<u32> {
        intern(&mut self.frames, frame, &mut self.is_full)
    }

    /// The origin with these frames, innermost first.
    pub(super) fn stack(&mut self, frames: impl IntoIterator<Item = u32>) -> u32 {
        let frames: Box<[u32]> = frames.into_iter().take(Self::DEPTH).collect();
        if frames.is_empty() {
            return 0;
        }
        intern(&mut self.stacks, frames, &mut self.is_full).map_or(0, |index| index + 1)
    }

    /// The origin that is a bare name; none if that is empty.
    pub(super) fn named(&mut self, name: &[u8]) -> u32 {
        let frame = if name.is_empty() { None } else { self.frame(Frame::new(name, b"", 0)) };
        self.stack(frame)
    }
}

fn intern<T: Eq + std::hash::Hash>(set: &mut IndexSet<T>, value: T, is_full: &mut bool) -> Option<u32> {
    let index =
        if set.len() < limits::ORIGINS { Some(set.insert_full(value).0) } else { set.get_index_of(&value) };
    *is_full |= index.is_none();
    index.map(|index| index as u32)
}
