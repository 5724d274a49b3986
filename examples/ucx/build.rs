//! Builds the C side, and links UCX.

fn main() {
    cc::Build::new().file("src/link.c").warnings_into_errors(true).compile("link");
    println!("cargo::rerun-if-changed=src/link.c");
    println!("cargo::rustc-link-lib=ucp");
}
