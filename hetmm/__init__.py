"""Multiplies host-resident matrices of any size on every engine in the machine.

The names below are the public interface. Everything else is private, and may change.
"""

from hetmm.accel import accelerate
from hetmm.accel import load_ipython_extension as load_ipython_extension
from hetmm.accel import unload_ipython_extension as unload_ipython_extension
from hetmm.batch import Batch
from hetmm.engines.hardware import devices
from hetmm.errors import DeviceError, DeviceWarning
from hetmm.planning.plan import Plan
from hetmm.profiles.schema import Device
from hetmm.runtime.report import Report
from hetmm.scheduler import Scheduler, configure, default_scheduler, empty, gemm, keep, matmul, plan

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Device",
    "DeviceError",
    "DeviceWarning",
    "Plan",
    "Report",
    "Scheduler",
    "accelerate",
    "configure",
    "default_scheduler",
    "devices",
    "empty",
    "gemm",
    "keep",
    "matmul",
    "plan",
]
