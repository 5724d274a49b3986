//! The one layer between the drivers and all that hands out a device's memory: [`Pool::open`](crate::Pool::open),
//! `Ascend`, the manager and the C API. It chooses the driver, keeps the budgets and pools of each device, finds the
//! owner of an address, and tells pools of the streams that have been destroyed.

#[cfg(feature = "acl")]
mod acl;
mod budgets;
mod source;
mod table;
mod vendor;

pub(crate) use budgets::Devices;
pub(crate) use table::ByDevice;
pub(crate) use vendor::Location;
