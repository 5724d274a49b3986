# The pool on a driver that we did not write: Mesa's lavapipe, under Vulkan's validation layer.
source "$(dirname "$0")/../lib.sh"

conda_env vulkan 'mesa-lavapipe>=24.2' libvulkan-loader vulkan-validation-layers
export CARGO_TARGET_DIR=$TARGET/vulkan
cd examples/vulkan
# The workspace's versions, without a second lock file to keep in step.
cp ../../Cargo.lock .
cargo fmt --check
cargo clippy --quiet --all-targets -- -D warnings

vulkan=$TOOLS/vulkan drivers=("$TOOLS"/vulkan/share/vulkan/icd.d/lvp_icd.*.json)
runner="['env', 'LD_LIBRARY_PATH=$vulkan/lib', 'VK_DRIVER_FILES=${drivers[0]}', 'VK_LAYER_PATH=$vulkan/share/vulkan/explicit_layer.d']"
on_lavapipe() { cargo --quiet --config "target.'cfg(unix)'.runner = $runner" "$@"; }
replay() {
    output=$(on_lavapipe run -- "$@") || { echo "$output" && exit 1; }
    echo "$output"
    grep -q 'the validation layer was silent' <<<"$output"
}

on_lavapipe test
replay ../../benches/traces/*.csv.gz --limit 1.05
replay survivors.csv --peak 3MiB --limit 1.03 --compare
grep -q 'off  *no room' <<<"$output"
