//! Bookkeeping tables, which grow from a fallible source and never from the global allocator.

mod lent;
mod queue;
mod records;
mod source;
mod vector;

pub use lent::LentTables;
#[cfg(test)]
pub(crate) use lent::plenty;
pub(crate) use queue::Queue;
pub(crate) use records::{Id, NIL, Records, RecordsMut};
pub use source::TableSource;
pub(crate) use vector::Table;
