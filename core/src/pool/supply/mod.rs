//! Getting memory from the backend, and giving it back.

pub(crate) mod host;
pub(crate) mod idle;

pub(crate) mod pages;

pub(crate) mod reclaim;

pub(crate) mod fill;
pub(crate) mod regions;
