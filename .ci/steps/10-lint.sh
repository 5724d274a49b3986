# Formatting and lints, on all targets.
source "$(dirname "$0")/../lib.sh"

cargo fmt --all --check
cargo clippy --workspace --all-targets --locked -- -D warnings
