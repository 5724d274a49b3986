#!/usr/bin/env bash
# Prints include/couloir.h. It needs cbindgen: `cargo install cbindgen --version 0.29.4`.
set -euo pipefail
cd "$(dirname "$0")"

cat preamble.h
echo
# cbindgen wraps each item of the `std` feature in a condition of its own; neighbours can share one.
"${CBINDGEN:-cbindgen}" --quiet --config cbindgen.toml src/lib.rs |
    sed -z -e 's/#endif\n\n#if defined(COULOIR_STD)\n/\n/g' -e 's/#if defined(COULOIR_STD)/#ifndef COULOIR_NO_STD/g'
