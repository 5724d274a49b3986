"""Looking for memory bugs in kernels, which COULOIR_CHECK turns on."""

import atexit
import contextlib
import ctypes
import importlib
import operator
import re
import sys
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from . import _bindings as c
from . import _compile, _frames, _native

_LONGEST_STORY = 1 << 16


def check_memory() -> None:
    """Waits for the devices, and reads the red zones of every checked tensor and array, and the quarantine.

    It raises `MemoryBug` for what it finds, and for what `catch_memory_bugs` has kept since the last call.
    If nothing is being checked it raises ValueError, so that a test cannot pass for that reason.
    """
    _native.check(_native.library.couloir_check_memory())


@contextlib.contextmanager
def catch_memory_bugs() -> Iterator[None]:
    """In this context a memory bug, in any thread, does not end the process. Its end is a `check_memory`."""
    previous = _native.library.couloir_catch_memory_bugs(True)
    try:
        yield
        check_memory()
    finally:
        _native.library.couloir_catch_memory_bugs(previous)


def explain_address(address: int | str | BaseException) -> str | None:
    """The story of the checked tensor or array that an address lies in or beside, or None.

    A text or an exception, such as a device's error, is searched for addresses in hexadecimal.
    """
    if isinstance(address, (str, BaseException)):
        found = re.findall(r"\b(?:0x)?([0-9a-f]{9,16})\b", str(address), re.IGNORECASE)
        return "\n".join(filter(None, (explain_address(int(each, 16)) for each in dict.fromkeys(found)))) or None
    address = operator.index(address)
    if not 0 <= address < 2**64:
        raise ValueError(f"{address} is not an address")
    text = ctypes.create_string_buffer(_LONGEST_STORY)
    _native.library.couloir_explain_address(address, text, len(text))
    return text.value.decode(errors="replace") or None


def start(config: Any) -> int:
    """Does what a pool with these settings needs of the interpreter, and returns its level."""
    level = c.couloir_check()
    _native.check(_native.library.couloir_python_check_level(ctypes.byref(config), ctypes.byref(level)))
    if level.value != c.COULOIR_CHECK_OFF:
        _follow_interpreter()
        # It must run before the exit handler of the framework that has just been imported.
        atexit.unregister(_check_at_exit)
        atexit.register(_check_at_exit)
    return int(level.value)


def follow_operators(level: int, npu_shim: ctypes.CDLL | None = None) -> None:
    """Tells the checks of torch's operators: on CPU tensors or, given torch_npu's shim, on an NPU's."""
    if level >= c.COULOIR_CHECK_BLOCKS:
        names = ("couloir_npu_current_stream", "couloir_npu_abort_if_launch_failed")
        calls = (npu_shim and ctypes.cast(npu_shim[name], ctypes.c_void_p) for name in names)
        _operators().couloir_operators_follow(level == c.COULOIR_CHECK_OPERATORS, *calls)


def operator_shim() -> _compile.Shim:
    torch = importlib.import_module("torch")
    # The layout of torch's RecordFunction depends on it.
    return _compile.Shim("torch_operators", torch, macros=() if torch.version.debug else ("NDEBUG",))


_operators = _native.once(lambda: operator_shim().load())


@_native.once
def _follow_interpreter() -> None:
    _frames.follow()
    show = sys.excepthook

    def show_with_stories(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        show(kind, error, trace)
        if (
            isinstance(error, RuntimeError)
            and not isinstance(error, _native.Error)
            and (story := explain_address(error))
        ):
            print(f"couloir: {story}", file=sys.stderr)

    sys.excepthook = show_with_stories


def _check_at_exit() -> None:
    # A finding ends the process at once.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()
    _native.library.couloir_python_check_at_exit()
