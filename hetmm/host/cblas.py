"""C += A·B in one BLAS call, which `numpy.matmul` cannot express.

It calls the OpenBLAS that NumPy's wheels bring, so there is no second pool of threads. With any
other build of NumPy it is not `available`, and callers add a separate product instead.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

import numpy as np

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
_ROW_MAJOR, _AS_IS, _TRANSPOSED = 101, 111, 112


def available() -> bool:
    return _gemm("f") is not None


def add_product(a: np.ndarray, b: np.ndarray, c: np.ndarray, sign: int = 1) -> None:
    """`c += sign * (a @ b)`, for matrices of one type that BLAS can take as they lie."""
    if _pitch(c)[0] == _TRANSPOSED:
        a, b, c = b.T, a.T, c.T
    (a_order, a_pitch), (b_order, b_pitch), (_, c_pitch) = _pitch(a), _pitch(b), _pitch(c)
    scalars = np.array([[sign], [1]], c.dtype)  # complex ones are passed by address
    alpha, beta = (x.item() if c.dtype.kind == "f" else x.ctypes.data for x in scalars)
    _gemm(c.dtype.char)(
        *(_ROW_MAJOR, a_order, b_order, *c.shape, len(b)),
        *(alpha, a.ctypes.data, a_pitch, b.ctypes.data, b_pitch, beta, c.ctypes.data, c_pitch),
    )


def _pitch(matrix: np.ndarray) -> tuple[int, int]:
    """Whether its lines are its rows, and the entries from one line to the next."""
    (rows, columns), (down, across) = matrix.shape, (x // matrix.itemsize for x in matrix.strides)
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return _AS_IS, max(down, columns)
    return _TRANSPOSED, max(across, rows)


@functools.cache
def _gemm(type_code: str) -> Any:
    """Only these names say how wide the integers are."""
    core = "_core" if np.lib.NumpyVersion(np.__version__).major >= 2 else "core"
    try:
        library = ctypes.CDLL(sys.modules[f"numpy.{core}._multiarray_umath"].__file__)
    except (OSError, KeyError, AttributeError):
        return None
    for vendor in ("scipy_", ""):
        if function := getattr(library, f"{vendor}cblas_{_PREFIXES[type_code]}gemm64_", None):
            scalar = {"f": ctypes.c_float, "d": ctypes.c_double}.get(type_code, ctypes.c_void_p)
            matrix = ctypes.c_void_p, ctypes.c_int64
            sizes = *[ctypes.c_int] * 3, *[ctypes.c_int64] * 3
            function.argtypes = *sizes, scalar, *matrix, *matrix, scalar, *matrix
            function.restype = None
            return function
    return None
