//! The C API of couloir. `include/couloir.h` is generated from this crate, so the comments on public items are
//! written for C, and `preamble.h` holds the rules that all calls share.
#![no_std]
#![allow(non_camel_case_types, reason = "the types have their C names")]
#![allow(clippy::missing_safety_doc, reason = "the header's preamble is the contract of every call")]

#[cfg(not(target_os = "none"))]
extern crate std;

// Each group uses only those above it.
#[cfg(feature = "std")]
mod argument;
mod call;
mod errors;
#[cfg(feature = "std")]
mod handle;
#[cfg(feature = "std")]
pub mod last_error;
mod slices;
mod slots;
pub mod status;

#[cfg(feature = "std")]
pub mod config;
#[cfg(feature = "std")]
pub mod logging;
#[cfg(feature = "std")]
pub mod pool;

#[cfg(feature = "std")]
pub mod blocks;
#[cfg(feature = "std")]
pub mod streams;

#[cfg(feature = "std")]
pub mod sharing;

#[cfg(feature = "std")]
pub mod backend;
#[cfg(feature = "std")]
pub mod stats;
#[cfg(feature = "std")]
pub mod walk;

#[cfg(feature = "std")]
pub mod arena;

#[cfg(feature = "std")]
pub mod keyed;

#[cfg(feature = "std")]
pub mod record;

#[cfg(feature = "std")]
pub mod checks;

#[cfg(feature = "std")]
pub mod device;

#[cfg(feature = "std")]
pub mod ascend;

#[cfg(feature = "std")]
pub mod gmem;

#[cfg(feature = "std")]
pub mod manager;

pub mod inventory;

pub mod placer;

pub mod bare_pool;

/// cbindgen:ignore
#[cfg(feature = "python")]
pub mod python;

/// With no OS there is nothing to unwind with, so a broken invariant raises the CPU's fault.
#[cfg(target_os = "none")]
#[panic_handler]
fn trap(_: &core::panic::PanicInfo) -> ! {
    loop {
        #[cfg(any(target_arch = "arm", target_arch = "aarch64"))]
        // SAFETY: the instruction only raises an exception.
        unsafe {
            core::arch::asm!("udf #0");
        }
        core::hint::spin_loop();
    }
}
