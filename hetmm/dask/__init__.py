"""Lazy products of dask arrays, with hetmm as each worker's engine."""

try:
    import dask.array as _array  # noqa: F401
except ImportError as error:
    raise ImportError("hetmm.dask needs dask: pip install 'hetmm[dask]'") from error

from hetmm.dask.product import matmul

__all__ = ["matmul"]
