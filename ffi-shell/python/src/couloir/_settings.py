"""The settings of a pool, as keyword arguments."""

import ctypes
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict

from . import _native

Size = float | str


class Settings(TypedDict, total=False):
    """What `install` and `mem_pool` take besides `limit`. One that is absent or None keeps its default."""

    mode: Literal["tight", "steady"] | None
    hard_headroom: Size | None
    page_size: Size | None
    large_pages: bool | None
    align_large_blocks: bool | None
    idle_budget: Size | None
    timeout: float | None
    alignment: Size | None
    tail_padding: bool | None
    trace: _native.StrPath | None
    use_env: bool | None


class HostSettings(Settings, total=False):
    """Those of the host's pool."""

    huge_pages: Literal["auto", "always", "never"] | None
    numa_node: int | None
    hugetlb: bool | None
    locked: bool | None


def _size(name: str, value: Any) -> int:
    # A fraction of the device is a likely mistake.
    if isinstance(value, bool) or (isinstance(value, float) and value and not 1 < value < math.inf):
        raise TypeError(f"{name} is a number of bytes, a text such as '2GiB', or None, not {value!r}")
    return _native.parse_size(value)


def _budget(name: str, value: Any) -> int:
    # To the library 0 is the default, and one byte is as good as none.
    return max(1, _size(name, value))


def _switch(name: str, value: Any) -> bool:
    # A text such as "0" would count as true.
    if not isinstance(value, bool):
        raise TypeError(f"{name} is True or False, not {value!r}")
    return value


def _opposite(name: str, value: Any) -> bool:
    return not _switch(name, value)


def _one_of(*choices: str) -> Callable[[str, Any], int]:
    def number(name: str, value: Any) -> int:
        if value not in choices:
            raise ValueError(f"{name} is {' or '.join(map(repr, choices))}, not {value!r}")
        return choices.index(value) + 1

    return number


def _node(name: str, value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**32:
        raise ValueError(f"{name} is the number of a NUMA node, not {value!r}")
    return value


def milliseconds(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise ValueError(f"{name} is a number of seconds, not {value!r}")
    return max(1, round(min(value * 1000, 2**63)))


def _path(name: str, value: Any) -> bytes:
    return _native.c_string(os.fsencode(value))


# Each setting's field of couloir_config, and how to read its value.
_FIELDS: dict[str, tuple[str, Callable[[str, Any], object]]] = {
    "mode": ("mode", _one_of("tight", "steady")),
    "stitch": ("no_stitch", _opposite),
    "headroom": ("soft_headroom", _size),
    "hard_headroom": ("headroom", _size),
    "page_size": ("page_size", _size),
    "large_pages": ("large_pages", _switch),
    "align_large_blocks": ("align_large_blocks", _switch),
    "idle_budget": ("idle_budget", _budget),
    "timeout": ("timeout_ms", milliseconds),
    "alignment": ("alignment", _size),
    "tail_padding": ("no_tail_padding", _opposite),
    "trace": ("trace", _path),
    "use_env": ("ignore_env", _opposite),
    "huge_pages": ("huge_pages", _one_of("auto", "always", "never")),
    "numa_node": ("numa_node", _node),
    "hugetlb": ("hugetlb", _switch),
    "locked": ("locked", _switch),
}
# Zero is a value of these, so a flag says that they are given.
_FLAGS = {"headroom": "has_soft_headroom", "numa_node": "has_numa_node"}


def parse(settings: Mapping[str, object]) -> dict[str, object]:
    """The values for the fields of couloir_config, by the names of the settings that were given."""
    if unknown := settings.keys() - _FIELDS.keys():
        raise TypeError(f"{min(unknown)!r} is not a setting. These are: limit, {', '.join(_FIELDS)}")
    return {name: _FIELDS[name][1](name, value) for name, value in settings.items() if value is not None}


def to_config(parsed: Mapping[str, object]) -> _native.Config:
    config = _native.Config(
        ctypes.sizeof(_native.Config), **{flag: name in parsed for name, flag in _FLAGS.items()}
    )
    for name, value in parsed.items():
        setattr(config, _FIELDS[name][0], value)
    return config


def ensure_unchanged(first: Mapping[str, object], later: Mapping[str, object]) -> None:
    """Refuses settings that differ from those of a pool that is open."""
    config = to_config(first)
    for name, value in later.items():
        if value != getattr(config, _FIELDS[name][0]) or (name in _FLAGS and name not in first):
            raise _native.Error(f"only the first call of install() can set {name}")
