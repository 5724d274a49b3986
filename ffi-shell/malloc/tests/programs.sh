#!/usr/bin/env bash
# Runs other people's programs on LIBRARY, and checks their results. An empty LIBRARY means glibc.
# Needs Debian's python3, libpython3.N-testsuite, redis-tools, sqlite3 and g++.
# usage: programs.sh LIBRARY [cpython|redis|sqlite|compiler]...
set -euo pipefail
tests=$(cd "$(dirname "$0")" && pwd)
library=${1?usage: programs.sh LIBRARY [PROGRAM...]}
# Even glibc is preloaded, to come before the jemalloc that Redis links.
library=$(realpath -e "${library:-$(cc -print-file-name=libc.so.6)}")
shift
(($#)) || set -- cpython redis sqlite compiler

work=$(mktemp -d)
server=
trap '[ -z "$server" ] || kill -KILL "$server"; rm -rf "$work"' EXIT
cd "$work"

# The limit only turns a deadlock into a failure.
preloaded() { timeout 600 env LD_PRELOAD="$library" "$@"; }
same() { [ "$1" = "$2" ] || { echo "got '$1', expected '$2'" >&2 && exit 1; }; }

# served PROGRAM ARG...: the program itself calls malloc, and the loader gives all such calls to the library.
# Redis's nallocx only rounds a number, and a program that is not PIE also binds to its own stubs.
served() {
    preloaded LD_BIND_NOW=1 LD_DEBUG=bindings "$@" >/dev/null 2>bindings </dev/null
    same "$(grep -F "binding file $1 " bindings | grep -E 'symbol .(malloc|calloc|realloc|free|malloc_usable_size|[mrxsd]+allocx).( |$)' |
        sed 's/.* to \(.*\) \[[0-9]*\]: .*/\1/' | grep -vxF "$1" | sort -u)" "$library"
}

cpython() {
    served /usr/bin/python3 -V
    preloaded PYTHONMALLOC=malloc PYTHONDONTWRITEBYTECODE=1 /usr/bin/python3 -m test -j2 -W \
        test_thread test_threading test_threading_local test_queue test_fork1 test_wait4 test_ctypes test_mmap test_gc \
        test_dict test_list test_set test_deque test_bytes test_array test_json test_re test_pickle test_zlib test_struct
}

redis() {
    # One program under two names. The package with the usual name would start a service as well.
    ln -s "$(command -v redis-check-rdb)" redis-server
    served ./redis-server --version
    local port
    port=$(/usr/bin/python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
    LD_PRELOAD=$library ./redis-server --bind 127.0.0.1 --port "$port" --unixsocket "$work/socket" --save '' \
        --enable-debug-command local --io-threads 2 --io-threads-do-reads yes >redis.log &
    server=$!
    ask() { timeout 120 redis-cli -s "$work/socket" "$@"; }
    # The socket opens after the port, so the port is then known to be this server's.
    until [ "$(ask ping 2>/dev/null)" = PONG ]; do
        kill -0 "$server" || { cat redis.log && exit 1; }
        sleep 0.1
    done
    load() { preloaded redis-benchmark -h 127.0.0.1 -p "$port" -c 20 -P 10 -n 100000 --csv "$@"; }
    load -r 50000 -d 200 -t set,get,lpush,sadd,hset,zadd
    load incr counter
    load append text 0123456789
    same "$(ask get counter) $(ask llen mylist) $(ask strlen text)" "100000 100000 1000000"
    same "$(ask get text | sed 's/0123456789//g')" ""

    # A forked child writes the data out, and a background thread frees it.
    local digest
    digest=$(ask debug digest)
    same "$(ask bgsave)" "Background saving started"
    while [[ $(ask info persistence) == *rdb_bgsave_in_progress:1* ]]; do sleep 0.1; done
    same "$(ask flushdb async) $(ask dbsize)" "OK 0"
    same "$(ask debug reload nosave) $(ask debug digest)" "OK $digest"
    ask shutdown nosave
    wait "$server"
    server=
}

sqlite() {
    served "$(command -v sqlite3)" -version
    local result
    result=$(preloaded sqlite3 -bail :memory: "
        create table t(id integer primary key, name text, body text);
        insert into t select value, printf('%08x', value * 2654435761 % 4294967296), printf('%.*c', 1 + value % 500, 'x')
            from generate_series(1, 200000);
        create index by_name on t(name);
        update t set body = body || body where id % 2 = 0;
        delete from t where id > 100000;
        vacuum;
        select count(distinct name), sum(id), length(group_concat(body, '')) from t;
        pragma integrity_check;")
    same "$result" $'100000|5000050000|37550000\nok'
}

compiler() {
    served "$(c++ -print-prog-name=cc1plus)" --version
    local compile=(c++ -std=c++17 -O2 -frandom-seed=1 "$tests/operators.cpp" -ldl)
    "${compile[@]}" -o expected
    preloaded "${compile[@]}" -o built
    cmp expected built
    EXPECTED_MALLOC=libc.so.6 ./built
}

for program in "$@"; do
    echo "--- $program"
    "$program"
done
