"""Matrices in MATLAB 7.3 files and Octave's HDF5 files, which store them by columns."""

from __future__ import annotations

from typing import Any

import h5py
import numpy as np

from hetmm.cli.files.location import Location

_TYPES = {"double": "float64", "single": "float32", "logical": "float64"}  # as `*` takes them
_TYPES |= {name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")}
_OCTAVE_CLASSES = {"matrix": "double", "float matrix": "single", "bool matrix": "logical"}


def is_octave(node: Any) -> bool:
    """Octave's variable is a group that holds its `type` and its `value`."""
    return isinstance(node, h5py.Group) and "OCTAVE_NEW_FORMAT" in node.attrs


def is_variable(dataset: h5py.Dataset) -> bool:
    return "MATLAB_class" in dataset.attrs or is_octave(dataset.parent)


def decoded(dataset: h5py.Dataset, where: Location) -> Any:
    """The matrix as MATLAB or Octave shows it."""
    if is_octave(group := dataset.parent):
        kind, empty = _text(group["type"][()]), "OCTAVE_EMPTY_MATRIX" in group.attrs
        kind = _OCTAVE_CLASSES.get(kind.replace("complex ", ""), kind.removesuffix(" matrix"))
    else:
        kind, empty = _text(dataset.attrs["MATLAB_class"]), dataset.attrs.get("MATLAB_empty")
    if kind not in _TYPES:
        raise ValueError(f"{where} holds a MATLAB {kind}, which is not a numeric type")
    dtype = np.dtype(_TYPES[kind])
    if empty:  # its entries are then its shape
        matrix: Any = np.zeros(dataset[...].ravel().tolist(), dtype)
    else:
        matrix = _ByColumns(dataset, dtype)
    if matrix.ndim > 2:
        raise ValueError(
            f"{where} is a MATLAB array of shape {matrix.shape}, whose pages lie in the first two "
            "axes, while numpy.matmul's lie in the last two; save its pages as matrices"
        )
    return matrix


def _text(stored: Any) -> str:
    return str(np.asarray(stored).astype(str).item())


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
