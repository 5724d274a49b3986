//! Stream order: which freed memory may be reused by whom, and when.
//!
//! Each stream has a *lane*, whose time is counted in *epochs*: recording a fence closes the open epoch, and
//! seeing that fence pass passes it. A free leaves a *mark* on exactly the freed addresses, stamped with its lane
//! and the open epoch. Holes merge regardless of streams and keep their marks in a list, so a merge loses no
//! fence and does not make old memory look young. Marks that have passed are dropped when they are next met.
#![forbid(unsafe_code)]

mod lanes;
mod marks;

pub(crate) use lanes::{Lanes, NO_STREAM, Slot, Stamp};
pub(crate) use marks::{MarkList, Timeline};
