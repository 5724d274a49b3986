"""Where compiled shims are kept, and which process builds one that is missing."""

import contextlib
import ctypes
import errno
import fcntl
import logging
import os
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from . import _native
from ._native import Error

#: Writes a shim to the path that it is given.
Build = Callable[[Path], None]

# Not inside the package, where the leftovers of an uninstall could still be imported.
BESIDE_PACKAGE = Path(__file__).parent.with_name("couloir.shims")
# A builder that has been stopped, or whose host is cut off from a file server, keeps its lock.
LONGEST_WAIT_SECONDS = 300.0


class ShimError(Error):
    """The C++ shim for the installed torch or torch_npu could not be built."""


def load(file: str, build: Build) -> ctypes.CDLL:
    """Loads the shim of this name. Of the processes that lack it, one builds it and the others wait."""
    cache, refusals = cache_directory(), []
    for folder in (BESIDE_PACKAGE, cache):
        try:
            (folder / file).stat()
            return _native.load(folder / file)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            refusals.append(f"\nNo shim could be loaded from {folder}: {error}")
    try:
        with _writable_folder(cache) as folder, _lock(folder / f"{file}.lock"):
            with contextlib.suppress(OSError):
                # Listing the folder makes an NFS client forget that the file was missing.
                if folder / file in folder.iterdir():
                    return _native.load(folder / file)
            _build_into(folder, file, build)
            return _native.load(folder / file)
    except OSError as error:
        raise ShimError(f"the shim could not be built and loaded: {error}{''.join(refusals)}") from error
    except ShimError as error:
        raise ShimError(f"{error}{''.join(refusals)}") from None


def build_for_all(file: str, build: Build) -> Path:
    """Builds the shim where every user finds it, or failing that in the cache."""
    for folder in (BESIDE_PACKAGE, cache_directory()):
        if _make_writable(folder):
            _build_into(folder, file, build)
            return folder / file
    raise ShimError(f"neither {BESIDE_PACKAGE} nor {folder} can be written to: name a folder in COULOIR_CACHE_DIR")


def cache_directory() -> Path:
    if named := os.environ.get("COULOIR_CACHE_DIR"):
        return Path(named).absolute()
    # Path.expanduser raises for a user with no home, as in many containers.
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home, "couloir") if Path(home).is_absolute() else Path(os.devnull)


def _make_writable(folder: Path) -> bool:
    try:
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        # os.access can be wrong on a network file system.
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def _writable_folder(cache: Path) -> Iterator[Path]:
    """The cache, or else a temporary folder that this user's processes share, or else one for this call."""
    if _make_writable(cache):
        yield cache
        return
    shared = Path(tempfile.gettempdir(), f"couloir-{os.geteuid()}")
    with contextlib.suppress(FileExistsError):
        shared.mkdir(mode=0o700)
    found = shared.lstat()
    # Anybody could have taken the name, and we run what is there.
    if found.st_uid == os.geteuid() and stat.S_ISDIR(found.st_mode) and not found.st_mode & 0o022:
        yield shared
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as own:
        yield Path(own)


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[None]:
    """It only saves work, so where it cannot be had the build goes ahead without it."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            file = stack.enter_context(path.open("ab"))
            deadline = time.monotonic() + LONGEST_WAIT_SECONDS
            while not _try_lock(file.fileno()):
                if time.monotonic() > deadline:
                    logging.getLogger("couloir").warning("%s is still locked, so this process builds too", path)
                    break
                time.sleep(0.1)
        yield


def _try_lock(descriptor: int) -> bool:
    try:
        # This kind works over NFS, ends with its process, and does not pass to a forked child.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        raise
    return True


def _build_into(folder: Path, file: str, build: Build) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, file)
        build(built)
        # The folder decides who may read it. Nobody else may change it, whatever the umask.
        built.chmod(0o755)
        # The rename is atomic, so no process sees half a shim.
        built.replace(folder / file)
