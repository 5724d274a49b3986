//! What Python needs in order to fill in settings.

use core::ffi::c_char;
use core::mem::MaybeUninit;

use crate::argument;
use crate::call::{Failed, call_with_out};
use crate::config::couloir_config;
use crate::status::couloir_status;

/// Reads a size such as "24GiB", "1.5 GB", "512m" or "4096", as `COULOIR_LIMIT` is read. Every unit is a power of
/// 1,024.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn couloir_parse_size(
    text: *const c_char,
    size: Option<&mut MaybeUninit<u64>>,
) -> couloir_status {
    call_with_out(size, || {
        // SAFETY: the caller vouches for the string.
        couloir::parse_size(unsafe { argument::text(text, "text") }?).map_err(Failed::invalid)
    })
}

/// What `COULOIR_INIT` gives, for a caller that has no preprocessor.
#[unsafe(no_mangle)]
pub extern "C" fn couloir_default_config(config: Option<&mut MaybeUninit<couloir_config>>) -> couloir_status {
    call_with_out(config, || Ok(couloir_config::default()))
}
