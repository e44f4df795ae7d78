"""The host's processor, as far as it is known without measuring, and BLAS's threads on it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hetmm.host import environment
from hetmm.host.threads import get_ident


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


def thread_pools() -> Any:
    """threadpoolctl's controller of those that are loaded now, which takes milliseconds to find."""
    threadpoolctl = environment.import_without_trace("threadpoolctl", "KMP_DUPLICATE_LIB_OK")
    return threadpoolctl.ThreadpoolController()


@functools.cache
def _blas_pools() -> Any:
    return thread_pools().select(user_api="blas")


def blas_limit() -> int:
    """The most threads that a call of BLAS from this thread may use. MKL has a limit for each."""
    return min((pool["num_threads"] for pool in _blas_pools().info()), default=cores())


_limit_owner: dict[None, int] = {}


@contextlib.contextmanager
def blas_held_to(threads: int) -> Iterator[None]:
    """The limit may be the process's, so one that another thread has set here is left alone."""
    me, pools = get_ident(), _blas_pools()
    if _limit_owner or _limit_owner.setdefault(None, me) != me:
        yield
        return
    try:
        with pools.limit(limits=min(threads, blas_limit())):
            yield
    finally:
        _limit_owner.clear()


@functools.cache
def name() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in itertools.takewhile(str.strip, lines):  # of the first core
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def vector_bytes() -> int:
    extensions = np.show_config("dicts")["SIMD Extensions"]
    found = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    return 64 if found & {"AVX512F", "X86_V4"} else 32 if found & {"AVX2", "X86_V3"} else 16
