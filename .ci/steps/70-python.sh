# The Python package: lints, then its tests and examples on the built wheel, from outside the checkout.
source "$(dirname "$0")/../lib.sh"

apt_install g++ binutils libjemalloc2 libtcmalloc-minimal4
torch_env 2.13
pprof_tool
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
# Each release has its own frames, and its own moment to count threads at a fork.
for release in 3.10 3.12 3.13 3.14; do
    conda_env "python-$release" "python=$release" numpy pytest
    "$TOOLS/python-$release/bin/python" -m venv --without-pip --system-site-packages "$release"
    "$tools/pip" --python "$release" install -q --no-index couloir-*.whl
    "$release/bin/python" -m pytest -q -p no:cacheprovider -k 'not torch' "$package"/tests/test_{checks,fork,profile}.py
done
for example in "$examples"/*.py; do "$python" "$example"; done
"$python" "$package/tests/numpy_suite.py" -q numpy._core.tests.test_item_selection numpy._core.tests.test_indexing
COULOIR_CHECK=1 "$python" "$package/tests/numpy_suite.py" -q numpy._core.tests.test_item_selection numpy._core.tests.test_indexing
"$python" "$package/benchmarks/checks.py" --only pipeline --rounds 1 --scale 0.1
"$python" "$package/benchmarks/compare.py" --only pipeline --rounds 1 --scale 0.1
