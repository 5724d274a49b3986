# The fuzz targets are a workspace of their own, so they are linted apart.
source "$(dirname "$0")/../lib.sh"

cd fuzz
# The workspace's versions, without a second lock file to keep in step.
cp ../Cargo.lock .
cargo fmt --check
# Nothing is linked, so libFuzzer need not be built.
CUSTOM_LIBFUZZER_PATH=$TARGET/libfuzzer.a CARGO_TARGET_DIR=$TARGET cargo clippy --quiet --all-targets -- -D warnings
