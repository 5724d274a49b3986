"""The pool that NumPy and PyTorch share."""

import ctypes
import os
import sys
import threading
from collections.abc import Mapping

from . import _bindings as c
from . import _checks, _native, _profile, _settings

_DECAY_SECONDS = 10
_NEVER = 2**63

opened: list[_native.Pool] = []
_chosen: dict[str, object] = {}
check_level = c.COULOIR_CHECK_OFF
_decay_ms = _NEVER
_is_stopped_for_fork = False


def pool(
    limit: float | str | None = None, decay: float | None = None, settings: Mapping[str, object] | None = None
) -> _native.Pool:
    """Opens it on first use, whatever COULOIR_BACKEND says. Only that call's `settings` count."""
    global check_level
    parsed, limit_bytes = _settings.parse(settings or {}), _native.parse_limit(limit)
    decay_ms = max(
        2, round(min(1000 * _settings.seconds("decay", _DECAY_SECONDS if decay is None else decay), _NEVER))
    )
    with _native.process_lock(__name__):
        if is_first := not opened:
            config, handle = _settings.to_config(parsed), c.couloir_pool()
            config.backend, config.limit = c.COULOIR_BACKEND_HOST, limit_bytes
            _native.check(_native.library.couloir_pool_open(ctypes.byref(config), ctypes.byref(handle)))
            opened.append(_native.Pool(handle))
            _chosen.update(parsed)
            os.register_at_fork(
                before=_stop_decay, after_in_parent=_decay_in_parent, after_in_child=_decay_in_child
            )
            _profile.start()
            check_level = _checks.start(config)
        _settings.ensure_unchanged(_chosen, parsed)
        if is_first or decay is not None:
            _set_decay(decay_ms)
    if limit is not None:
        opened[0].set_limit(limit)
    return opened[0]


def _set_decay(delay_ms: int) -> None:
    global _decay_ms
    if delay_ms != _decay_ms:
        opened[0].call("decay_in_background", delay_ms)
        _decay_ms = delay_ms


def _stop_decay() -> None:
    """Python warns at a fork if it finds a second thread. Beside the program's own, ours makes no difference."""
    global _is_stopped_for_fork
    is_alone = threading.active_count() == 1 and threading.get_ident() == threading.main_thread().ident
    if is_alone and _decay_ms != _NEVER:
        _is_stopped_for_fork = True
        opened[0].call("decay_in_background", _NEVER)


def _decay_in_parent() -> None:
    global _is_stopped_for_fork
    if _is_stopped_for_fork:
        _is_stopped_for_fork = False
        api, forker = ctypes.pythonapi, id(sys._getframe().f_back)
        _native.library.couloir_python_decay_after_fork(
            opened[0].handle, _decay_ms, api.Py_AddPendingCall, api.PyEval_GetFrame, forker
        )


def _decay_in_child() -> None:
    """A child has none of its parent's threads."""
    global _decay_ms, _is_stopped_for_fork
    delay_ms, _decay_ms, _is_stopped_for_fork = _decay_ms, _NEVER, False
    _set_decay(delay_ms)
