//! Stacks of an interpreted language, whose native frames would name only the interpreter.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::OnceLock;

use foldhash::quality::FixedState;

use crate::os::lock::ForkLock;

/// Gives its argument the calling thread's frames, the innermost first, until that returns `false`.
pub(super) type WalkFrames = dyn Fn(&mut dyn FnMut(Frame) -> bool) + Send + Sync;

/// A program can compile new code for ever. Further lines have no names.
const MOST_LINES: usize = 200_000;

static INTERPRETER: OnceLock<Interpreter> = OnceLock::new();

/// A call that is under way.
pub struct Frame<'a> {
    /// Its name.
    pub function: &'a str,
    /// The path of its source.
    pub file: &'a str,
    /// The address of the instruction that it has reached.
    pub instruction: usize,
    /// Finds that instruction's line, which is slow, and so is done once.
    pub line: &'a dyn Fn() -> u32,
}

#[derive(Clone)]
pub(crate) struct Line {
    pub(crate) function: Box<str>,
    pub(crate) file: Box<str>,
    pub(crate) number: u32,
}

struct Interpreter {
    walk: Box<WalkFrames>,
    /// By hash, which is what a stack has for a frame.
    lines: ForkLock<HashMap<usize, Line, FixedState>>,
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
    walk(&mut |Frame { function, file, instruction, line }| {
        // Other code can come to have the same address.
        let key = FixedState::default().hash_one((function, file, instruction)) as usize;
        if lines.len() < MOST_LINES {
            lines.entry(key).or_insert_with(|| Line {
                function: function.into(),
                file: file.into(),
                number: line(),
            });
        }
        push(key)
    });
}

pub(crate) fn line(key: usize) -> Option<Line> {
    INTERPRETER.get()?.lines.lock().get(&key).cloned()
}
