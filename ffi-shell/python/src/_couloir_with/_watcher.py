"""Tells when chosen modules finish importing, and imports none of them."""

from __future__ import annotations

import sys

# Importing typing would slow the start of every process.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class _Watcher:
    """A finder for `sys.meta_path`. It calls `on_import` after the body of each module in `names` has run."""

    def __init__(self, on_import: Callable[[], None]) -> None:
        self.on_import = on_import
        self.names: set[str] = set()
        self.importing: set[str] = set()
        self.imported: set[str] = set()
        # Modules that are loaded from a file of ours instead.
        self.replaced: dict[str, str] = {}

    def watch(self, names: set[str]) -> None:
        self.imported |= (names - self.names) & sys.modules.keys()
        self.names |= names

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self.replaced:
            from importlib.util import spec_from_file_location

            return spec_from_file_location(name, self.replaced[name])
        if name not in self.names or name in self.imported:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                # A bare folder of that name has no loader, and is not the module that is meant.
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(self, spec)  # type: ignore[assignment]
                return spec
        return None

    def execute(self, name: str, loader: Any, module: ModuleType) -> None:
        self.importing.add(name)
        try:
            loader.exec_module(module)
        finally:
            self.importing.discard(name)
        self.imported.add(name)
        try:
            self.on_import()
        except BaseException:
            # Python drops the module, so the next import of it has to be seen too.
            self.imported.discard(name)
            raise


class _Loader:
    """Passes for a spec's own loader, even to `isinstance`, and puts that one back before the module runs.

    The loader is not patched in place, as one can serve many modules.
    """

    def __init__(self, watcher: _Watcher, spec: ModuleSpec) -> None:
        loader = spec.loader

        def exec_module(module: ModuleType) -> None:
            if spec.loader is self:  # type: ignore[comparison-overlap]
                spec.loader = loader
            if getattr(module, "__loader__", None) is self:
                module.__loader__ = loader
            watcher.execute(spec.name, loader, module)

        self._parts = loader, exec_module

    def __getattribute__(self, name: str) -> Any:
        loader, exec_module = object.__getattribute__(self, "_parts")
        return exec_module if name == "exec_module" else getattr(loader, name)

    # Operators bypass __getattribute__. In each of these, the attribute is the real loader's.
    def __eq__(self, other: object) -> bool:
        return self.__eq__(other)

    def __hash__(self) -> int:
        return self.__hash__()

    def __repr__(self) -> str:
        return self.__repr__()
