"""What can be learnt about the host's processor without measuring it."""

from __future__ import annotations

import functools
import os
import platform
from pathlib import Path
from typing import Any


def cores() -> int:
    """The cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def blas_threads() -> int:
    """The threads that BLAS will use, going by the variables that it reads."""
    for variable in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"):
        value = os.environ.get(variable, "")
        if value.isdecimal() and int(value) > 0:
            return min(int(value), cores())
    return cores()


@functools.cache
def blas_pools() -> Any:
    """threadpoolctl's controller of BLAS's threads. Finding them takes a millisecond or more."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def name() -> str:
    return _described().get("model name") or platform.machine()


def vector_bytes() -> int:
    flags = _described().get("flags", "").split()
    return 64 if "avx512f" in flags else 32 if "avx2" in flags else 16


@functools.cache
def _described() -> dict[str, str]:
    """Linux's description of the first core."""
    fields = {}
    try:
        with Path("/proc/cpuinfo").open() as lines:
            for line in lines:
                key, colon, value = line.partition(":")
                if not colon:
                    break
                fields[key.strip()] = value.strip()
    except OSError:
        pass
    return fields
