//! Stream order: which freed memory may be reused by whom, and when.
//!
//! A stream's time is counted in *epochs*. Recording a fence closes the open epoch, and the epoch has *passed* once
//! the host has seen that fence complete. A free leaves a *pending range* on exactly the freed addresses, with its
//! stream and the open epoch. Holes merge regardless of streams and keep their pending ranges in a list, so a merge
//! loses no fence and does not make old memory look new. A range that has passed is dropped when it is next met.
#![forbid(unsafe_code)]

mod pending;
mod progress;
pub(crate) mod uses;

pub(crate) use pending::{PendingList, PendingRanges};
pub(crate) use progress::{NO_STREAM, StreamIndex, StreamPoint, Streams};
