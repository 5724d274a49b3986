#!/usr/bin/env bash
# Prints include/couloir.h or, with --python, the private header of the Python package.
# It needs cbindgen: `cargo install cbindgen --version 0.29.4`.
set -euo pipefail
cd "$(dirname "$0")"

if [ "${1-}" = --python ]; then
    exec "${CBINDGEN:-cbindgen}" --quiet --config src/python/cbindgen.toml src/python/mod.rs
fi

# cbindgen wraps each item of the `std` feature in a condition of its own; neighbours can share one.
declarations=$("${CBINDGEN:-cbindgen}" --quiet --config cbindgen.toml src/lib.rs |
    sed -z -e 's/#endif\n\n#if defined(COULOIR_STD)\n/\n/g' -e 's/#if defined(COULOIR_STD)/#ifndef COULOIR_NO_STD/g')

# Two macros for each call that takes a stream, as stream_checks.h describes.
stream_checks() {
    awk '/^couloir_status couloir_/ { call = "" } { call = call $0 } /\);$/ && call ~ /^couloir_status .*const couloir_stream \*/ {
        name = call; sub(/^couloir_status /, "", name); sub(/\(.*/, "", name)
        sub(/^[^(]*\(/, "", call)
        if (call ~ /\(/) next # The stream is an argument of its callback.
        count = split(call, arguments, ","); names = checks = ""
        for (i = 1; i <= count; i++) {
            names = names (i > 1 ? ", " : "") "a" i
            if (arguments[i] ~ /const couloir_stream \*/) checks = checks (checks ? " + " : "") "COULOIR_NEEDS_A_couloir_stream(a" i ")"
        }
        print "#define " name "(...) COULOIR_CHECKED_(" name ", __VA_ARGS__)"
        print "#define COULOIR_" name "_" count "(" names ") ~, " checks
    } /\);$/ { call = "" }' <<<"$declarations"
}

cat preamble.h
echo
sed '$d' <<<"$declarations"
sed '$d' stream_checks.h
stream_checks
tail -n 1 stream_checks.h
echo
tail -n 1 <<<"$declarations"
