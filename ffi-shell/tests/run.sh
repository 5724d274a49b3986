#!/usr/bin/env bash
# Builds the C and C++ tests and runs them under AddressSanitizer, on the simulator.
# usage: run.sh LIBRARY_DIR SIMULATOR_DIR [TEST...]
set -euo pipefail
tests=$(cd "$(dirname "$0")" && pwd)
library=$(realpath "$1") simulator=$(realpath "$2")
shift 2
sources=("$tests"/c/*.c "$tests"/cpp/*.cpp)
(($#)) && mapfile -t sources < <(realpath "$@")

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export COULOIR_ACL_LIB=$simulator/libascendcl.so COULOIR_GMEM_LIB=$simulator/libgmem.so
export COULOIR_HCCL_LIB=$simulator/libhccl.so LD_LIBRARY_PATH=$library:$simulator

for source in "${sources[@]}"; do
    compiler=("${CC:-cc}" -std=c11)
    [[ $source == *.cpp ]] && compiler=("${CXX:-c++}" -std=c++17)
    echo "--- ${source#"$tests"/}"
    "${compiler[@]}" -Wall -Wextra -Werror -pedantic -g -fsanitize=address,undefined -fno-sanitize-recover=all \
        -I"$tests/../include" -I"$tests/../../tests/sim/include" "$source" -o test \
        -pthread -L"$library" -L"$simulator" -lcouloir_ffi -lascendcl
    ./test
done
