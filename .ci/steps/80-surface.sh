# The public surface: each feature alone and none, the documentation, and the listing of the Rust API.
# After a deliberate addition, run this step with UPDATE_API=1 and commit tests/api.
source "$(dirname "$0")/../lib.sh"

apt_install python3
alone() {
    local package=$1 feature
    shift
    for feature in "" "$@"; do
        echo "--- $package [$feature]"
        cargo clippy --locked --quiet -p "$package" --no-default-features --features "$feature" -- -D warnings
    done
}
alone couloir-core spin critical-section
alone couloir acl gmem hccl

RUSTDOCFLAGS="-D warnings" cargo doc --locked --quiet --no-deps -p couloir-core -p couloir
for crate in couloir_core couloir; do
    listing=$(python3 tests/api/list_api.py "$TARGET/doc/$crate")
    [ -z "${UPDATE_API:-}" ] || echo "$listing" >"tests/api/$crate.txt"
    echo "$listing" | diff -u "tests/api/$crate.txt" -
done
