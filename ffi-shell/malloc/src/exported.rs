//! Calling through the symbol table, where the program's own function or an earlier allocator's comes before ours.
//!
//! glibc defines its rarer calls in terms of the common ones, so other allocators leave them out. Ours are then used beside
//! another's `malloc`, and must do the same.

/// The body of a naked function that jumps to the one with this name.
macro_rules! jump {
    ($target:literal) => {
        cfg_if::cfg_if! {
            if #[cfg(target_arch = "x86_64")] {
                std::arch::naked_asm!(concat!("jmp qword ptr [rip + ", $target, "@GOTPCREL]"))
            } else {
                std::arch::naked_asm!(concat!("b ", $target))
            }
        }
    };
}

/// Exports names that only jump to another.
macro_rules! forward {
    ($($target:literal: $($name:ident)*;)*) => {
        $($(#[unsafe(naked)]
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name() {
            $crate::exported::jump! { $target }
        })*)*
    };
}

pub(crate) use {forward, jump};

#[unsafe(naked)]
pub(crate) unsafe extern "C" fn realloc(block: *mut u8, size: usize) -> *mut u8 {
    jump! { "realloc" }
}

#[unsafe(naked)]
pub(crate) extern "C" fn memalign(align: usize, size: usize) -> *mut u8 {
    jump! { "memalign" }
}
