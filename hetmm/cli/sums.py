"""The type of a product of files: NumPy's, or a wider one if that does not hold the sums."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hetmm.cli.factors import Factors
from hetmm.cli.files.blocks import boxes

_WIDER = {"float16": "float32", "float32": "float64", "complex64": "complex128"}


class Extent(NamedTuple):
    largest: Any
    """The greatest finite magnitude, of a real or an imaginary part. For integers it is exact."""
    finite: bool


def extent(data: Any) -> Extent:
    """From one pass over an array or a store."""
    if isinstance(data, np.ndarray) and data.ndim > 1 and data.strides[0] < data.strides[-1]:
        data = data.T
    largest, finite = 0, True
    for box in boxes(data):
        block = np.asarray(data[box])
        if block.dtype == np.float16:
            block = block.astype(np.float32)  # which NumPy compares many times faster
        for part in (block.real, block.imag) if block.dtype.kind == "c" else (block,):
            ends = part.min(), part.max()
            if not np.isfinite(ends).all():
                finite, ends = False, (0, abs(part).max(where=np.isfinite(part), initial=0))
            largest = max(largest, *(abs(np.asarray(end).item()) for end in ends))
    return Extent(largest, finite)


class _Redo(Exception):
    """The result is to be discarded, and computed again in this type."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype


def in_fitting_type(attempt: Callable[[np.dtype | None], None]) -> None:
    """Call it with None. If `Sums.check` then finds another type, call it again with that."""
    try:
        attempt(None)
    except _Redo as redo:
        attempt(redo.with_traceback(None).dtype)  # the traceback held the first result


class Sums:
    """Integers wrap without a trace, so they are bounded beforehand. Floats are checked after."""

    def __init__(self, factors: Factors, measure: Callable[[Any], Extent] = extent) -> None:
        self._factors, self._measure = factors, measure

    def first_type(self) -> np.dtype:
        """The type to compute in. `check` says afterwards whether it was the right one."""
        dtype = self._factors.dtype
        if dtype.kind not in "iu" or self._bound <= np.iinfo(dtype).max:
            return dtype
        if self._factors.asked:
            message = f"sums may reach {self._bound}, and wrap around in --dtype {dtype}"
            warnings.warn(message, stacklevel=1)
            return dtype
        # If the bound passes 64 bits, the sums still may not. Floats show how large they are.
        return self._holding(self._bound) or np.dtype(np.float64)

    def check(self, c: Any) -> None:
        """Has `in_fitting_type` start again if another type is needed. Raises if none will do."""
        if self._factors.asked or c.dtype.kind not in "fc":
            return
        largest, finite = self._measure(c)
        if self._factors.dtype.kind in "iu":
            rounding = self._bound * self._factors.k * math.ulp(1)
            if exact := self._holding(math.ceil(largest) + math.ceil(rounding)):
                raise _Redo(exact)
            raise ValueError(
                f"the sums may reach {largest + rounding:.3g}, and overflow 64-bit integers; "
                "--dtype float64 rounds them"
            )
        limits, wider = np.finfo(c.dtype), _WIDER.get(c.dtype.name)
        tiny = limits.smallest_normal.item()
        overflowed = not finite and self._bound > limits.max.item()
        if wider and (overflowed or (largest < tiny and 0 < self._term < tiny)):
            raise _Redo(np.dtype(wider))
        if overflowed:
            raise ValueError(
                f"the sums overflow {c.dtype}; scale an operand, or accept inf with "
                f"--dtype {c.dtype}"
            )

    @cached_property
    def _term(self) -> Any:
        """No product of two finite entries is larger. This reads each operand once."""
        sizes = [self._measure(each).largest for each in self._factors.stored]
        return sizes[0] * sizes[-1] * (2 if self._factors.dtype.kind == "c" else 1)

    @property
    def _bound(self) -> Any:
        return self._factors.k * self._term

    def _holding(self, bound: int) -> np.dtype | None:
        least = self._factors.dtype
        types = [np.dtype(f"{least.kind}{size}") for size in (2, 4, 8) if size >= least.itemsize]
        return next((each for each in types if bound <= np.iinfo(each).max), None)
