//! Linker settings of the shared library.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // The ABI only grows, so the name has no version. Drivers, exiting threads and `fork` call into the
        // library at any time, so `dlclose` must not unmap it.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcouloir_ffi.so,-z,nodelete");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
