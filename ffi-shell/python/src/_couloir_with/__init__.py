"""Installs the plug-ins that COULOIR_WITH names, each once the program has imported its framework.

couloir_with.pth calls `_start`. This is outside `couloir` because importing that package loads the library,
which a process that uses no framework has no need of.
"""

from __future__ import annotations

import os
import sys

from ._watcher import _Watcher

# Importing typing would slow the start of every process.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, ModuleType
    from typing import NoReturn

_VARIABLE = "COULOIR_WITH"

# The names that the variable takes, and the others that each implies.
_NAMES = {"numpy": (), "torch": (), "torch_npu": (), "vllm": ("torch_npu",), "sglang": ("torch_npu",)}
# Any of these, alone, is as good as no variable.
_OFF = ("off", "0", "no", "false", "none")

# A name, the modules that must have finished importing, and the module whose `install()` is then called.
# Rows that become ready together are installed in this order.
_PLUG_INS = (
    ("numpy", ("numpy",), "couloir.numpy"),
    ("torch", ("torch",), "couloir.torch"),
    # Either of these can import the other, so either can be the last to finish.
    ("torch_npu", ("torch", "torch_npu"), "couloir.torch_npu"),
    ("vllm", ("torch", "torch_npu", "vllm_ascend.device_allocator.camem"), "couloir._vllm"),
)

_asked: set[str] = set()
_pending: dict[str, tuple[str, ...]] = {}


def _is_implied() -> bool:
    """Whether COULOIR_CHECK stands in for our variable. By itself it would otherwise check nothing, in silence."""
    return _VARIABLE not in os.environ and os.environ.get("COULOIR_CHECK", "").strip().lower() not in ("", *_OFF)


def _names() -> list[str]:
    if _is_implied():
        return ["numpy", "torch", "torch_npu"]
    names = [name for name in map(str.strip, os.environ.get(_VARIABLE, "").split(",")) if name]
    return [] if len(names) == 1 and names[0].lower() in _OFF else names


def _start() -> None:
    """Takes up the names that are new. `site` can read a .pth file twice, and vLLM calls this again."""
    known, names = set(_asked), _names()
    if not names:
        return
    for name in names:
        if name not in _NAMES:
            choices = f"off by itself or, with commas between: {', '.join(_NAMES)}"
            _stop(f"{_VARIABLE} has the unknown name {name!r}. It takes {choices}")
        _asked.update((name, *_NAMES[name]))
    _pending.update({plug_in: modules for name, modules, plug_in in _PLUG_INS if name in _asked - known})
    _watcher.watch(set(_pending).union(*_pending.values()))
    if "sglang" in _asked:
        _watcher.replaced["torch_memory_saver"] = f"{__path__[0]}/_torch_memory_saver.py"
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    # A framework may have been imported already.
    _install_ready()


def _start_under_vllm() -> None:
    """vLLM's entry point. It serves a process that got the variable after its start, as Ray's workers can."""
    if "vllm" in _names():
        _start()


def _install_ready() -> None:
    for plug_in, modules in list(_pending.items()):
        # A plug-in that is importing its framework has no `install` yet. Its own end brings us back here.
        if _watcher.imported.issuperset(modules) and plug_in not in _watcher.importing:
            try:
                _install_once(plug_in)
            except Exception as error:
                sys.__excepthook__(type(error), error, error.__traceback__)
                asker = "COULOIR_CHECK" if _is_implied() else _VARIABLE
                _stop(f"{asker} asks for {plug_in}.install(), which failed: {error}")


_watcher = _Watcher(_install_ready)


def _install_once(name: str) -> None:
    import importlib

    plug_in = importlib.import_module(name)
    # That import, or another thread, may have taken the entry.
    modules = _pending.pop(name, None)
    if modules is None or _is_installing(plug_in):
        return
    try:
        plug_in.install()
    except BaseException:
        # After a KeyboardInterrupt the program can import the framework again.
        _pending[name] = modules
        raise


def _is_installing(plug_in: ModuleType) -> bool:
    """Whether the program's own call of `install()` is what imports the framework. It may hold a lock."""
    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_globals is vars(plug_in) and frame.f_code.co_name == "install"):
        frame = frame.f_back
    return frame is not None


def _stop(message: str) -> NoReturn:
    # No exception would do: `site` and `try: import torch` swallow most, and SystemExit ends only its thread.
    try:
        print(f"couloir: {message}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    finally:
        os._exit(1)
