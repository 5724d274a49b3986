"""What `install()` returns."""

from collections.abc import Callable


class Installation:
    """An installed allocator. It stays installed unless it is used in a `with` block or uninstalled."""

    def __init__(self, undo: Callable[[], None]) -> None:
        self._undo = [undo]

    def uninstall(self) -> None:
        """Undoes this call of `install()`. Memory that couloir gave out stays valid, and goes back to it."""
        while self._undo:
            self._undo.pop()()

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *exception: object) -> None:
        self.uninstall()
