//! Its presence gives the crate an `OUT_DIR`, from which the harness finds the libraries that cargo built.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
}
