//! What couloir needs from the operating system: locks that survive `fork`, a barrier, sleep and raw memory.

cfg_if::cfg_if! {
    if #[cfg(target_os = "linux")] {
        pub(crate) mod fork;
        pub(crate) mod limits;
        pub(crate) mod loader;
        pub(crate) mod lock;
        pub(crate) mod memory;
        pub(crate) mod threads;
    } else {
        compile_error!("couloir needs Linux; couloir-core builds anywhere");
    }
}
