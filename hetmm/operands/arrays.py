"""Other libraries' arrays in memory, seen as NumPy's."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import numpy as np

_INTERFACE = "__array_interface__"
_UNMASKED = frozenset({bool, int, float, complex, np.ndarray, *np.sctypeDict.values()})


def is_pandas(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, (pandas.DataFrame, pandas.Series))


def is_sparse(value: Any) -> bool:
    return any(hasattr(type(value), name) for name in ("nnz", "todense", "toarray"))


def exports_memory(value: Any) -> bool:
    """Whether it offers its entries by DLPack, the array interface or the buffer protocol."""
    # A store that forwards its attributes to an array may still give other values when sliced.
    if hasattr(type(value), "__dlpack__") or inspect.getattr_static(value, _INTERFACE, None):
        return True
    try:
        memoryview(value).release()
    except TypeError:
        return False
    return True


def dense(value: Any) -> np.ndarray:
    """A plain array, with no copy if none is needed. What would lose its meaning is refused."""
    if hasattr(type(value), "__dask_graph__"):  # its own conversion would drop a mask
        value = value.compute()
    if (kind := type(value)) is np.ndarray:
        return np.asarray(value)
    if is_sparse(value):
        raise TypeError(f"cannot multiply a sparse {kind.__name__}: pass a dense array")
    # `__array__` comes first, so that a library refuses here what it refuses to NumPy.
    if hasattr(kind, "__dlpack__") and not hasattr(kind, "__array__"):
        return np.from_dlpack(value)
    array = np.asanyarray(value)  # first, since it refuses a list that holds itself
    refuse_masked(value if isinstance(value, (list, tuple)) else array)
    return np.asarray(array)


def refuse_masked(value: Any) -> None:
    """Lists are searched, since NumPy drops the masks of the arrays in them."""
    if isinstance(value, (list, tuple)):
        if not _UNMASKED.issuperset(map(type, value)):
            for each in value:
                refuse_masked(each)
    elif isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise TypeError(
            f"cannot use a {type(value).__name__} that has masked entries: "
            "give them a value, as numpy.ma.filled does"
        )


def own_memory(value: Any) -> np.ndarray | None:
    """A view through which to write to `value`, or None if it would only hand out copies."""
    if isinstance(value, np.ndarray):
        return dense(value)
    if isinstance(value, np.generic) or not exports_memory(value):
        return None
    view = dense(value)
    return view if not view.size or np.may_share_memory(view, dense(value)) else None
