# The README's test command, then the tests that need recordings from real devices.
source "$(dirname "$0")/../lib.sh"

cargo test --workspace
export COULOIR_PUBLIC_TRACES=${COULOIR_PUBLIC_TRACES:-$ROOT/../shared/traces/public}
cargo test --workspace --test cli -- --ignored --exact --skip recording::recording_process
