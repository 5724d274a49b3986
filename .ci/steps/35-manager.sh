# The model server on simulated devices, and an RDMA pool over UCX.
source "$(dirname "$0")/../lib.sh"

debug_build
libraries=$TARGET/sim
tests/sim/install.sh "$libraries"
for profile in 910b 310p; do
    echo "--- model_server on $profile"
    output=$(COULOIR_SIM_PROFILE=$profile COULOIR_ACL_LIB=$libraries/libascendcl.so COULOIR_HCCL_LIB=$libraries/libhccl.so \
        "$TARGET/debug/examples/model_server" 2>&1) || { echo "$output"; exit 1; }
    echo "$output"
    grep -q 'Acl backend' <<<"$output"
    if grep -q '^simulator:' <<<"$output"; then exit 1; fi
done

echo "--- ucx"
apt_install libucx-dev
export CARGO_TARGET_DIR=$TARGET/ucx
cd examples/ucx
# The workspace's versions, without a second lock file to keep in step.
cp ../../Cargo.lock .
cargo fmt --check
cargo clippy --quiet -- -D warnings
cargo run --quiet
