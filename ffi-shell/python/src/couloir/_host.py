"""The pool that NumPy and PyTorch share."""

import ctypes
from collections.abc import Mapping

from . import _native, _settings

_BACKEND_HOST = 3

opened: list[_native.Pool] = []
_chosen: dict[str, object] = {}


def pool(settings: Mapping[str, object] | None = None) -> _native.Pool:
    """Opens it on first use, whatever COULOIR_BACKEND says. Only that call's `settings` count."""
    parsed = _settings.parse(settings or {})
    with _native.process_lock(__name__):
        if not opened:
            config, handle = _settings.to_config(parsed), _native.Handle()
            config.backend = _BACKEND_HOST
            _native.check(_native.library.couloir_pool_open(ctypes.byref(config), ctypes.byref(handle)))
            opened.append(_native.Pool(handle))
            _chosen.update(parsed)
    _settings.ensure_unchanged(_chosen, parsed)
    return opened[0]
