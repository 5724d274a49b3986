# Everything that users build, with the oldest Rust that the workspace names.
source "$(dirname "$0")/../lib.sh"

conda_env oldest-rust --no-deps "rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)" \
    "rust-std-x86_64-unknown-linux-gnu=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)"
export PATH=$TOOLS/oldest-rust/bin:$PATH CARGO_TARGET_DIR=$TARGET/oldest-rust
rustc --version
cargo check --locked --quiet -p couloir-cli -p couloir-ffi
