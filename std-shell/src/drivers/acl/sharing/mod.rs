//! Card memory that several processes map.

pub(crate) mod exports;
pub(crate) mod imports;
pub(crate) mod message;
pub(crate) mod tickets;
