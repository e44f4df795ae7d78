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


def name() -> str:
    return _described().get("model name") or platform.machine()


def vector_bytes() -> int:
    flags = _described().get("flags", "").split()
    return 64 if "avx512f" in flags else 32 if "avx2" in flags else 16


@functools.cache
def _described() -> dict[str, str]:
    """Linux's description of the first core."""
    try:
        with Path("/proc/cpuinfo").open() as lines:
            pairs = (x.split(":", 1) for x in itertools.takewhile(lambda line: ":" in line, lines))
            return {key.strip(): value.strip() for key, value in pairs}
    except OSError:
        return {}
