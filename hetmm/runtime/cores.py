"""Holds BLAS to its share of the cores while it runs beside devices."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hetmm.host.processor import blas_pools, blas_threads
from hetmm.planning.cost import BLAS_SHARE_OF_CORES


class _Limit:
    """It is the whole process's, so the first job to come sets it and the last to go lifts it."""

    def __init__(self) -> None:
        self._limiter: Any = None
        self.reset()

    def reset(self) -> None:
        self._lock, self._jobs = threading.Lock(), 0
        self._lift()

    @contextmanager
    def held(self, cores: int) -> Iterator[None]:
        with self._lock:
            if not self._jobs:
                pools = blas_pools()
                allowed = (pool["num_threads"] for pool in pools.info())
                share = max(1, int(cores * BLAS_SHARE_OF_CORES))
                self._limiter = pools.limit(limits=min(share, blas_threads(), *allowed))
            self._jobs += 1
        try:
            yield
        finally:
            with self._lock:
                self._jobs -= 1
                if not self._jobs:
                    self._lift()

    def _lift(self) -> None:
        if self._limiter:
            self._limiter.restore_original_limits()
            self._limiter = None


_limit = _Limit()
leaving_some = _limit.held

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_limit.reset)
