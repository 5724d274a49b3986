"""The suite's programs, and the inputs that they read."""

import random
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Workload:
    """A command to run in the scratch folder. With `requests` it is a Redis server, and is sent that file."""

    command: list[str]
    requests: Path | None = None
    # The program that allocates, where the command only starts it.
    worker: str | None = None


PYTHON = """
import ast, json, sys
count, total, kept = int(sys.argv[1]), 0, {}
for i in range(count):
    rows = [{"id": j, "name": f"user{i}-{j}", "tags": [str(k) for k in range(j % 7)]} for j in range(100)]
    text = json.dumps(rows)
    kept[i * 7919 % 701] = sorted(json.loads(text), key=lambda row: row["name"])
    total += len(text) + (len(ast.parse(text).body[0].value.elts) if i % 4 == 0 else 0)
print(total, sum(len(rows[0]["name"]) for rows in kept.values()))
"""

PERL = """
my ($total, %index) = (0);
for my $i (1 .. $ARGV[0]) {
    my @words = split / /, join " ", map { "w" . ($i * $_ * 7919 % 100003) } 1 .. 8;
    $index{$i * 31 % 60013} = { words => \\@words, text => "@words" x (1 + $i % 5) };
    delete $index{$i * 17 % 60013} if $i % 3 == 0;
}
$total += length $index{$_}{text} for sort keys %index;
print "$total\\n";
"""

LUA = """
local function tree(depth) return depth == 0 and {} or {tree(depth - 1), tree(depth - 1)} end
local function size(node) return node[1] and 1 + size(node[1]) + size(node[2]) or 1 end
local kept, total = {}, 0
for i = 1, COUNT do
    local words = {}
    for j = 1, 100 do words[j] = i .. ":" .. j end
    kept[i % 300] = {tree(6 + i % 5), table.concat(words, " ")}
    total = total + size(kept[i % 300][1]) + #kept[i % 300][2]
end
print(total)
"""

SQLITE = """
create table t(id integer primary key, name text, body text);
insert into t select value, printf('%08x', value * 2654435761 % 4294967296), printf('%.*c', 1 + value % 400, 'x')
    from generate_series(1, {count});
create index by_name on t(name);
update t set body = body || upper(name) where id % 3 = 0;
select sum(length(list))
    from (select json_group_array(json_object('n', name, 'b', body)) list from t group by id % 999);
delete from t where id % 2 = 0;
select count(distinct replace(body, 'x', name)) from t where id % 16 = 1;
"""


def scaled(count: int, scale: float) -> int:
    return max(1, round(count * scale))


def cpython(work: Path, scale: float) -> Workload:
    return Workload(["/usr/bin/python3", "-S", "-c", PYTHON, str(scaled(900, scale))])


def perl(work: Path, scale: float) -> Workload:
    return Workload(["perl", "-e", PERL, str(scaled(110_000, scale))])


def lua(work: Path, scale: float) -> Workload:
    return Workload(["lua5.4", "-e", LUA.replace("COUNT", str(scaled(2500, scale)))])


def sqlite(work: Path, scale: float) -> Workload:
    return Workload(["sqlite3", "-bail", ":memory:", SQLITE.format(count=scaled(150_000, scale))])


def compiler(work: Path, scale: float) -> Workload:
    source = "#include <map>\n#include <string>\n#include <vector>\n" + "".join(
        f"struct S{i} {{ std::string name; std::vector<int> values; }};\n"
        f"auto f{i}(std::map<int, std::vector<S{i}>> m) {{ m[{i}].emplace_back(); return m; }}\n"
        for i in range(scaled(4, scale))
    )
    (work / "input.cpp").write_text(source)
    worker = subprocess.check_output(["g++", "-print-prog-name=cc1plus"], text=True).strip()
    return Workload(["g++", "-std=c++17", "-O1", "-frandom-seed=1", "-S", "input.cpp", "-o", "-"], worker=worker)


def redis(work: Path, scale: float) -> Workload:
    # One program under two names. The package with the usual name would start a service as well.
    (work / "redis-server").symlink_to(shutil.which("redis-check-rdb") or "redis-check-rdb")
    rng = random.Random(1)
    with (work / "requests").open("w") as file:
        for i in range(scaled(400_000, scale)):
            key, value = rng.randrange(scaled(100_000, scale)), "x" * rng.randrange(1, 16 << rng.randrange(7))
            words = rng.choice(
                [
                    ["SET", f"s{key}", value],
                    ["APPEND", f"s{key}", value],
                    ["DEL", f"s{key}"],
                    ["RPUSH", f"l{key % 1000}", value],
                    ["HSET", f"h{key % 5000}", str(i % 50), value],
                    ["ZADD", f"z{key % 20}", str(i), str(key)],
                ]
            )
            file.write(f"*{len(words)}\r\n" + "".join(f"${len(word)}\r\n{word}\r\n" for word in words))
    return Workload(["./redis-server", "--port", "0", "--unixsocket", "socket", "--save", ""], work / "requests")


Maker = Callable[[Path, float], Workload]


def pattern(name: str) -> Maker:
    return lambda work, scale: Workload(["./patterns", name, str(scale)])


SUITE: dict[str, Maker] = {
    "cpython": cpython,
    "redis": redis,
    "sqlite": sqlite,
    "g++": compiler,
    "perl": perl,
    "lua": lua,
    **{name: pattern(name) for name in ("server", "producer", "threads", "buffers", "growth")},
}
