# The libraries' tests, under AddressSanitizer and ThreadSanitizer. One that cannot run there says why:
# #[cfg_attr(sanitized, ignore = "...")].
source "$(dirname "$0")/../lib.sh"

export CARGO_TARGET_DIR=$TARGET/sanitized CARGO_PROFILE_DEV_OPT_LEVEL=1 COULOIR_SEEDS=30
tests=(test --locked --tests --no-fail-fast --target "$(rustc --print host-tuple)" -p couloir-core -p couloir -p couloir-ffi)
# Tests leak the buffers that they lend. The C tests look for the library's own leaks.
export ASAN_OPTIONS=detect_leaks=0
# The sanitizers learn that addresses are reused from libc's `mmap` and `munmap`, which rustix would bypass.
flags="--cfg sanitized --cfg rustix_use_libc -Zsanitizer"

RUSTFLAGS=$flags=address RUSTC_BOOTSTRAP=1 cargo "${tests[@]}"
RUSTFLAGS=$flags=thread cargo_build_std std "${tests[@]}"
