//! The three numbers of a device: the process's own, its container's (logical), and the machine's (physical).

use super::api::Api;
use crate::{DriverError, DriverErrorKind};

/// A grant takes this number, where every other call takes the process's.
pub(super) fn logical_number(api: &Api, device: u32) -> Result<u32, DriverError> {
    let is_renumbered = || std::env::var_os("ASCEND_RT_VISIBLE_DEVICES").is_some();
    let mut logical = 0;
    match api.logical_device(device as i32, &mut logical) {
        Err(error) if error.kind == DriverErrorKind::Unsupported && !is_renumbered() => Ok(device),
        result => result.map(|()| logical as u32),
    }
}

/// How others may know a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Numbers {
    pub(crate) logical: u16,
    pub(crate) physical: u16,
}

impl Numbers {
    /// `None` if this release of ACL cannot tell.
    pub(super) fn of(api: &Api, device: u32) -> Result<Option<Self>, DriverError> {
        let mut physical = 0;
        // In spite of its name, the call takes the process's number.
        match api.physical_device(device as i32, &mut physical).and_then(|()| logical_number(api, device)) {
            Err(error) if error.kind == DriverErrorKind::Unsupported => Ok(None),
            logical => Ok(Some(Self { logical: logical? as u16, physical: physical as u16 })),
        }
    }
}
