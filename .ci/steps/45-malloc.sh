# The malloc library: glibc's rules, real programs, and that its benchmark runs.
source "$(dirname "$0")/../lib.sh"

apt_install g++ python3 redis-tools sqlite3 perl lua5.4 libjemalloc2 libtcmalloc-minimal4 libmimalloc-dev
apt_install "lib$(basename "$(realpath /usr/bin/python3)")-testsuite"
conda_env python-lints ruff mypy
cargo build --release --locked -p couloir-malloc
library=$TARGET/release/libcouloir_malloc.so

echo "--- the tests hold for glibc"
ffi-shell/malloc/tests/run.sh ""
echo "--- and for the library"
ffi-shell/malloc/tests/run.sh "$library"
ffi-shell/malloc/tests/programs.sh "$library"

echo "--- the benchmark"
lints=$TOOLS/python-lints/bin
"$lints/ruff" check benches/malloc
"$lints/ruff" format --check benches/malloc
"$lints/mypy" --strict --cache-dir "$TARGET/mypy" benches/malloc
/usr/bin/python3 benches/malloc/compare.py --library "$library" --rounds 1 --scale 0.02
