//! The call stacks of a snapshot's requests.

use std::collections::HashMap;

use super::entry::{Action, Entry};
use super::pickle::{Id, Pickle};
use crate::trace::origins::{Frame, Origins};

/// What has been read so far, since a pickle shares its frames and its lists of them.
#[derive(Default)]
pub(super) struct Stacks {
    /// Each frame's number, and whether it is Python's.
    frames: HashMap<Id, Option<(u32, bool)>>,
    lists: HashMap<Id, u32>,
}

impl Stacks {
    pub(super) fn origin(&mut self, pickle: &Pickle, entry: &Entry, origins: &mut Origins) -> u32 {
        let (Action::Alloc | Action::Wake | Action::OutOfMemory, Some(list)) = (entry.action, entry.frames)
        else {
            return 0;
        };
        *self.lists.entry(list).or_insert_with(|| {
            let frame = |&id| *self.frames.entry(id).or_insert_with(|| read_frame(pickle, id, origins));
            let mut stack: Vec<(u32, bool)> = pickle.list(Some(list)).iter().filter_map(frame).collect();
            // The C++ frames between Python's are the same for nearly every tensor.
            if stack.iter().any(|&(_, is_python)| is_python) {
                stack.retain(|&(_, is_python)| is_python);
            }
            origins.stack(stack.into_iter().map(|(frame, _)| frame))
        })
    }
}

fn read_frame(pickle: &Pickle, id: Id, origins: &mut Origins) -> Option<(u32, bool)> {
    let [name, file, line] = pickle.fields(id, ["name", "filename", "line"]);
    let [name, file] = [name, file].map(|id| pickle.text(id).filter(|text| !text.is_empty()).unwrap_or(b"?"));
    let frame = origins.frame(Frame::new(name, file, pickle.number(line).unwrap_or(0)))?;
    Some((frame, file.ends_with(b".py") || file.starts_with(b"<")))
}
