"""The way to OpenCL: nothing heavy is imported until it is asked for, and never after a fork."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from hetmm.host import environment
from hetmm.host.threads import uninterrupted

if TYPE_CHECKING:
    import numpy as np

    from hetmm.engines.protocol import Engine
    from hetmm.host.copier import Channel
    from hetmm.profiles.schema import Device, DeviceProfile

forked = False
"""This process was forked from one that may have used OpenCL, so its drivers would hang."""


def abandon(inherited: object) -> None:
    """Never free this, even at exit: in a forked child, that would call the parent's driver."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _after_fork() -> None:
    global forked
    forked = forked or "pyopencl" in sys.modules
    if discovery := sys.modules.get("hetmm.engines.opencl.discovery"):
        abandon(vars(discovery).copy())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def devices() -> list[Device]:
    """Every OpenCL device, GPUs first. There are none in a child forked after OpenCL was used."""
    return [] if forked else uninterrupted(_devices)


def why_no_devices() -> str:
    if forked:
        return "OpenCL does not survive a fork. Start this process with the 'spawn' method."
    scouted = uninterrupted(_scouted)
    return scouted[1] if scouted else uninterrupted(lambda: _opencl("discovery").why_no_devices())


def open_engine(
    name: str, device: Device, profile: DeviceProfile, channels: tuple[Channel, Channel]
) -> Engine:
    _load_drivers()
    return _opencl("engine").OpenCLEngine(name, device, profile, channels)


def pinned_array(device: Device, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | None:
    """None if the driver will not pin that much."""
    uninterrupted(_load_drivers)
    return uninterrupted(lambda: _opencl("pinned").empty(device, shape, dtype))


def _devices() -> list[Device]:
    return list(scouted[0]) if (scouted := _scouted()) else _opencl("discovery").devices()


@functools.cache
def _scouted() -> tuple[list[Device], str] | None:
    """What another process found, unless this one is to list the devices itself."""
    from hetmm.engines import scouting

    return scouting.survey() if "pyopencl" not in sys.modules and scouting.is_needed() else None


@functools.cache
def _load_drivers() -> None:
    from hetmm.engines import scouting

    _opencl("discovery").devices()
    scouting.note_use()


def _opencl(module: str) -> ModuleType:
    environment.import_without_trace("pyopencl", "PYOPENCL_HOME")
    return importlib.import_module(f"hetmm.engines.opencl.{module}")
