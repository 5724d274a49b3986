//! Linker settings of the shared library.

fn main() {
    // Its blocks outlive any `dlclose`. Its constructor runs first, so that its fork handlers are the innermost.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcouloir_malloc.so,-z,nodelete,-z,initfirst");
    println!("cargo::rerun-if-changed=build.rs");
}
