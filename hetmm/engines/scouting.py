"""Lists the devices from another process, so that drivers are loaded here only to be used.

Listing loads every driver that is installed. One may take hundreds of megabytes of addresses, or
abort when it cannot start its threads. But to list twice would delay a GPU by half a second. So
once a device has been used with the same drivers and settings, later processes list for themselves.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import pickle
import sys
from pathlib import Path

from hetmm.host import cache, children
from hetmm.profiles.schema import Device

_SETTINGS = "OCL_", "OPENCL_", "POCL_", "RUSTICL_", "LD_"


def is_needed() -> bool:
    return children.are_possible() and (_memory_is_limited() or not _note().exists())


def note_use() -> None:
    """A device has started in this process."""
    if children.are_possible() and not (note := _note()).exists():
        cache.write(note, b"")


def survey() -> tuple[list[Device], str] | None:
    """The devices, and the reason if there are none. None if a process cannot be started."""
    try:
        reader, writer = os.pipe()
        with open(reader, "rb") as answers:
            with open(writer, "wb"):
                scout = children.spawn(__name__, {1: writer})
            try:
                return pickle.load(answers)
            except (EOFError, pickle.UnpicklingError):
                limit = ", perhaps for the limit on memory" * _memory_is_limited()
                return [], f"A driver ended the process that listed the devices{limit}."
            finally:
                children.reap(scout)
    except OSError:
        return None


def _memory_is_limited() -> bool:
    import resource

    kinds = resource.RLIMIT_AS, resource.RLIMIT_DATA
    return any(resource.getrlimit(kind)[0] != resource.RLIM_INFINITY for kind in kinds)


def _note() -> Path:
    """Named by where loaders look for drivers, and by when those places last changed."""
    settings = sorted(each for each in os.environ.copy().items() if each[0].startswith(_SETTINGS))
    package = importlib.util.find_spec("pyopencl")
    places = [
        *("/etc/ld.so.cache", "/etc/OpenCL/vendors", f"{sys.prefix}/etc/OpenCL/vendors"),
        *(f"{x}/.libs" for x in (package and package.submodule_search_locations) or ()),
        *os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep),
        os.environ.get("OCL_ICD_VENDORS", ""),
    ]
    changes = []
    for place in places:
        with contextlib.suppress(OSError):
            changes.append((place, os.stat(place).st_mtime_ns))
    return cache.file_for("drivers", settings, changes, os.uname().release)


def main() -> None:
    """The other process. It answers on its standard output."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # a driver may print
        discovery = importlib.import_module("hetmm.engines.opencl.discovery")
        devices = discovery.devices()
        pickle.dump((devices, "" if devices else discovery.why_no_devices()), answers)
