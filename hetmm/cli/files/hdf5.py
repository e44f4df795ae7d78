"""HDF5 datasets, through h5py."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import h5py
import numpy as np

from hetmm.cli.files.location import RESULT_NAME, Allocate, Location, check_unpacked
from hetmm.cli.files.replacing import check_room, has_contents, replacing


@contextmanager
def read(where: Location) -> Iterator[Any]:
    with _open(where.path, "r") as file:
        dataset = file.get(where.name) if where.name else None
        if not isinstance(dataset, h5py.Dataset):
            names: list[str] = []
            file.visit(names.append)
            names = [x for x in names if isinstance(file[x], h5py.Dataset)]
            # netCDF stores each dimension as a dataset too.
            dataset = file[where.choose([x for x in names if not file[x].is_scale] or names)]
        check_unpacked(dataset.attrs, where)
        if "MATLAB_class" in dataset.attrs:
            warnings.warn(f"{where} is read as stored: the transpose of MATLAB's", stacklevel=1)
        unmarked = "_NCProperties" in file.attrs and "_FillValue" not in dataset.attrs
        # netCDF takes every value of a byte for data.
        yield _Gapless(dataset) if unmarked and dataset.dtype.itemsize > 1 else dataset


class _Gapless:
    """A netCDF variable with no `_FillValue`, whose gaps hold a default such as 9.97e36."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self.shape, self.ndim, self.dtype = dataset.shape, dataset.ndim, dataset.dtype
        self.chunks, self._dataset, self._gap = dataset.chunks, dataset, dataset.fillvalue

    def __getitem__(self, index: tuple[int | slice, ...]) -> np.ndarray:
        block: np.ndarray = self._dataset[index]
        if self._gap and np.any(block == self._gap):  # it is 0 where filling is turned off
            raise ValueError("it has missing entries; give them a value first")
        return block


@contextmanager
def write(where: Location) -> Iterator[Allocate]:
    """An existing file is changed in place. The new dataset has no name until it is whole."""
    name, path = where.name or RESULT_NAME, where.path
    with ExitStack() as stack:
        if has_contents(path):
            file = stack.enter_context(_open(path, "r+"))
        else:
            path = stack.enter_context(replacing(path))
            file = stack.enter_context(_open(path, "w"))
        if isinstance(file.get(name), h5py.Group):
            raise ValueError(f"cannot write {where}: {name} is a group")
        for parent in PurePosixPath(name).parents:
            if isinstance(file.get(str(parent)), h5py.Dataset):
                raise ValueError(f"cannot write {where}: {parent} is not a group")
        made = []

        def allocate(shape: tuple[int, ...], dtype: np.dtype) -> h5py.Dataset:
            check_room(path, math.prod(shape) * dtype.itemsize, where)
            made.append(file.create_dataset(None, shape, dtype))
            file.flush()  # so that a kill during the product finds the file consistent
            return made[0]

        yield allocate
        if name in file:
            del file[name]
        file[name] = made[0]


def _open(path: Path, mode: str) -> h5py.File:
    try:
        return h5py.File(path, mode)
    except OSError as error:
        raise ValueError(f"cannot open {path} as HDF5: {error}") from error
