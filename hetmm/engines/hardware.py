"""The way to OpenCL: nothing heavy is imported until it is asked for, and never after a fork."""

from __future__ import annotations

import ctypes
import importlib
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from hetmm.host.threads import uninterrupted
from hetmm.profiles.schema import Device, DeviceProfile

if TYPE_CHECKING:
    from hetmm.engines.protocol import Engine
    from hetmm.host.copier import Channel

forked = False
"""This process was forked from one that may have used OpenCL, so its drivers would hang."""


def abandon(inherited: object) -> None:
    """Never free this, even at exit: in a forked child, that would call the parent's driver."""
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
    return [] if forked else uninterrupted(lambda: _opencl("discovery").devices())


def why_no_devices() -> str:
    if forked:
        return "OpenCL does not survive a fork. Start this process with the 'spawn' method."
    return uninterrupted(lambda: _opencl("discovery").why_no_devices())


def open_engine(
    name: str, device: Device, profile: DeviceProfile, channels: tuple[Channel, Channel]
) -> Engine:
    return _opencl("engine").OpenCLEngine(name, device, profile, channels)


def pinned_array(device: Device, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | None:
    """None if the driver will not pin that much."""
    return uninterrupted(lambda: _opencl("pinned").empty(device, shape, dtype))


def _opencl(module: str) -> ModuleType:
    return importlib.import_module(f"hetmm.engines.opencl.{module}")
