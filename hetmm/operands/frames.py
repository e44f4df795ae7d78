"""pandas's rules: operands are matched by their labels, and the result is labelled."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from hetmm.operands.arrays import is_pandas
from hetmm.operands.delegation import overrides_numpy
from hetmm.operands.kept import Kept
from hetmm.operands.stores import is_store


def are_numeric(a: Any, b: Any, out: Any = None) -> bool:
    """Whether pandas would hand these two tables of numbers to BLAS. All else is left to it."""
    if not (is_pandas(a) or is_pandas(b)):
        return False
    # Given `out`, pandas aligns two tables as it would for a sum.
    if out is not None and (overrides_numpy(out) or (is_pandas(a) and is_pandas(b))):
        return False
    return _holds_numbers(a) and _holds_numbers(b) and a.shape[-1] == b.shape[0] > 0


def _holds_numbers(value: Any) -> bool:
    pandas = sys.modules["pandas"]
    sliced = is_store(value) and not overrides_numpy(value)
    if not (sliced or type(value) in (pandas.DataFrame, pandas.Series, np.ndarray, Kept)):
        return False
    dtypes = set(value.dtypes) if type(value) is pandas.DataFrame else {value.dtype}
    numeric = all(isinstance(x, np.dtype) and x.kind in "iufc" for x in dtypes)
    return numeric and len(value.shape) in (1, 2)


def values(a: Any, b: Any) -> tuple[Any, Any]:
    """The two without labels, with the rows of `b` in the order of the columns of `a`."""
    if is_pandas(a) and is_pandas(b) and not (inner := a.axes[-1]).equals(b.index):
        if len(inner.symmetric_difference(b.index)):
            raise ValueError("matrices are not aligned: their inner labels differ")
        b = b.reindex(inner)
    return np.asarray(a) if is_pandas(a) else a, np.asarray(b) if is_pandas(b) else b


def labelled(result: Any, a: Any, b: Any) -> Any:
    """The product of `values(a, b)`, as `numpy.matmul(a, b)` returns it."""
    pandas = sys.modules["pandas"]
    rows = a.index if isinstance(a, pandas.DataFrame) else None
    columns = b.columns if isinstance(b, pandas.DataFrame) else None
    if (rows is None and columns is None) or not isinstance(result, np.ndarray) or result.ndim > 2:
        return result
    if result.ndim == 2:
        return pandas.DataFrame(result, rows, columns, copy=False)
    name = a.name if isinstance(a, pandas.Series) else None
    return pandas.Series(result, columns if rows is None else rows, name=name, copy=False)
