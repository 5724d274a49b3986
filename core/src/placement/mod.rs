//! Placement: which addresses a block gets. Integer arithmetic over records that live outside the managed
//! ranges; it knows nothing of pages, streams or heaps.
//!
//! ```text
//!  by address   NIL ⇄ edge ⇄ block ⇄ hole ⇄ block ⇄ hole ⇄ edge ⇄ hole ⇄ block ⇄ NIL
//!                     └─────── one region ─────────────┘   └──── another ────┘
//!  by size      zone → bitmap of classes → class → hole ⇄ hole ⇄ hole
//!  by start     hash bucket → block → block           (blocks that are freed by address)
//!  by range     search tree over all nodes            (built when first asked for)
//! ```
//!
//! The hot operations are forced inline only on 64-bit targets: elsewhere code size matters more.
#![forbid(unsafe_code)]

mod address_index;
mod bins;
mod check;
mod editor;
mod node;
mod retired;
mod retirement;
mod search;
mod space;
mod tree;

pub(crate) use bins::class_of;
pub use node::Block;
pub(crate) use node::{Node, NodeData, Role, Zone};
pub(crate) use retired::CUTS_PER_RANGE;
pub(crate) use space::Space;
