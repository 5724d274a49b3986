//! Pools by device, and the owner of an address among them.

use std::sync::OnceLock;

use couloir_core::Refusal;

use crate::{Error, Result};

#[cold]
pub(super) fn no_such_device(device: u32, count: u32) -> Error {
    Error::NoSuchDevice { device, count }
}

/// The same number of entries for each device. Each is opened on first use, and then read without a lock.
pub(crate) struct ByDevice<T>(Box<[Box<[OnceLock<T>]>]>);

impl<T> ByDevice<T> {
    pub(super) fn new(devices: u32, per_device: usize) -> Self {
        Self((0..devices).map(|_| (0..per_device).map(|_| OnceLock::new()).collect()).collect())
    }

    #[inline]
    pub(crate) fn entries(&self, device: u32) -> Result<&[OnceLock<T>]> {
        self.0
            .get(device as usize)
            .map(|entries| &**entries)
            .ok_or_else(|| no_such_device(device, self.0.len() as u32))
    }

    /// The open entries of `device`.
    pub(crate) fn on(&self, device: u32) -> impl Iterator<Item = &T> {
        self.0.get(device as usize).into_iter().flatten().filter_map(OnceLock::get)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().flatten().filter_map(OnceLock::get)
    }

    /// Calls `act` on each device, `likely` first, until it answers that one of its pools owns `addr`.
    pub(crate) fn find_owner<R>(
        &self,
        addr: u64,
        likely: u32,
        act: impl FnMut(u32) -> Option<Result<R>>,
    ) -> Result<R> {
        let others = (0..self.0.len() as u32).filter(|&device| device != likely);
        std::iter::once(likely)
            .chain(others)
            .find_map(act)
            .unwrap_or(Err(Refusal::ForeignAddress(addr).into()))
    }
}
