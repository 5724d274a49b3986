#!/usr/bin/env bash
# Builds the conformance tests and runs them on LIBRARY. An empty LIBRARY means glibc, which sets the rules.
# usage: [SEED=N] run.sh LIBRARY [TEST...]
set -euo pipefail
tests=$(cd "$(dirname "$0")" && pwd)
library=${1?usage: run.sh LIBRARY [TEST...]}
library=${library:+$(realpath -es "$library")}
shift
(($#)) || set -- family linked operators host replaced static_runtime startup fork fork:late fork:early streams \
    dlopen thread_exit decay exhaust capped locked first sandbox interrupted misuse resident ${library:+behind limit} "stress:${SEED:-1}"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
# The tests ask for impossible sizes, and use a block after realloc has failed, on purpose.
flags=(-O2 -ftree-vectorize -g -fno-builtin -D_GNU_SOURCE -fPIC -pthread -Wall -Wextra -Werror
    -Wno-alloc-size-larger-than -Wno-use-after-free)
c() { "${CC:-cc}" -std=c11 "${flags[@]}" "$@" -ldl; }
cxx() { "${CXX:-c++}" -std=c++17 "${flags[@]}" "$@" -ldl; }

build() {
    case $1 in
    linked)
        local link=()
        [[ $library ]] && ln -sf "$library" libcouloir_malloc.so && link=(-L. -lcouloir_malloc)
        c "$tests/family.c" -o linked "${link[@]}" -Wl,-rpath,"$work:${library%/*}"
        ;;
    host) cxx -shared "$tests/operators.cpp" -o liboperators.so && c "$tests/host.c" -o host ;;
    startup) c -shared "$tests/plugin.c" -o libplugin.so && c "$tests/startup.c" -o startup -L. -lplugin -Wl,-rpath,"$work" ;;
    dlopen)
        c -shared "$tests/plugin.c" -o plugin.so && c "$tests/dlopen.c" -o dlopen
        for i in {0..39}; do cp plugin.so "plugin$i.so"; done
        ;;
    first) c -shared "$tests/first.c" -Wl,-z,initfirst -o libfirst.so && c "$tests/fork.c" -o first -L. -Wl,--no-as-needed -lfirst -Wl,-rpath,"$work" ;;
    limit) c "$tests/limit.c" -o limit -I"$tests/../../include" "$library" -Wl,-rpath,"${library%/*}" ;;
    replaced) cxx -fno-inline -Wno-sized-deallocation "$tests/replaced.cpp" -o replaced ;;
    static_runtime)
        cxx -shared -static-libstdc++ "$tests/$1.cpp" -o "lib$1.so" && c -o "$1" -L. "-l$1" -Wl,-rpath,"$work"
        ;;
    operators | thread_exit) cxx "$tests/$1.cpp" -o "$1" ;;
    *) c "$tests/$1.c" -o "$1" ;;
    esac
}

failed=()
for test in "$@"; do
    IFS=: read -r name argument <<<"$test"
    echo "--- $test"
    [ -x "$name" ] || build "$name"
    (
        preload=$library
        [[ $name == linked ]] && preload=
        [[ $name == behind ]] && preload=libjemalloc.so.2${library:+:$library}
        [[ $name == limit ]] && export COULOIR_LIMIT=64m
        [[ $name == exhaust ]] && ulimit -v $((512 * 1024))
        [[ $name == decay ]] && export COULOIR_DECAY_THREAD=1
        # The limit only turns a deadlock into a failure.
        timeout -s KILL 60 env LD_PRELOAD="$preload" EXPECTED_MALLOC="${library:-libc.so.6}" "./$name" ${argument:+"$argument"}
    ) || failed+=("$test")
done
((${#failed[@]} == 0)) || { echo "FAILED: ${failed[*]}" >&2 && exit 1; }
