//! Looking for memory bugs in the code that uses a pool's blocks.
//!
//! One rule shapes all of it: a check must never change what a right program does. So poison is written only where and
//! when the program's own next write would be allowed, no stream is made to wait, and memory with poison on its way goes
//! to nobody until that has landed.

// Each module uses only those above it.
mod zones;

mod landing;

mod quarantine;

mod sample;

mod allocate;
mod calls;

pub(super) use allocate::{allocate, grow};
pub(super) use calls::{
    drain, finish, give_up_all, give_way, make_way_for_capture, note_operator, obey_limit, restore_zones,
    story_of, sweep, tend, wait_for_stream,
};

pub(super) use sample::stories as sample_stories;
