"""Multiplies host-resident matrices of any size on every engine in the machine.

The names below are the public interface. Everything else is private, and may change.

Each is imported when it is first used. So importing hetmm does not load NumPy, which reads settings
such as `OPENBLAS_NUM_THREADS` as it loads.
"""

from hetmm.host import imports as _imports

_imports.keep_apart()

import importlib as _importlib  # noqa: E402
import typing as _typing  # noqa: E402

from hetmm.engines.hardware import devices  # noqa: E402  # which watches for forks from now on
from hetmm.errors import DeviceError, DeviceWarning  # noqa: E402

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

_HOMES = {
    "accel": ("accelerate",),
    "accel.notebook": ("load_ipython_extension", "unload_ipython_extension"),
    "batch": ("Batch",),
    "planning.plan": ("Plan",),
    "profiles.schema": ("Device",),
    "runtime.report": ("Report",),
    "scheduler": (
        *("Scheduler", "configure", "default_scheduler"),
        *("empty", "gemm", "keep", "matmul", "plan"),
    ),
}

if _typing.TYPE_CHECKING:
    from hetmm.accel import accelerate
    from hetmm.batch import Batch
    from hetmm.planning.plan import Plan
    from hetmm.profiles.schema import Device
    from hetmm.runtime.report import Report
    from hetmm.scheduler import (
        Scheduler,
        configure,
        default_scheduler,
        empty,
        gemm,
        keep,
        matmul,
        plan,
    )
else:

    def __getattr__(name: str) -> object:
        if name in ("linalg", *_HOMES):
            return _importlib.import_module(f"hetmm.{name}")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(_importlib.import_module(f"hetmm.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'hetmm' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
