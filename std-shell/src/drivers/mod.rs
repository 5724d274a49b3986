//! The built-in backends.

#[cfg(feature = "acl")]
pub(crate) mod acl;
#[cfg(feature = "gmem")]
pub(crate) mod gmem;
pub(crate) mod host;
