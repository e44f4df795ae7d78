"""Keeps the caches of pyopencl and PoCL from failing a product when damaged or read-only."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import os
import shutil
import tempfile
from collections.abc import Iterator


def disarm() -> None:
    """Import pyopencl without its caches, which raise errors. GPU drivers have their own."""
    # A damaged entry in PoCL's cache aborts the process, which no caller could recover from.
    os.environ.setdefault("POCL_KERNEL_CACHE", "0")
    with _by_default("PYOPENCL_NO_CACHE", "1"):
        importlib.import_module("pyopencl")


@contextlib.contextmanager
def somewhere_to_compile() -> Iterator[None]:
    """Wraps the first listing of devices. PoCL lists none unless it has a folder to write in."""
    with contextlib.ExitStack() as stack:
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
