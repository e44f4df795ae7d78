"""The hardware and software that a result was measured on."""

from __future__ import annotations

import os
import platform
import sys
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_info

import hetmm
from experiments.peers import cublasxt

_PACKAGES = ("hetmm", "numpy", "scipy", "sklearn", "llvmlite", "pyopencl", "cupy", "torch")


def hardware() -> dict[str, Any]:
    return {
        "cpu": _cpu_name(),
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "devices": [
            {"name": device.name, "driver": device.driver, "memory_bytes": device.memory_bytes}
            for device in hetmm.devices()
        ],
    }


def versions() -> dict[str, str | None]:
    """Of everything that the run has used so far; None for the rest."""
    blas = {
        f"{pool['internal_api']} {pool['version']}"
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    }
    return {
        "python": platform.python_version(),
        **{name: _package_version(name) for name in _PACKAGES},
        "blas": ", ".join(sorted(blas)),
        "cublas": cublasxt.version(),
    }


def _package_version(name: str) -> str | None:
    module = sys.modules.get(name)
    return getattr(module, "__version__", None) or getattr(module, "VERSION_TEXT", None)


def _cpu_name() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor())
