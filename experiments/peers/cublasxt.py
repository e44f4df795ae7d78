"""NVIDIA's own host-to-host GEMM, through ctypes, with pinning on and at its best tile size."""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from experiments.peers.sweep import Refused, time_at_best
from experiments.stopwatch import Missing, Skipped, Stopwatch, Timing
from hetmm.tuning.benchmark import CheckedProduct

_TILES = (1024, 2048, 4096, 8192, 16384)

_NO_TRANSPOSE = c_int(0)
_LOWER_TRIANGLE = c_int(0)
_PINNING_ENABLED = c_int(1)
_ROUTINES: dict[str, tuple[str, str, Any]] = {
    "float32": ("cublasXtSgemm", "cublasXtSsyrk", ctypes.c_float),
    "float64": ("cublasXtDgemm", "cublasXtDsyrk", ctypes.c_double),
}


def time_cublasxt(product: CheckedProduct, stopwatch: Stopwatch) -> Timing:
    shape = product.shape
    if shape.dtype not in _ROUTINES:
        raise Skipped(f"cuBLASXt has no {shape.dtype}")
    _, middle, longest = sorted((shape.m, shape.n, shape.k))
    tiles = [tile for tile in _TILES if tile <= longest] or [_TILES[0]]
    with ExitStack() as stack:

        def prepare(tile: int) -> Callable[[], np.ndarray]:
            handle = stack.enter_context(closing(_Handle(tile)))
            return functools.partial(handle.multiply, product)

        return time_at_best(product, stopwatch, "tile", tiles, min(middle // 2, 8192), prepare)


def version() -> str | None:
    """The version of the cuBLAS that is timed, if this run has loaded one."""
    if not _library.cache_info().currsize:
        return None
    parts = [c_int(), c_int(), c_int()]
    for which, part in enumerate(parts):
        _call("cublasGetProperty", c_int(which), byref(part))
    return ".".join(str(part.value) for part in parts)


class _Handle:
    """A cuBLASXt context on the first GPU. It reads our row-major arrays as their transposes."""

    def __init__(self, tile: int) -> None:
        self._handle = c_void_p()
        _call("cublasXtCreate", byref(self._handle))
        _call("cublasXtDeviceSelect", self._handle, c_int(1), (c_int * 1)(0))
        _call("cublasXtSetBlockDim", self._handle, c_int(tile))
        _call("cublasXtSetPinningMemMode", self._handle, _PINNING_ENABLED)

    def close(self) -> None:
        _call("cublasXtDestroy", self._handle)

    def multiply(self, product: CheckedProduct) -> np.ndarray:
        shape, out = product.shape, product.out
        gemm, syrk, scalar = _ROUTINES[shape.dtype]
        one, zero = byref(scalar(1)), byref(scalar(0))
        m, n, k = c_size_t(shape.m), c_size_t(shape.n), c_size_t(shape.k)
        a, b, c = (c_void_p(array.ctypes.data) for array in (product.a, product.b, out))
        if shape.gram:
            # Its lower triangle is our upper one.
            flags = (_LOWER_TRIANGLE, _NO_TRANSPOSE)
            _call(syrk, self._handle, *flags, n, k, one, b, n, zero, c, n)
            np.copyto(out, out.T, where=np.tri(shape.n, k=-1, dtype=bool))
        else:
            # It computes the transpose of C, as Bᵀ times Aᵀ.
            flags = (_NO_TRANSPOSE, _NO_TRANSPOSE)
            _call(gemm, self._handle, *flags, n, m, k, one, b, n, a, k, zero, c, n)
        return out


def _call(function: str, *arguments: Any) -> None:
    """Call into cuBLAS. No prototypes are declared, so every argument must be a ctypes value."""
    status = getattr(_library(), function)(*arguments)
    if status != 0:
        raise Refused(f"{function} returned status {status}")


@functools.cache
def _library() -> ctypes.CDLL:
    for path in _library_paths():
        try:
            return ctypes.CDLL(str(path))
        except OSError:
            continue
    raise Missing("libcublas was not found")


def _library_paths() -> Iterator[Path | str]:
    """The wheel's copy first: a process holds one, and PyTorch and CuPy expect that one."""
    for folder in sys.path:
        yield from sorted(Path(folder).glob("nvidia/*/lib/libcublas.so.*"), reverse=True)
    if name := ctypes.util.find_library("cublas"):
        yield name
    yield from sorted(Path("/usr/local/cuda/lib64").glob("libcublas.so*"))
