# The Python package: lints, then its tests and examples on the built wheel, from outside the checkout.
source "$(dirname "$0")/../lib.sh"

apt_install g++ binutils libjemalloc2 libtcmalloc-minimal4
conda_env torch python=3.11 pytorch-cpu 'torchvision=*=cpu*' pip pytest hypothesis ruff mypy
tools=$TOOLS/torch/bin package=$ROOT/ffi-shell/python examples=$ROOT/examples/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cd "$package"
"$tools/ruff" check --config pyproject.toml . "$examples"
"$tools/ruff" format --check --config pyproject.toml . "$examples"
"$tools/ruff" check "$ROOT/tests"
"$tools/ruff" format --check "$ROOT/tests"
"$tools/mypy" --cache-dir "$scratch/mypy" src setup.py benchmarks "$examples"

cd "$scratch"
"$tools/pip" wheel -q --no-deps "$package"
"$tools/python" -m venv --without-pip bare
"$tools/pip" --python bare install -q --no-index couloir-*.whl
env -i bare/bin/python -c 'import couloir; print(couloir.__version__, couloir.library_path(), couloir.get_limit())'

# This one also sees PyTorch and NumPy.
"$tools/python" -m venv --without-pip --system-site-packages full
"$tools/pip" --python full install -q --no-index couloir-*.whl
python=$scratch/full/bin/python

# The torch_npu that goes with this torch, for its headers and its list of symbols.
release=$("$python" -c 'from importlib.metadata import version; print(*version("torch").split(".")[:2], sep=".")')
export TORCH_NPU_DIR=$TOOLS/torch-npu-$release/torch_npu COULOIR_CACHE_DIR=$scratch/shims
[ -d "$TORCH_NPU_DIR" ] ||
    "$tools/pip" install -q --no-deps --no-compile --root-user-action ignore --target "${TORCH_NPU_DIR%/*}" \
        "torch-npu<=$release.99"

# The wheel also has GraphEngine's headers, which the C++ port must work beside.
"$ROOT/ffi-shell/tests/cpp/vendor/run.sh" "$TORCH_NPU_DIR" "$("$python" -c 'import couloir; print(couloir.library_path())')"

"$python" -m pytest -q -p no:cacheprovider "$package/tests"
for example in "$examples"/*.py; do "$python" "$example"; done
"$python" "$package/tests/numpy_suite.py" -q numpy._core.tests.test_item_selection numpy._core.tests.test_indexing
"$python" "$package/benchmarks/compare.py" --only pipeline --rounds 1 --scale 0.1
