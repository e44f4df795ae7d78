"""Matrices in MATLAB 7.3 files, which are HDF5 datasets stored by columns."""

from __future__ import annotations

from typing import Any

import h5py
import numpy as np

from hetmm.cli.files.location import Location

_TYPES = {"double": "float64", "single": "float32", "logical": "float64"}  # as `*` takes them
_TYPES |= {name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")}


def decoded(dataset: h5py.Dataset, where: Location) -> Any:
    """The matrix as MATLAB shows it."""
    kind = np.asarray(dataset.attrs["MATLAB_class"]).astype(str).item()
    if kind not in _TYPES:
        raise ValueError(f"{where} holds a MATLAB {kind}, which is not a numeric type")
    dtype = np.dtype(_TYPES[kind])
    if dataset.attrs.get("MATLAB_empty"):  # its entries are then its shape
        matrix: Any = np.zeros(dataset[...].ravel().tolist(), dtype)
    else:
        matrix = _ByColumns(dataset, dtype)
    if matrix.ndim > 2:
        raise ValueError(
            f"{where} is a MATLAB array of shape {matrix.shape}, whose pages lie in the first two "
            "axes, while numpy.matmul's lie in the last two; save its pages as matrices"
        )
    return matrix


class _ByColumns:
    def __init__(self, dataset: h5py.Dataset, dtype: np.dtype) -> None:
        self._dataset, self.shape, self.ndim = dataset, dataset.shape[::-1], dataset.ndim
        self.chunks = dataset.chunks and dataset.chunks[::-1]
        self.dtype = np.result_type(dtype, np.complex64) if dataset.dtype.names else dtype

    def __getitem__(self, box: tuple[slice, ...]) -> np.ndarray:
        stored = self._dataset[box[::-1]].T
        if not stored.dtype.names:
            return np.asarray(stored, self.dtype)
        block: np.ndarray = stored["real"].astype(self.dtype)
        block.imag = stored["imag"]
        return block
