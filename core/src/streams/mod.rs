//! Stream order: which freed memory may be reused by whom, and when.
//!
//! A stream's time is counted in *epochs*. Recording a fence closes the open epoch, and the epoch has *passed* once
//! the host has seen that fence complete. A free leaves a *pending range* on exactly the freed addresses, with its
//! stream and the open epoch. Holes merge regardless of streams and keep their pending ranges in a list, so a merge
//! loses no fence and does not make old memory look new. A range that has passed is dropped when it is next met.
//!
//! Where a block may have been used on streams that the pool was not told of, its free is counted on an
//! [owner](Name::Owner) instead. An owner has epochs like a stream, but no fence ends them: they pass only with a *grace
//! period*, a wait for all the work of the device.
#![forbid(unsafe_code)]

mod kept_fences;
mod names;
mod pending;
mod progress;
pub(crate) mod uses;

pub(crate) use kept_fences::KeptFences;
pub(crate) use names::Name;
pub(crate) use pending::{PendingList, PendingRanges};
pub(crate) use progress::{StreamPoint, Streams};

/// A stream's place in a pool's table of them.
pub(crate) type StreamIndex = u16;

/// The index for work that is on no stream.
pub(crate) const NO_STREAM: StreamIndex = 0;
