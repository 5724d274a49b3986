# The README's test command, then the tests that need recordings from real devices.
source "$(dirname "$0")/../lib.sh"

cargo test --workspace
cargo test -p couloir-core --features check --test heap
cargo test -p couloir --features check --test heap -- checked:: model
# They are other people's data, so they lie beside the checkout and not in it.
beside=$ROOT/../shared/traces/public
if [[ -v COULOIR_PUBLIC_TRACES || -d $beside ]]; then
    COULOIR_PUBLIC_TRACES=${COULOIR_PUBLIC_TRACES:-$beside} \
        cargo test --workspace --test cli -- --ignored --exact --skip recording::recording_process
else
    echo "NOT RUN: the tests against real devices. Set COULOIR_PUBLIC_TRACES to their folder." >&2
fi
