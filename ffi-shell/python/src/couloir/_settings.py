"""The settings of a pool, as keyword arguments."""

import ctypes
import math
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict

import _couloir_with

from . import _bindings as c
from . import _logging, _native

Size = float | str


class Settings(TypedDict, total=False):
    """What `install` and `mem_pool` take besides `limit`. One that is absent or None keeps its default."""

    mode: Literal["tight", "steady"] | None
    stitch: bool | None
    headroom: Size | None
    page_size: Size | None
    large_pages: bool | None
    p2p_pages: bool | None
    idle_budget: Size | None
    timeout: float | None
    alignment: Size | None
    tail_padding: bool | None
    trace: _native.StrPath | None
    check: Literal[0, 1, 2, "sample"] | bool | None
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


def _switch(name: str, value: Any) -> bool:
    # A text such as "0" would count as true.
    if not isinstance(value, bool):
        raise TypeError(f"{name} is True or False, not {value!r}")
    return value


def _one_of(*choices: str) -> Callable[[str, Any], int]:
    def constant(name: str, value: Any) -> int:
        if value not in choices:
            raise ValueError(f"{name} is {' or '.join(map(repr, choices))}, not {value!r}")
        return int(getattr(c, f"couloir_{name}_{value}".upper()))

    return constant


def _level(name: str, value: Any) -> int:
    levels = {
        0: c.COULOIR_CHECK_OFF,
        1: c.COULOIR_CHECK_BLOCKS,
        2: c.COULOIR_CHECK_OPERATORS,
        "sample": c.COULOIR_CHECK_SAMPLE,
    }
    if not isinstance(value, int | str) or value not in levels:
        raise ValueError(f"{name} is 0, 1, 2 or 'sample', not {value!r}")
    return int(levels[value])


def _node(name: str, value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**31:
        raise ValueError(f"{name} is the number of a NUMA node, not {value!r}")
    return value


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise ValueError(f"{name} is a number of seconds, not {value!r}")
    return float(value)


def _path(name: str, value: Any) -> bytes:
    return _native.c_string(os.fsencode(value))


# How to read each setting, which is the field of couloir_config with the same name.
_READERS: dict[str, Callable[[str, Any], object]] = {
    "mode": _one_of("tight", "steady"),
    "stitch": _switch,
    "headroom": _size,
    "page_size": _size,
    "large_pages": _switch,
    "p2p_pages": _switch,
    "idle_budget": _size,
    "timeout": seconds,
    "alignment": _size,
    "tail_padding": _switch,
    "trace": _path,
    "check": _level,
    "use_env": _switch,
    "huge_pages": _one_of("auto", "always", "never"),
    "numa_node": _node,
    "hugetlb": _switch,
    "locked": _switch,
}


def parse(settings: Mapping[str, object]) -> dict[str, object]:
    """The values for the fields of couloir_config, of the settings that were given."""
    if unknown := settings.keys() - _READERS.keys():
        raise TypeError(f"{min(unknown)!r} is not a setting. These are: limit, {', '.join(_READERS)}")
    return {name: _READERS[name](name, value) for name, value in settings.items() if value is not None}


def to_config(parsed: Mapping[str, object]) -> Any:
    # A program has mostly set its logging up by the time that it opens a pool.
    _logging.follow_handlers()
    config = c.couloir_config()
    _native.check(_native.library.couloir_default_config(ctypes.byref(config)))
    for name, value in parsed.items():
        setattr(config, name, value)
    return config


def ensure_unchanged(first: Mapping[str, object], later: Mapping[str, object]) -> None:
    """Refuses settings that differ from those of a pool that is open."""
    config = to_config(first)
    for name, value in later.items():
        if value == getattr(config, name):
            continue
        if not _couloir_with._is_implied():
            raise _native.Error(f"only the first call of install() can set {name}")
        # Looking for a bug must not stop a program that ran without.
        warnings.warn(
            f"COULOIR_CHECK has installed couloir already, so {name} is ignored. "
            "With COULOIR_WITH=off it leaves that to the program",
            stacklevel=1,
        )
