# The libraries' tests on Arm Linux with 64 KiB OS pages, which most Ascend hosts are, under QEMU.
# The program's tests take QEMU five minutes more: to run them too, pass `-p couloir-cli` to this script.
source "$(dirname "$0")/../lib.sh"

apt_install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
export CARGO_TARGET_DIR=$TARGET/aarch64
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -p 65536 -L /usr/aarch64-linux-gnu"
# Making a backtrace crashes QEMU, and so hides which test failed.
export RUST_BACKTRACE=0 COULOIR_SEEDS=30

cargo_for aarch64-unknown-linux-gnu std test --locked --tests --no-fail-fast \
    -p couloir-core -p couloir -p couloir-ffi "$@" -- --quiet
cargo_for aarch64-unknown-linux-gnu std build --locked -p couloir-malloc
library=$CARGO_TARGET_DIR/aarch64-unknown-linux-gnu/debug/libcouloir_malloc.so
aarch64-linux-gnu-gcc -D_GNU_SOURCE -fPIC -fno-builtin -w ffi-shell/malloc/tests/family.c -o "$CARGO_TARGET_DIR/family"
EXPECTED_MALLOC=$library $CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER -E "LD_PRELOAD=$library" "$CARGO_TARGET_DIR/family"
