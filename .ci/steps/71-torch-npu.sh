# The wheel under the real torch_npu, vllm-ascend and SGLang, on the simulator.
source "$(dirname "$0")/../lib.sh"

apt_install g++
package=$ROOT/ffi-shell/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
tests/sim/install.sh "$scratch/sim"
mkdir "$scratch/traces"
cp benches/traces/mobilenet_edge.csv.gz "$scratch/traces"
cd "$scratch"

# check TORCH_RELEASE REQUIREMENT...
check() (
    release=$1 tools=$TOOLS/torch-$1/bin theirs=$TOOLS/ascend-$1
    shift
    torch_env "$release"
    compgen -G 'couloir-*.whl' >/dev/null || "$tools/pip" wheel -q --no-deps "$package"
    "$tools/python" -m venv --without-pip --system-site-packages "$release"
    "$tools/pip" --python "$release" install -q --no-index couloir-*.whl
    if [ "$(cat "$theirs/.requirements" 2>/dev/null)" != "$*" ]; then
        rm -rf "$theirs"
        "$tools/pip" install -q --no-deps --no-compile --only-binary :all: --root-user-action ignore --target "$theirs" "$@"
        # On Ascend vLLM is built without these, which need CUDA.
        find "$theirs/vllm" -name '*.so' -delete
        echo "$*" >"$theirs/.requirements"
    fi

    python=$scratch/$release/bin/python
    export PYTHONPATH=$theirs:$package/npu_tests COULOIR_CACHE_DIR=$scratch/shims
    # As in an image's build: the driver's libraries are not there yet, and nothing later may build the shim again.
    "$python" -m couloir build-shims torch_npu
    export LD_LIBRARY_PATH=$scratch/sim
    "$python" -m pytest -q -p no:cacheprovider --disable-warnings "$package/npu_tests"
    COULOIR_SIM_CARD=$scratch/card COULOIR_WITH=torch_npu "$python" "$ROOT/examples/torch_npu/trainer_and_engine.py"
    if compgen -G 'shims/torch_npu-*.so'; then echo "that shim was not built ahead" >&2 && exit 1; fi
    # The benchmarks need torch_npu's own allocator to raise OutOfMemoryError.
    [ "$release" = 2.9 ] && exit
    "$python" "$package/benchmarks/torch_npu_allocators.py" --traces traces --rounds 1
    # The emulation needs meta kernels for the collectives, which torch 2.10 lacks.
    [ "$release" = 2.10 ] || "$python" "$package/benchmarks/data_parallel.py" --steps 1
    "$python" "$package/benchmarks/sleep.py"
)

# What the newest vllm-ascend pins, and its last two final releases.
check 2.13 torch-npu==2.13.0 vllm-ascend==0.35.0rc1 vllm==0.35.0 sglang==1.0.1
check 2.10 torch-npu==2.10.0.post4 vllm-ascend==0.23.0 vllm==0.23.0 sglang==1.0.1
check 2.9 torch-npu==2.9.0 vllm-ascend==0.18.0 vllm==0.18.0 sglang==1.0.1

# torch_npu's wheel also has GraphEngine's headers, which the C++ port must work beside.
library=$(2.13/bin/python -c 'import couloir; print(couloir.library_path())')
"$ROOT/ffi-shell/tests/cpp/vendor/run.sh" "$TOOLS/ascend-2.13/torch_npu" "$library"
