# The public surface: each feature alone and none, and the documentation.
source "$(dirname "$0")/../lib.sh"

alone() {
    local package=$1 feature
    shift
    for feature in "" "$@"; do
        echo "--- $package [$feature]"
        cargo clippy --locked --quiet -p "$package" --no-default-features --features "$feature" -- -D warnings
    done
}
alone couloir-core spin critical-section check
alone couloir acl gmem hccl check

RUSTDOCFLAGS="-D warnings" cargo doc --locked --quiet --no-deps -p couloir-core -p couloir
