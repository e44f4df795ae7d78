"""The module-level functions, and the default scheduler behind them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from hetmm import hardware
from hetmm.planning.plan import Plan
from hetmm.scheduler import Scheduler

_default: dict[None, Scheduler] = {}
"""A dict: `setdefault` settles a race between threads, with no lock for a fork to inherit."""


def default_scheduler() -> Scheduler:
    """The scheduler that the module-level functions use."""
    return _default.get(None) or _default.setdefault(None, Scheduler())


def checked_scheduler(given: Any) -> Scheduler | None:
    """A front end's `scheduler` argument. None stands for the default one."""
    if not (given is None or isinstance(given, Scheduler)):
        raise TypeError(f"scheduler must be a hetmm.Scheduler, not {type(given).__name__}")
    return given


def configure(**options: Any) -> Scheduler:
    """Replace the default scheduler with `Scheduler(**options)`, and return that."""
    scheduler, old = Scheduler(**options), _default.get(None)
    _default[None] = scheduler
    if old:
        old.close()
    return scheduler


def matmul(a: Any, b: Any, out: Any = None, *, precision: str | None = None) -> Any:
    """The matrix product, by the rules of `numpy.matmul`, on whichever engines are fastest.

    >>> matmul([[1, 2], [3, 4]], [1, 1])
    array([3, 7])
    """
    return default_scheduler().matmul(a, b, out, precision=precision)


def gemm(
    a: Any,
    b: Any,
    c: Any,
    *,
    alpha: complex = 1.0,
    beta: complex = 0.0,
    precision: str | None = None,
) -> Any:
    """`c = alpha * (a @ b) + beta * c`, in place. Returns `c`. To transpose, pass `a.T`."""
    return default_scheduler().gemm(a, b, c, alpha=alpha, beta=beta, precision=precision)


def plan(
    m: int, n: int, k: int, dtype: npt.DTypeLike = "float32", *, precision: str | None = None
) -> Plan:
    """How an m × k by k × n product would run. Nothing is multiplied."""
    return default_scheduler().plan(m, n, k, dtype, precision=precision)


def empty(
    shape: int | Sequence[int],
    dtype: npt.DTypeLike = "float32",
    *,
    scheduler: Scheduler | None = None,
) -> np.ndarray:
    """An uninitialised array that the scheduler's first device copies with no staging.

    It outlives the scheduler. It is an ordinary array where there is no device with memory of its
    own, or the driver will not pin that much.
    """
    scheduler = checked_scheduler(scheduler)
    ordinary = np.empty(shape, dtype)  # checks the arguments, and touches no page
    device = next(iter((scheduler or default_scheduler())._inventory.devices.values()), None)
    if device is None or device.shares_host_memory or hardware.forked:
        return ordinary
    if ordinary.dtype.kind not in "fc" or not 0 < ordinary.nbytes <= device.max_buffer_bytes:
        return ordinary
    pinned = hardware.pinned_array(device, ordinary.shape, ordinary.dtype)
    return ordinary if pinned is None else pinned
