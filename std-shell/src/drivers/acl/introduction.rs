//! What the log says of a device when its first pool opens.

use log::Level;

use super::card::Card;
use super::runtime::Runtime;
use crate::logging::{is_enabled, say};
use crate::{Config, DriverError, format_size};

/// `paging` is the device's page size, or why it has no virtual memory.
pub(super) fn log(
    runtime: Runtime,
    device: &'static Card,
    paging: &Result<u64, DriverError>,
    config: &Config,
) {
    if let Err(why) = paging {
        say!(
            Warn,
            "device {} has no virtual memory, so it uses segments and does not stitch: {why}",
            device.id
        );
    }
    if !is_enabled(Level::Info) {
        return;
    }
    let stitching = match device.aliasing.get() {
        _ if paging.is_err() => "off",
        _ if config.stitch == Some(false) => "off by its setting",
        Some(Ok(())) => "on",
        Some(Err(_)) => "off",
        None => "not tried yet",
    };
    let can_share = !device.api.missing.contains(&"aclrtIpcMemGetExportKey");
    let can_capture = !device.api.missing.contains(&"aclmdlRICaptureBegin");
    let switch = |is_on| if is_on { "on" } else { "off" };
    let unknown = || "unknown".to_owned();
    let memory =
        device.memory_info().map(|it| format!("{} free of {}", format_size(it.free), format_size(it.total)));
    say!(
        Info,
        "device {}: couloir {}, chip {}, ACL {}, memory {}, limit {}; virtual memory {}, stitching {stitching}, graphs {}, \
         sharing {}",
        device.id,
        env!("CARGO_PKG_VERSION"),
        runtime.chip().unwrap_or_else(unknown),
        runtime.version().map_or_else(unknown, |[x, y, z]| format!("{x}.{y}.{z}")),
        memory.unwrap_or_else(|_| unknown()),
        device.budget.limit().map_or("none".to_owned(), format_size),
        switch(paging.is_ok()),
        switch(can_capture),
        switch(can_share),
    );
}
