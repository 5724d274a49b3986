//! The build script of the three libraries. Instrumented functions refer to themselves; binding those
//! references at link time lets the harness hide a symbol without breaking the load.

fn main() {
    println!("cargo::rerun-if-changed=../link.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-Bsymbolic-functions");
}
