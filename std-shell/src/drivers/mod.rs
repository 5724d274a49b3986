//! The built-in backends, and the traits that they implement.

mod interface;
mod vendor;

#[cfg(feature = "acl")]
pub(crate) mod acl;
pub(crate) mod host;

#[cfg(feature = "gmem")]
pub(crate) mod gmem;

pub(crate) use interface::{AnyDriver, Done, forward};
pub use interface::{Backup, Driver, Part};
#[cfg(feature = "acl")]
pub(crate) use interface::{fill_from_host, scan_from_host};
pub(crate) use vendor::{Location, Vendor};
