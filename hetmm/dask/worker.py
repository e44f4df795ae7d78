"""What runs in a worker process."""

from __future__ import annotations

import inspect
import os
import socket
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.base import tokenize

from hetmm.operands.arguments import summed_in
from hetmm.runtime.options import Options
from hetmm.scheduler import Scheduler, default_scheduler

_schedulers: dict[str, Scheduler] = {}
_lock = threading.Lock()


@dataclass(frozen=True)
class Recipe:
    """Scheduler options on their way to the workers. Each process makes one scheduler of them."""

    options: Mapping[str, Any]
    token: str

    @classmethod
    def checked(cls, options: Mapping[str, Any]) -> Recipe:
        """Device indices are left for the workers to check, as this machine may have none."""
        given = inspect.signature(Scheduler).bind(**options)
        given.apply_defaults()
        checked = Options.checked(**given.arguments)
        options = dict(options)
        for name in options.keys() & {"devices", "trace"}:
            if options[name] is not None:
                options[name] = getattr(checked, name)
        return cls(options, tokenize(options))

    def scheduler(self) -> Scheduler:
        if not self.options:
            return default_scheduler()
        with _lock:
            if self.token not in _schedulers:
                options = dict(self.options)
                if path := options.get("trace"):
                    process = f"{socket.gethostname()}.{os.getpid()}"
                    options["trace"] = path.with_stem(f"{path.stem}.{process}")
                _schedulers[self.token] = Scheduler(**options)
            return _schedulers[self.token]


def add_product(
    recipe: Recipe, dtype: np.dtype, a: Any, b: Any, total: np.ndarray | None = None
) -> np.ndarray:
    """`total + a @ b` as a new array: dask may run a task again on the same inputs."""
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    result = np.empty((*stack, a.shape[-2], b.shape[-1]), summed_in(dtype))
    recipe.scheduler().gemm(a, b, result)
    if total is not None:
        with np.errstate(all="ignore"):
            result += total
    return result


def finish(dtype: np.dtype, total: np.ndarray, *others: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return sum(others, start=total).astype(dtype, copy=False)
