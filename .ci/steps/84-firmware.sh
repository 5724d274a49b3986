# The core with no OS: it builds for two more bare targets, and runs on a Cortex-M4 under QEMU.
source "$(dirname "$0")/../lib.sh"

apt_install qemu-system-arm binutils
export CARGO_TARGET_DIR=$TARGET/firmware

for target in aarch64-unknown-none thumbv6m-none-eabi; do
    CARGO_PROFILE_DEV_OPT_LEVEL=0 cargo_for "$target" core build --locked -p couloir-core
done

cd examples/firmware
board=thumbv7em-none-eabihf
cargo fmt --check
cargo_for $board core,alloc clippy --locked --release -- -D warnings
for program in agent recovery bounds limits placer_size heap_size; do
    cargo_for $board core,alloc run --locked --quiet --release --bin $program
done

code_bytes() {
    size -A "$CARGO_TARGET_DIR/$board/release/$1" | awk '/^\.(text|rodata) / { sum += $2 } END { print sum }'
}
for program in agent recovery heap_size placer_size; do
    echo "$program: $(code_bytes $program) bytes of code and constants"
done
[ "$(code_bytes placer_size)" -le 6144 ]
