"""The libraries that hetmm is compared with. Each writes into the preallocated host array."""

from __future__ import annotations

import importlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from experiments.peers.cases import NUMPY
from experiments.peers.cublasxt import time_cublasxt
from experiments.peers.pinned import time_pipeline
from experiments.peers.products import IntegerShape
from experiments.stopwatch import Missing, Skipped, Stopwatch, Timing
from hetmm.tuning.benchmark import CheckedProduct, let_blas_rest

_NUMPY_PATIENCE_SECONDS = 3.0
_NUMPY_INTEGER_FLOPS = 2 * 1024**3  # a few seconds of its plain loop


def time_numpy(product: CheckedProduct, stopwatch: Stopwatch) -> Timing:
    try:
        if isinstance(product.shape, IntegerShape):
            if product.shape.flops > _NUMPY_INTEGER_FLOPS:
                raise Skipped("NumPy has no BLAS for integers")
        elif (seconds := product.shape.flops / _numpy_rate(product)) > _NUMPY_PATIENCE_SECONDS:
            raise Skipped(f"a run would take about {seconds:.0f} s")
        return stopwatch.time(product, lambda: np.matmul(product.a, product.b, out=product.out))
    finally:
        let_blas_rest()


def time_cupy(product: CheckedProduct, stopwatch: Stopwatch) -> Timing:
    _skip_integers(product)
    with cupy_session() as cupy:

        def round_trip() -> np.ndarray:
            a, b = _upload(product, cupy.asarray)
            (a @ b).get(out=product.out)
            return product.out

        return stopwatch.time(product, round_trip)


def time_torch(product: CheckedProduct, stopwatch: Stopwatch) -> Timing:
    _skip_integers(product)
    with torch_session() as torch:

        def round_trip() -> np.ndarray:
            a, b = _upload(product, lambda array: torch.from_numpy(array).cuda())
            torch.from_numpy(product.out).copy_(a @ b)
            return product.out

        return stopwatch.time(product, round_trip)


def time_torch_pinned(product: CheckedProduct, stopwatch: Stopwatch) -> Timing:
    with torch_session() as torch:
        return time_pipeline(torch, product, stopwatch)


def time_resident(product: CheckedProduct, stopwatch: Stopwatch) -> Timing:
    """cuBLAS with its operands already on the GPU, and its result left there. Not a peer."""

    def time_on(torch: Any) -> Timing:
        a, b = _upload(product, lambda array: torch.from_numpy(array).cuda())

        def multiply() -> Any:
            c = a @ b
            torch.cuda.synchronize()
            return c

        def fetch(c: Any) -> np.ndarray:
            torch.from_numpy(product.out).copy_(c)
            return product.out

        return stopwatch.time(product, multiply, fetch=fetch)

    # The tensors live in a frame of their own, so that they are gone when the cache is emptied.
    with torch_session() as torch:
        return time_on(torch)


# Likeliest winner first, so that the others can be dropped early.
PEERS: dict[str, Callable[[CheckedProduct, Stopwatch], Timing]] = {
    "PyTorch pinned": time_torch_pinned,
    "cuBLASXt": time_cublasxt,
    "CuPy": time_cupy,
    "PyTorch": time_torch,
    NUMPY: time_numpy,
}


def _skip_integers(product: CheckedProduct) -> None:
    if isinstance(product.shape, IntegerShape):
        raise Skipped("its @ does not sum integers in a wider type")


def _numpy_rate(product: CheckedProduct) -> float:
    """FLOP/s on a corner of the product: the better of two runs."""
    edge = 128 if product.shape.dtype == "float16" else 2048  # NumPy has no BLAS for float16
    a, b = product.a[:edge, :edge], product.b[:edge, :edge]
    runs = []
    for _ in range(2):
        start = time.perf_counter()
        np.matmul(a, b)
        runs.append(time.perf_counter() - start)
    return 2 * a.size * b.shape[1] / min(runs)


def _upload(product: CheckedProduct, to_device: Callable[[np.ndarray], Any]) -> tuple[Any, Any]:
    b = to_device(product.b)
    return (b.T if product.shape.gram else to_device(product.a)), b


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Missing(str(error).strip().partition("\n")[0]) from error


@contextmanager
def cupy_session() -> Iterator[Any]:
    """CuPy with TF32 off. Its pools are emptied afterwards."""
    os.environ["CUPY_TF32"] = "0"
    cupy = _imported("cupy")
    try:
        yield cupy
    finally:
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()


@contextmanager
def torch_session() -> Iterator[Any]:
    """PyTorch with TF32 off. Its caches are emptied afterwards."""
    torch = _imported("torch")
    if not torch.cuda.is_available():
        raise Missing("PyTorch sees no CUDA device")
    torch.set_float32_matmul_precision("highest")
    try:
        yield torch
    finally:
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()  # unpins; it is there from 2.5, with no public name in 2.11
