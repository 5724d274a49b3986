"""Fails if the modules of any folder of a crate use each other in a circle, or against the folder's order.

usage: layers.py SRC_DIR...

A folder's `mod` lines give its order: blank lines part them into groups, and a module may use only its own group and
those above it. A name counts as the module's that defines it, through any re-export. A module may use what its
parent defines.
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

Module = tuple[str, ...]


def source_of(file: Path) -> str:
    return re.sub(r"(?m)^ *//.*\n|//.*", "", file.read_text()).split("\nmod tests {")[0]


def paths_in(tree: str) -> Iterator[Module]:
    """The paths that the text after `use` names."""
    prefixes: list[Module] = [()]
    path: Module = ()
    for token in re.findall(r"\w+|[{},]", re.sub(r"\bas \w+", "", tree)) + [","]:
        if token == "{":
            prefixes.append(prefixes[-1] + path)
        elif token not in ",}":
            path += (token,)
            continue
        elif path:
            yield prefixes[-1] + path
        if token == "}":
            prefixes.pop()
        path = ()


class Crate:
    def __init__(self, root: Path) -> None:
        self.sources: dict[Module, str] = {}
        for file in root.rglob("*.rs"):
            parts = file.relative_to(root).with_suffix("").parts
            self.sources[parts[:-1] if parts[-1] in ("mod", "lib") else parts] = source_of(file)

    def imports(self, module: Module) -> list[Module]:
        return [path for tree in re.findall(r"\buse ([^;<>]+);", self.sources[module]) for path in paths_in(tree)]

    def mentions(self, module: Module) -> list[Module]:
        inline = re.findall(r"\b(?:crate|super)(?:::\w+)+", self.sources[module])
        return self.imports(module) + [tuple(path.split("::")) for path in inline]

    def definer(self, module: Module, path: Module) -> Module | None:
        """The module that defines what `path` names inside `module`, or None if that is another crate."""
        if path[0] not in ("crate", "super", "self") and module + path[:1] not in self.sources:
            return None
        for name in path:
            if name in ("crate", "super", "self"):
                module = {"crate": (), "super": module[:-1], "self": module}[name]
            elif module + (name,) in self.sources:
                module += (name,)
            else:
                import_ = next((each for each in self.imports(module) if each[-1] == name and each != path), None)
                return self.definer(module, import_) if import_ else module
        return module

    def groups(self, folder: Module) -> dict[str, int]:
        """The number of each child's group."""
        paragraphs = re.split(r"\n\s*\n", self.sources[folder])
        return {name: number for number, text in enumerate(paragraphs) for name in re.findall(r"\bmod (\w+);", text)}

    def faults(self) -> Iterator[list[str]]:
        graphs: dict[Module, dict[str, set[str]]] = {}
        for module in self.sources:
            for used in filter(None, (self.definer(module, path) for path in self.mentions(module))):
                depth = next((i for i, (a, b) in enumerate(zip(module, used, strict=False)) if a != b), None)
                if depth is not None:
                    graphs.setdefault(module[:depth], {}).setdefault(module[depth], set()).add(used[depth])
        for folder, graph in graphs.items():
            groups = self.groups(folder)
            for user, used in sorted((one, other) for one, others in graph.items() for other in others):
                if groups.get(used, 0) > groups.get(user, len(self.sources[folder])):
                    yield ["::".join((*folder, user)), f"{used}, which is listed below it"]
            try:
                graphlib.TopologicalSorter(graph).prepare()
            except graphlib.CycleError as error:
                yield ["::".join((*folder, name)) for name in reversed(error.args[1])]


def main() -> None:
    found = [f"{root}: {' uses '.join(fault)}" for root in sys.argv[1:] for fault in Crate(Path(root)).faults()]
    if found:
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
