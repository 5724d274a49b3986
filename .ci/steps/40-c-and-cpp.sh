# The C and C++ API as a user gets it: installed, found by pkg-config and CMake, and on bare metal.
source "$(dirname "$0")/../lib.sh"

apt_install g++ make cmake pkg-config binutils gcc-aarch64-linux-gnu qemu-user
cargo_tool cbindgen 0.29.4
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
strict=(-Wall -Wextra -Werror -pedantic)

echo "--- the header and the exported symbols have not drifted"
ffi-shell/generate-header.sh | diff -u ffi-shell/include/couloir.h -
ffi-shell/generate-header.sh --python | diff -u ffi-shell/python/src/couloir/shims/couloir_python.h -
ffi-shell/install.sh --prefix "$work/prefix"
exported() { nm --defined-only "$@" | awk 'NF == 3 { print $3 }' | LC_ALL=C sort; }
exported --dynamic "$work/prefix/lib/libcouloir_ffi.so" | diff -u ffi-shell/symbols.txt -
exported --extern-only "$work/prefix/lib/libcouloir_ffi.a" | diff -u ffi-shell/symbols.txt -
sed -n 's/^[a-z][^(]*\b\(couloir_[a-z_]*\)(.*/\1/p' ffi-shell/include/couloir.h | LC_ALL=C sort | diff -u ffi-shell/symbols.txt -

echo "--- an aclrtStream does not pass for a couloir_stream"
compiles_with() {
    echo "#include <couloir.h>
int use(couloir_pool pool, void *addr, $1 stream) { return couloir_pool_use_on(pool, addr, stream); }" |
        cc -std=c99 -fsyntax-only -Iffi-shell/include -xc - 2>/dev/null
}
compiles_with 'couloir_stream *'
if compiles_with 'void *'; then exit 1; fi

echo "--- programs outside the checkout"
cp -r examples/c examples/cpp "$work"
(
    cd "$work"
    export PKG_CONFIG_PATH=$work/prefix/lib/pkgconfig
    cc -std=c99 "${strict[@]}" c/pool.c $(pkg-config --cflags --libs couloir) -o shared
    LD_LIBRARY_PATH=prefix/lib ./shared
    cc -std=c99 "${strict[@]}" c/pool.c $(pkg-config --static --cflags --libs couloir | sed 's/-lcouloir_ffi/-l:libcouloir_ffi.a/') -o static
    ./static
    cmake -S cpp -B build -DCMAKE_PREFIX_PATH="$work/prefix" -DCMAKE_CXX_FLAGS="${strict[*]}" >/dev/null
    cmake --build build >/dev/null
    build/containers
    build/graph_engine
)

tests/sim/install.sh "$work/sim"
ffi-shell/tests/run.sh "$work/prefix/lib" "$work/sim"

echo "--- bare metal"
cargo_for aarch64-unknown-none core rustc --locked --release -p couloir-ffi --no-default-features --crate-type staticlib -- -D warnings
for test in placer bare_pool; do
    aarch64-linux-gnu-gcc -std=c11 "${strict[@]}" -O1 -ffreestanding -nostdlib -static -Wl,--gc-sections -DCOULOIR_NO_STD \
        -Iffi-shell/include ffi-shell/tests/c/{start-aarch64.S,"$test.c"} \
        "$TARGET/aarch64-unknown-none/release/libcouloir_ffi.a" -o "$work/$test"
    qemu-aarch64 "$work/$test"
    size "$work/$test"
done
