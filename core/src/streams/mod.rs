//! Stream order: which freed memory may be reused by whom, and when.
//!
//! A stream's time is counted in *epochs*. Recording a fence closes the open epoch, and the epoch has *passed* once
//! the host has seen that fence complete. A free leaves a *pending range* on exactly the freed addresses, with its
//! stream and the open epoch. Holes merge regardless of streams and keep their pending ranges in a list, so a merge
//! loses no fence and does not make old memory look new. A range that has passed is dropped when it is next met.
#![forbid(unsafe_code)]

mod names;
mod pending;
mod progress;
pub(crate) mod uses;

pub(crate) use pending::{PendingList, PendingRanges};
pub(crate) use progress::{StreamPoint, Streams};

/// A stream's place in a pool's table of them.
pub(crate) type StreamIndex = u16;

/// The index for work that is on no stream.
pub(crate) const NO_STREAM: StreamIndex = 0;
