//! The one layer between the drivers and all that hands out a device's memory: [`Pool::open`](crate::Pool::open),
//! `Ascend`, the manager and the frameworks.

mod device;
mod table;

mod choice;

mod set;

pub(crate) use choice::Choice;
pub use device::Device;
pub(crate) use set::Devices;
pub(crate) use table::ByDevice;
