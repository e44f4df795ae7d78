"""Caches kernels where a driver may not, and keeps damaged or read-only caches from doing harm."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import linecache
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator

import platformdirs
import pyopencl as cl

from hetmm.host import cache, environment, signals
from hetmm.host.threads import Lock

# pyopencl's one switch for its caches is private. If it goes, they are merely left on.
_SWITCH = "_PYOPENCL_NO_CACHE"
_switching = Lock()
_GENERATED = "<generated"  # how pytools names code in `linecache`, from which it never removes any


def built(
    context: cl.Context, source: str, build: Callable[[bytes | None], cl.Program]
) -> cl.Program:
    """`build` makes the program from a binary, or from its source if it is given None.

    NVIDIA's driver keeps machine code, which is better than the PTX that it gives as a binary. For
    a CPU, PoCL would compile every kernel anew to give one. All other devices' are kept here.
    """
    device = context.devices[0]
    with signals.kept():
        if device.type & cl.device_type.CPU or "NVIDIA" in device.platform.name:
            return build(None)
        options = sorted(x for x in os.environ.copy().items() if "BUILD_OPTIONS" in x[0])
        driver = device.platform.name, device.platform.version, device.driver_version
        file = cache.file_for("kernel", source, options, device.name, *driver)
        if binary := cache.read(file):
            with contextlib.suppress(cl.Error):
                return build(binary)
        program = build(None)
        with contextlib.suppress(cl.Error):
            cache.write(file, program.binaries[0])
        return program


@contextlib.contextmanager
def without_pyopencls() -> Iterator[None]:
    """Wraps the making of a kernel, which consults a cache on disk. Keep it from Ctrl-C."""
    with _switching:
        found = getattr(cl, _SWITCH, False) or not _pyopencls_opens()
        setattr(cl, _SWITCH, True)
        before = set(linecache.cache)
        try:
            yield
        finally:
            setattr(cl, _SWITCH, found)
            for name in set(linecache.cache) - before:
                if name.startswith(_GENERATED):
                    linecache.cache.pop(name, None)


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
        if "POCL_KERNEL_CACHE" not in os.environ:
            stack.enter_context(environment.for_libraries("POCL_KERNEL_CACHE", "0"))
        # PoCL sets this for good, and MPI's launcher, for one, would inherit it.
        stack.enter_context(environment.for_libraries("HWLOC_PLUGINS_PATH", os.devnull))
        # PoCL lists no device unless it has a folder to write in.
        if "POCL_CACHE_DIR" not in os.environ and not _is_writable(_pocl_folder()):
            with contextlib.suppress(OSError):
                folder = _temporary_folder()
                stack.enter_context(environment.for_libraries("POCL_CACHE_DIR", folder))
        yield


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
