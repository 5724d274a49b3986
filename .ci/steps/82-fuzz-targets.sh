# The fuzz targets are a workspace of their own, so they are linted apart.
source "$(dirname "$0")/../lib.sh"

apt_install g++
cd fuzz
# The workspace's versions, without a second lock file to keep in step.
cp ../Cargo.lock .
cargo fmt --check
CARGO_TARGET_DIR=$TARGET/fuzz cargo clippy --quiet --all-targets -- -D warnings
