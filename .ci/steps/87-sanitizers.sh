# The libraries' tests under AddressSanitizer and ThreadSanitizer.
source "$(dirname "$0")/../lib.sh"

host=$(rustc --print host-tuple)
tests=(test --locked --tests --no-fail-fast --target "$host" -p couloir-core -p couloir -p couloir-ffi)
export CARGO_PROFILE_DEV_DEBUG=false COULOIR_SEEDS=30
# The sanitizers learn that addresses are reused from libc's `mmap` and `munmap`, which rustix would bypass.
flags="--cfg rustix_use_libc -Zsanitizer"

CARGO_TARGET_DIR=$TARGET/address RUSTFLAGS=$flags=address RUSTC_BOOTSTRAP=1 cargo "${tests[@]}" -- --quiet
CARGO_TARGET_DIR=$TARGET/thread RUSTFLAGS=$flags=thread cargo_build_std std "${tests[@]}" -- --quiet
