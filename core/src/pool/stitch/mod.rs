//! Stitching: making one block out of scattered idle pages, by mapping them again under fresh addresses.
//!
//! [`choose`] picks the pages under the lock, and [`views`] maps them. Whether to stitch at all is
//! [the policy's](super::slow::policy) decision, and a stitched block's records are in `state/stitched.rs`.

pub(crate) mod choose;
pub(crate) mod views;
