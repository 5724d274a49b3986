//! Compiles the shader to SPIR-V.

use naga::valid::{Capabilities, ValidationFlags, Validator};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=src/pattern.wgsl");
    let module = naga::front::wgsl::parse_str(include_str!("src/pattern.wgsl"))?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::IMMEDIATES).validate(&module)?;
    let words = naga::back::spv::write_vec(&module, &info, &Default::default(), None)?;
    let bytes: Vec<u8> = words.into_iter().flat_map(u32::to_ne_bytes).collect();
    Ok(std::fs::write(std::env::var("OUT_DIR")? + "/pattern.spv", bytes)?)
}
