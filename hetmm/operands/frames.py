"""pandas's rules: operands are matched by their labels, and the result is labelled."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from hetmm.operands.arrays import is_pandas


def are_numeric(a: Any, b: Any) -> bool:
    """Whether pandas would hand these two tables of numbers to BLAS. All else is left to it."""
    if not (is_pandas(a) or is_pandas(b)):
        return False
    pandas = sys.modules["pandas"]
    for each in a, b:
        if type(each) not in (pandas.DataFrame, pandas.Series, np.ndarray):
            return False
        dtypes = set(each.dtypes) if type(each) is pandas.DataFrame else {each.dtype}
        if not all(isinstance(x, np.dtype) and x.kind in "iufc" for x in dtypes):
            return False
    return bool(a.ndim in (1, 2) and b.ndim in (1, 2) and a.shape[-1] == b.shape[0] > 0)


def values(a: Any, b: Any) -> tuple[np.ndarray, np.ndarray]:
    """The two arrays, with the rows of `b` in the order of the columns of `a`."""
    if is_pandas(a) and is_pandas(b) and not (inner := a.axes[-1]).equals(b.index):
        if len(inner.symmetric_difference(b.index)):
            raise ValueError("matrices are not aligned: their inner labels differ")
        b = b.reindex(inner)
    return np.asarray(a), np.asarray(b)


def labelled(result: Any, a: Any, b: Any) -> Any:
    """The product of `values(a, b)`, as `numpy.matmul(a, b)` returns it."""
    pandas = sys.modules["pandas"]
    rows = a.index if isinstance(a, pandas.DataFrame) else None
    columns = b.columns if isinstance(b, pandas.DataFrame) else None
    if rows is None and columns is None:
        return result
    if result.ndim == 2:
        return pandas.DataFrame(result, rows, columns, copy=False)
    name = a.name if isinstance(a, pandas.Series) else None
    return pandas.Series(result, columns if rows is None else rows, name=name, copy=False)
