//! A heap's settings in the environment. Nothing here allocates, and a global allocator has nobody to refuse: so a bad value is
//! said, and ignored.

use std::ffi::CStr;
use std::fmt::Display;

use couloir_core::Refusal;

use crate::drivers::host::HostBackend;
use crate::os::{complain, trusted_variable};
use crate::{HostMemory, size::size_in};

/// Fills in what the program has not chosen.
pub(super) fn resolve(limit: Option<u64>, memory: HostMemory) -> (Option<u64>, HostMemory) {
    let huge_pages = memory.huge_pages.or_else(|| variable(c"COULOIR_HUGE_PAGES", str::parse));
    let usable_node = |text: &str| {
        let node = text.parse().map_err(|_| Refusal::BadConfig("expected the number of a node"))?;
        HostBackend::check_node(node).map(|()| node)
    };
    let node = memory.node.or_else(|| variable(c"COULOIR_NUMA_NODE", usable_node));
    (limit.or_else(|| variable(c"COULOIR_LIMIT", size_in)), HostMemory { huge_pages, node, ..memory })
}

pub(super) fn is_log_off() -> bool {
    variable(c"COULOIR_LOG", |name| Ok::<_, &str>(crate::logging::parse_level(name)))
        == Some(Some(log::LevelFilter::Off))
}

fn variable<T, E: Display>(name: &CStr, parse: impl FnOnce(&str) -> Result<T, E>) -> Option<T> {
    // SAFETY: it is read at once, as any user of the environment does.
    let value = unsafe { trusted_variable(name) }?.to_str().unwrap_or("?").trim();
    let ignore =
        |reason: &E| complain(format_args!("{} is ignored: {reason}", name.to_str().unwrap_or_default()));
    (!value.is_empty()).then(|| parse(value).inspect_err(ignore).ok())?
}
