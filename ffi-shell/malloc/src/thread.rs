//! The calling thread's state, in the static TLS block.
//!
//! In a shared library, Rust's own thread-locals are reached through `__tls_get_addr`, which can call `malloc`.

use std::arch::{asm, global_asm};

use couloir::internal::{AddressHeap, NO_CACHE, ThreadState};

global_asm!(
    ".pushsection .tdata.couloir_malloc_thread, \"awT\", %progbits",
    ".balign {align}",
    ".globl couloir_malloc_thread",
    ".hidden couloir_malloc_thread",
    ".type couloir_malloc_thread, %object",
    ".size couloir_malloc_thread, {size}",
    "couloir_malloc_thread:",
    ".quad {no_cache}",
    ".zero {size} - 8",
    ".popsection",
    align = const align_of::<ThreadState>(),
    size = const size_of::<ThreadState>(),
    no_cache = sym NO_CACHE,
);

/// The heap, for the rest of one call on this thread.
#[inline(always)]
pub(crate) fn heap() -> AddressHeap<'static> {
    let state: *const ThreadState;
    // SAFETY: these are the ABI's sequences for the initial-exec model. The state starts as its type asks, and
    // lasts as long as the thread.
    unsafe {
        cfg_if::cfg_if! {
            if #[cfg(target_arch = "x86_64")] {
                asm!(
                    "mov {0}, qword ptr fs:[0]",
                    "add {0}, qword ptr [rip + couloir_malloc_thread@GOTTPOFF]",
                    out(reg) state,
                    options(pure, nomem, nostack),
                );
            } else if #[cfg(target_arch = "aarch64")] {
                asm!(
                    "mrs {0}, tpidr_el0",
                    "adrp {1}, :gottprel:couloir_malloc_thread",
                    "ldr {1}, [{1}, :gottprel_lo12:couloir_malloc_thread]",
                    "add {0}, {0}, {1}",
                    out(reg) state,
                    out(reg) _,
                    options(pure, nomem, nostack, preserves_flags),
                );
            } else {
                compile_error!("couloir-malloc needs x86-64 or aarch64");
            }
        }
        AddressHeap(&*state)
    }
}
