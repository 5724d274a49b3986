# Formatting and lints, on all targets.
source "$(dirname "$0")/../lib.sh"

cargo fmt --all --check
cargo clippy --workspace --all-targets --features couloir-ffi/python --locked -- -D warnings

apt_install python3
python3 tests/layers.py core/src std-shell/src std-shell/cli/src ffi-shell/src
