"""The operands of each case, and how its answers are checked where float64 is not enough."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from hetmm.tuning.benchmark import CheckedProduct, Shape

_BAND_ROWS = 128
_WHOLE_LINES = 24  # rows, and as many columns, of an integer product
_GRID_LINES = 96  # their 9216 crossings give a float64 product's error to about 1%
_POISON = 2**31 - 1


@dataclass(frozen=True)
class IntegerShape(Shape):
    """int8 holds genotypes, 0 to 2, summed into int32. Wider types hold -100 to 100."""

    @property
    def tolerance(self) -> float:
        return 0.0


def product_of(shape: Shape) -> CheckedProduct:
    if isinstance(shape, IntegerShape):
        return _IntegerProduct.random(shape)
    product = CheckedProduct.gaussian(shape)
    return _DoubleProduct.refining(product) if shape.dtype == "float64" else product


@dataclass(frozen=True, eq=False)
class _DoubleProduct(CheckedProduct):
    """A float64 reference errs as much as the answers. So a grid of entries has a better one."""

    grid: tuple[np.ndarray, ...]
    leading: np.ndarray
    trailing: np.ndarray

    @classmethod
    def refining(cls, product: CheckedProduct) -> _DoubleProduct:
        rows, columns = _lines(product.shape.m, _GRID_LINES), _lines(product.shape.n, _GRID_LINES)
        a, b = product.a[rows], product.b[:, columns]
        # With so few bits in each entry, `leading` is exact, and `trailing` is too small to err.
        bits = (53 - product.shape.k.bit_length()) // 2
        a_high, b_high = _leading_bits(a, bits), _leading_bits(b, bits)
        with threadpool_limits(1):
            leading, trailing = a_high @ b_high, a_high @ (b - b_high) + (a - a_high) @ b
        return cls(**vars(product), grid=np.ix_(rows, columns), leading=leading, trailing=trailing)

    def error(self, c: np.ndarray) -> float:
        if not (rough := super().error(c)) <= self.shape.tolerance:
            return rough
        difference = c[self.grid] - self.leading - self.trailing
        return math.sqrt(np.square(difference).sum() / np.square(self.leading).sum())


class _IntegerProduct(CheckedProduct):
    """Its sums are far below 2**53, so the float64 reference is exact."""

    @classmethod
    def random(cls, shape: IntegerShape) -> _IntegerProduct:
        a, b = _integers(shape.m, shape.k, shape.dtype), _integers(shape.k, shape.n, shape.dtype, 1)
        out = np.empty((shape.m, shape.n), np.promote_types(shape.dtype, "int32"))
        rows, columns = _lines(shape.m, _WHOLE_LINES), _lines(shape.n, _WHOLE_LINES)
        some_a, some_b = a[rows].astype(float), b[:, columns].astype(float)
        with threadpool_limits(1):
            by_rows = sum(_in_bands(lambda band: some_a[:, band] @ b[band].astype(float), shape.k))
            by_columns = _in_bands(lambda band: a[band].astype(float) @ some_b, shape.m)
        return cls(shape, a, b, out, rows, columns, np.append(by_rows, np.vstack(by_columns)))

    def attempt(
        self, multiply: Callable[[], Any], fetch: Callable[[Any], np.ndarray] = np.asarray
    ) -> tuple[float, float]:
        _in_bands(lambda band: self.out[band].fill(_POISON), self.shape.m)
        start = time.perf_counter()
        answer = multiply()
        seconds = time.perf_counter() - start
        return seconds, self.error(fetch(answer))

    def error(self, c: np.ndarray) -> float:
        """The share of sampled entries that are wrong; inf if any entry is unwritten."""
        if max(_in_bands(lambda band: c[band].max(), self.shape.m)) >= _POISON:
            return math.inf
        return float(np.mean(np.append(c[self.rows], c[:, self.columns]) != self.expected))


def _integers(rows: int, columns: int, dtype: str, seed: int = 0) -> np.ndarray:
    matrix = np.empty((rows, columns), dtype)
    low, high = (0, 2) if dtype == "int8" else (-100, 100)

    def fill(band: slice) -> None:
        random = np.random.default_rng([seed, band.start])
        matrix[band] = random.integers(low, high + 1, matrix[band].shape, np.int16)

    _in_bands(fill, rows)
    return matrix


def _in_bands(work: Callable[[slice], Any], rows: int) -> list[Any]:
    bands = [slice(start, start + _BAND_ROWS) for start in range(0, rows, _BAND_ROWS)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(work, bands))


def _lines(length: int, count: int) -> np.ndarray:
    """Both ends, and others at random."""
    others = np.random.default_rng(length).choice(length, min(length, count - 2), replace=False)
    return np.unique([0, *others, length - 1])


def _leading_bits(matrix: np.ndarray, bits: int) -> np.ndarray:
    """Rounded to multiples of one power of two, of which no entry holds over `2**bits`."""
    unit = 2.0 ** (math.frexp(np.abs(matrix).max())[1] - bits)
    return np.rint(matrix / unit) * unit
