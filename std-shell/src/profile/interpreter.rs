//! Stacks of an interpreted language, whose native frames would name only the interpreter.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::OnceLock;

use foldhash::quality::FixedState;

use crate::os::lock::ForkLock;

/// Gives its argument the calling thread's frames, the innermost first, until that returns `false`.
pub(super) type WalkFrames = dyn Fn(&mut dyn FnMut(Line<&str>) -> bool) + Send + Sync;

static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();

/// A line of a program.
#[derive(Clone, Hash)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Line<Text> {
    pub function: Text,
    pub file: Text,
    pub number: u32,
}

struct Interpreter {
    walk: Box<WalkFrames>,
    /// By hash, which is what a stack has for a frame.
    lines: ForkLock<BTreeMap<usize, Line<Box<str>>>>,
}

/// From now on a thread that has frames of this kind is known by them. Only the first call counts.
///
/// Their names are kept by the global allocator, so that must not be a [`HostHeap`](crate::HostHeap).
pub fn set_interpreter(walk: Box<WalkFrames>) {
    let _ = INTERPRETER.set(Interpreter { walk, lines: ForkLock::default() });
}

/// Gives `push` the key of each of the calling thread's frames, until it returns `false`.
pub(super) fn trace(mut push: impl FnMut(usize) -> bool) {
    let Some(Interpreter { walk, lines }) = INTERPRETER.get() else { return };
    let mut lines = lines.lock();
    walk(&mut |line| {
        let key = FixedState::default().hash_one(&line) as usize;
        let Line { function, file, number } = line;
        lines.entry(key).or_insert_with(|| Line { function: function.into(), file: file.into(), number });
        push(key)
    });
}

pub(super) fn line(key: usize) -> Option<Line<Box<str>>> {
    INTERPRETER.get()?.lines.lock().get(&key).cloned()
}
