# The threaded tests of the libraries, under AddressSanitizer and ThreadSanitizer.
source "$(dirname "$0")/../lib.sh"

export CARGO_TARGET_DIR=$TARGET/sanitized CARGO_PROFILE_DEV_OPT_LEVEL=0
tests=(test --locked --tests --no-fail-fast --target "$(rustc --print host-tuple)" -p couloir-core -p couloir -p couloir-ffi)
threaded=(thread handles:: random_programs_end users_that_come hold_up holds_up calls_back workspaces pile_up a_heap_over)
# Tests leak the buffers that they lend. The C tests look for the library's own leaks.
export ASAN_OPTIONS=detect_leaks=0
# The sanitizers learn that addresses are reused from libc's `mmap` and `munmap`, which rustix would bypass.
flags="--cfg rustix_use_libc -Zsanitizer"

RUSTFLAGS=$flags=address RUSTC_BOOTSTRAP=1 cargo "${tests[@]}" -- "${threaded[@]}"
RUSTFLAGS=$flags=thread cargo_build_std std "${tests[@]}" -- "${threaded[@]}"
