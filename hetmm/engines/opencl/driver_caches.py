"""Keeps the caches of pyopencl and PoCL from failing a product when damaged or read-only."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator

import platformdirs
import pyopencl as cl

# pyopencl's one switch for its caches is private. If it goes, they are merely left on.
_SWITCH = "_PYOPENCL_NO_CACHE"
_switching = threading.Lock()


@contextlib.contextmanager
def without_pyopencls() -> Iterator[None]:
    """Wraps the making of a kernel, which consults a cache on disk. Keep it from Ctrl-C."""
    with _switching:
        found = getattr(cl, _SWITCH, False) or not _pyopencls_opens()
        setattr(cl, _SWITCH, True)
        try:
            yield
        finally:
            setattr(cl, _SWITCH, found)


def _pyopencls_opens() -> bool:
    """It opens on import or never. If it cannot, it stays off, since it would fail anyone."""
    if "pyopencl.invoker" in sys.modules:
        return True
    if not _is_writable(platformdirs.user_cache_dir("pytools", "pytools")):
        return False
    try:
        importlib.import_module("pyopencl.invoker")
    except Exception:
        return False
    return True


@contextlib.contextmanager
def starting_drivers() -> Iterator[None]:
    """Wraps the first listing of devices, which is when PoCL reads its settings."""
    with contextlib.ExitStack() as stack:
        # A damaged entry in PoCL's cache aborts the process, which no caller could recover from.
        stack.enter_context(_by_default("POCL_KERNEL_CACHE", "0"))
        # PoCL lists no device unless it has a folder to write in.
        if "POCL_CACHE_DIR" not in os.environ and not _is_writable(_pocl_folder()):
            with contextlib.suppress(OSError):
                stack.enter_context(_by_default("POCL_CACHE_DIR", _temporary_folder()))
        yield


@contextlib.contextmanager
def _by_default(variable: str, value: str) -> Iterator[None]:
    """Set a variable that is read only once, without leaving it for child processes."""
    was_set = variable in os.environ
    os.environ.setdefault(variable, value)
    try:
        yield
    finally:
        if not was_set:
            del os.environ[variable]


def _pocl_folder() -> str:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.abspath(os.path.join(caches, "pocl", "uncached"))


def _is_writable(folder: str) -> bool:
    """Whether files can be made in it, after making it if need be."""
    while not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)


def _temporary_folder() -> str:
    folder, owner = tempfile.mkdtemp(prefix="hetmm-pocl-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # not in a forked child
            shutil.rmtree(folder, ignore_errors=True)

    return folder
