# The Python package: lints, then its tests and examples on the built wheel, from outside the checkout.
source "$(dirname "$0")/../lib.sh"

apt_install g++ binutils libjemalloc2 libtcmalloc-minimal4
torch_env 2.13
tools=$TOOLS/torch-2.13/bin package=$ROOT/ffi-shell/python examples=$ROOT/examples/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cd "$package"
"$tools/ruff" check --config pyproject.toml . "$ROOT/examples"
"$tools/ruff" format --check --config pyproject.toml . "$ROOT/examples"
"$tools/ruff" check "$ROOT/tests"
"$tools/ruff" format --check "$ROOT/tests"
"$tools/mypy" --cache-dir "$scratch/mypy" src setup.py make_bindings.py benchmarks "$ROOT"/examples/*/*.py

cd "$scratch"
"$tools/pip" wheel -q --no-deps "$package"
"$tools/python" -m venv --without-pip bare
"$tools/pip" --python bare install -q --no-index couloir-*.whl
env -i bare/bin/python -c 'import couloir; print(couloir.__version__, couloir.library_path(), couloir.get_limit())'

# This one also sees PyTorch and NumPy.
"$tools/python" -m venv --without-pip --system-site-packages full
"$tools/pip" --python full install -q --no-index couloir-*.whl
python=$scratch/full/bin/python

export COULOIR_CACHE_DIR=$scratch/shims
"$python" -m pytest -q -p no:cacheprovider "$package/tests"
for example in "$examples"/*.py; do "$python" "$example"; done
"$python" "$package/tests/numpy_suite.py" -q numpy._core.tests.test_item_selection numpy._core.tests.test_indexing
"$python" "$package/benchmarks/compare.py" --only pipeline --rounds 1 --scale 0.1
