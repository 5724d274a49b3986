//! The call stacks of a snapshot's allocations, each kept once.

use std::collections::HashMap;
use std::hash::Hash;

use super::pickle::{Id, Pickle};

const FRAMES_KEPT: usize = 24;
const NAME_CHARS: usize = 160;

/// One call in a stack. Its texts come from the file, and may hold anything.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    /// The function.
    pub name: String,
    /// Its file.
    pub file: String,
    /// The line in it.
    pub line: u64,
}

/// The stack of each allocation.
#[derive(Debug, Default)]
pub struct Stacks {
    frames: Vec<Frame>,
    stacks: Vec<Vec<u32>>,
    by_allocation: Vec<u32>,
}

impl Stacks {
    /// A number that allocations from the same stack share, if this one (counted from 0) has frames.
    pub fn of_allocation(&self, allocation: u64) -> Option<u32> {
        let stack = *self.by_allocation.get(usize::try_from(allocation).ok()?)?;
        (!self.stacks[stack as usize].is_empty()).then_some(stack)
    }

    /// A stack's frames, innermost first.
    pub fn frames(&self, stack: u32) -> impl Iterator<Item = &Frame> {
        self.stacks[stack as usize].iter().map(|&frame| &self.frames[frame as usize])
    }

    pub(super) fn mention(&self, package: &str) -> bool {
        self.frames.iter().any(|frame| frame.file.contains(package))
    }

    /// Reads the `frames` list of each allocation in turn.
    pub(super) fn read(pickle: &Pickle, lists: impl Iterator<Item = Option<Id>>) -> Self {
        let (mut frames, mut stacks) = (Interner::default(), Interner::default());
        let (mut frame_of, mut stack_of) = (HashMap::new(), HashMap::new());
        let mut read_stack = |list| {
            let mut stack: Vec<(u32, bool)> = (pickle.list(list).iter())
                .map(|&id| {
                    *frame_of.entry(id).or_insert_with(|| {
                        let frame = read_frame(pickle, id);
                        let is_python = frame.file.ends_with(".py") || frame.file.starts_with('<');
                        (frames.intern(frame), is_python)
                    })
                })
                .collect();
            // The C++ frames between Python's are the same for nearly every tensor.
            if stack.iter().any(|&(_, is_python)| is_python) {
                stack.retain(|&(_, is_python)| is_python);
            }
            stacks.intern(stack.iter().take(FRAMES_KEPT).map(|&(frame, _)| frame).collect())
        };
        let by_allocation =
            lists.map(|list| *stack_of.entry(list).or_insert_with(|| read_stack(list))).collect();
        Self { frames: frames.into_vec(), stacks: stacks.into_vec(), by_allocation }
    }
}

fn read_frame(pickle: &Pickle, id: Id) -> Frame {
    let [name, file, line] = pickle.fields(id, ["name", "filename", "line"]);
    let text = |id| String::from_utf8_lossy(pickle.text(id).unwrap_or(b"?"));
    let file = text(file);
    // The end of a path says more than its start.
    let start = file.char_indices().rev().nth(NAME_CHARS - 1).map_or(0, |(index, _)| index);
    Frame {
        name: text(name).chars().take(NAME_CHARS).collect(),
        file: file[start..].to_owned(),
        line: pickle.number(line).unwrap_or(0),
    }
}

struct Interner<T>(HashMap<T, u32>);

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T: Eq + Hash> Interner<T> {
    fn intern(&mut self, value: T) -> u32 {
        let next = self.0.len() as u32;
        *self.0.entry(value).or_insert(next)
    }

    fn into_vec(self) -> Vec<T> {
        let mut values: Vec<_> = self.0.into_iter().collect();
        values.sort_unstable_by_key(|&(_, index)| index);
        values.into_iter().map(|(value, _)| value).collect()
    }
}
