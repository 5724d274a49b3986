#!/usr/bin/env bash
# Builds and installs the C library and the malloc, with the headers, a pkg-config file and a CMake package.
set -euo pipefail

usage="usage: $0 [--prefix DIR] [--profile release|dev]
The prefix is /usr/local unless it is given. DESTDIR, if set, is put in front of it."
prefix=/usr/local profile=release
while (($#)); do
    case $1 in
    --prefix=* | --profile=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
    --prefix) prefix=${2:?$usage} && shift 2 ;;
    --profile) profile=${2:?$usage} && shift 2 ;;
    -h | --help) echo "$usage" && exit ;;
    *) echo "$usage" >&2 && exit 2 ;;
    esac
done
root=$(realpath -m -- "${DESTDIR:-}$(realpath -ms -- "$prefix")")
here=$(cd "$(dirname "$0")" && pwd)
manifest=(--manifest-path "$here/Cargo.toml")

mkdir -p "$root"/{include/couloir,lib/pkgconfig,lib/cmake/couloir}
cargo build "${manifest[@]}" --locked --profile "$profile" -p couloir-ffi -p couloir-malloc
target=$(cargo metadata "${manifest[@]}" --no-deps --format-version 1 | sed 's/.*"target_directory":"\([^"]*\)".*/\1/')
built=$target/${CARGO_BUILD_TARGET:-}/${profile/#dev/debug}
version=$(cargo pkgid "${manifest[@]}" | sed 's/.*[#@]//')

install -m 755 "$built"/libcouloir_{ffi,malloc}.so "$root/lib"
install -m 644 "$here"/include/couloir{,_malloc}.h "$root/include"
install -m 644 "$here"/include/couloir/*.hpp "$root/include/couloir"

# Cargo's archive exposes Rust's runtime, which would clash with another Rust library's. One object that exposes
# only couloir_* does not.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"${OBJCOPY:-objcopy}" --remove-section=.llvmbc --remove-section=.llvmcmd "$built/libcouloir_ffi.a" "$work/all.a"
mapfile -t roots < <(sed 's/^/--undefined=/' "$here/symbols.txt")
"${LD:-ld}" -r --gc-sections --force-group-allocation "${roots[@]}" "$work/all.a" -o "$work/couloir_ffi.o"
"${OBJCOPY:-objcopy}" --keep-global-symbols="$here/symbols.txt" "$work/couloir_ffi.o"
"${AR:-ar}" crs "$work/libcouloir_ffi.a" "$work/couloir_ffi.o"
install -m 644 "$work/libcouloir_ffi.a" "$root/lib"

# These find the prefix from where they are, so it can be moved.
for file in pkgconfig/couloir.pc cmake/couloir/couloirConfig.cmake cmake/couloir/couloirConfigVersion.cmake; do
    sed "s/@VERSION@/$version/" "$here/package/${file##*/}" >"$work/filled"
    install -m 644 "$work/filled" "$root/lib/$file"
done
echo "installed couloir $version in $root"
