//! A heap's settings in the environment. Nothing here allocates, and a global allocator has nobody to refuse: so a bad value is
//! said, and ignored.

use std::ffi::CStr;
use std::fmt::Display;
use std::ptr::NonNull;

use couloir_core::Refusal;

use crate::drivers::host::HostBackend;
use crate::os::complain;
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
    variable(c"COULOIR_LOG", |text| Ok::<_, &str>(text.eq_ignore_ascii_case("off") || text == "0"))
        == Some(true)
}

fn variable<T, E: Display>(name: &CStr, parse: impl FnOnce(&str) -> Result<T, E>) -> Option<T> {
    // SAFETY: the name is a C string, and so is a value. It is read at once, as any user of the environment does. The caller of a
    // setuid program must not be able to make its allocations fail.
    let value = unsafe {
        let value =
            NonNull::new(libc::getenv(name.as_ptr())).filter(|_| libc::getauxval(libc::AT_SECURE) == 0)?;
        CStr::from_ptr(value.as_ptr()).to_str().unwrap_or("?").trim()
    };
    let ignore =
        |reason: &E| complain(format_args!("{} is ignored: {reason}", name.to_str().unwrap_or_default()));
    (!value.is_empty()).then(|| parse(value).inspect_err(ignore).ok())?
}
