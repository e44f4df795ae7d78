"""HDF5 datasets, through h5py."""

from __future__ import annotations

import math
import posixpath
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import h5py
import numpy as np

from hetmm.cli.files import cf, matlab, netcdf
from hetmm.cli.files.blocks import boxes
from hetmm.cli.files.location import (
    RESULT_NAME,
    Allocate,
    Location,
    check_beside_anndata,
    check_dense,
    check_numeric,
)
from hetmm.cli.files.replacing import (
    check_room,
    has_contents,
    replace,
    turn_at,
    workspace,
    writable,
)
from hetmm.host.threads import sleep

with suppress(ImportError):
    import hdf5plugin  # noqa: F401 (importing it gives HDF5 the Blosc, LZ4 and Zstandard filters)

_PATIENCE_SECONDS = 10.0  # for a file that another program has locked


@contextmanager
def read(where: Location) -> Iterator[Any]:
    with _open(where.path, "r") as file:
        dataset = _find(file, where)
        _check_filters(dataset, where)
        if dataset.shape and matlab.is_variable(dataset):
            yield matlab.decoded(dataset, where)
            return
        check_numeric(dataset.dtype, where)
        if dataset.shape and netcdf.is_variable(dataset):
            yield netcdf.decoded(dataset, where)
        else:
            yield cf.decoded(dataset, dataset.attrs, where, declared=False)


@contextmanager
def write(where: Location) -> Iterator[Allocate]:
    """The result is made in a file of its own, which is then renamed or copied into the target."""
    name, target = where.name or RESULT_NAME, writable(where.path)
    if existed := has_contents(target):
        with _open(where.path, "r") as file:
            _check_place(file, name, where)
    with workspace(target) as folder:
        with h5py.File(finished := folder / "new", "w") as new:

            def allocate(shape: tuple[int, ...], dtype: np.dtype) -> h5py.Dataset:
                check_room(folder, (1 + existed) * math.prod(shape) * dtype.itemsize, where)
                return new.create_dataset(name, shape, dtype)

            yield allocate
        with turn_at(target):
            if has_contents(target):
                _merge(finished, name, where)
            else:
                replace(target, finished)


def _find(file: h5py.File, where: Location) -> h5py.Dataset:
    node = _member(file, where.name) if where.name else None
    if matlab.is_octave(node):
        node = file.get(f"{where.name}/value")
    if isinstance(node, h5py.Group):
        check_dense(node, where)
    if isinstance(node, h5py.Dataset):
        return node
    names: list[str] = []
    file.visit(names.append)
    # MATLAB keeps the contents of cells and objects under #refs# and #subsystem#.
    names = [x for x in names if isinstance(file[x], h5py.Dataset) and not x.startswith("#")]
    names = [x for x in names if not netcdf.is_bare_dimension(file[x])]
    for group in {posixpath.dirname(x) or "/" for x in names} if not where.name else ():
        check_dense(file[group], Location(where.path, group.strip("/")))
    names = [x for x in names if not file[x].is_scale] or names
    return _member(file, where.choose([x.replace(netcdf.RENAMED, "") for x in names]))


def _member(file: h5py.File, name: str) -> Any:
    node = file.get(name)
    if node is None or netcdf.is_bare_dimension(node):
        group, last = posixpath.split(name)
        return file.get(posixpath.join(group, netcdf.RENAMED + last))
    return node


def _check_filters(dataset: h5py.Dataset, where: Location) -> None:
    properties = dataset.id.get_create_plist()
    for code, _, _, name in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise ValueError(
                f"{where} is compressed with HDF5 filter {code} ({name.decode(errors='replace')}), "
                "which is not installed; `pip install hdf5plugin` brings the common ones"
            )


def _check_place(file: h5py.File, name: str, where: Location) -> None:
    with where.path.open("rb") as start:
        if start.read(6) == b"MATLAB" or matlab.is_octave(file.get(name.partition("/")[0])):
            raise ValueError(f"cannot write {where}: MATLAB or Octave would misread the result")
    check_beside_anndata(file.attrs, name, where)
    if isinstance(old := file.get(name), h5py.Group):
        raise ValueError(f"cannot write {where}: {name} is a group")
    if isinstance(old, h5py.Dataset) and (old.is_scale or "_Netcdf4Coordinates" in old.attrs):
        raise ValueError(f"cannot write {where}: {name} is tied to the file's dimensions")
    for parent in PurePosixPath(name).parents:
        if isinstance(file.get(str(parent)), h5py.Dataset):
            raise ValueError(f"cannot write {where}: {parent} is not a group")


def _merge(finished: Path, name: str, where: Location) -> None:
    """Copy the result into a file that exists. If that cannot be opened, keep it beside."""
    try:
        file = _open(where.path, "r+")
    except ValueError as error:
        kept = finished.rename(finished.parent.parent / f"{finished.parent.stem[1:]}.h5")
        raise ValueError(f"{error}; the result is in {kept}") from error
    with file, h5py.File(finished, "r") as new:
        result = new[name]
        _check_place(file, name, where)
        check_room(finished, result.nbytes, where)
        old_bytes = file[name].id.get_storage_size() if file.get(name) else 0
        group, last = posixpath.split(name)
        _copy(result, file.require_group(group or "/"), last)
        # HDF5 forgets its free space on closing. A second copy fills the hole that the old array
        # left, and the first is cut off the file's end. All the while, the name has a whole array.
        if old_bytes >= result.nbytes:
            _copy(result, file[group or "/"], last)


def _copy(result: h5py.Dataset, group: h5py.Group, name: str) -> None:
    """The copy has no name until it is whole."""
    copy = group.create_dataset(None, result.shape, result.dtype)
    group.file.flush()
    for box in boxes(result):
        copy[box] = result[box]
    try:
        if name in group:
            del group[name]
    finally:
        if name not in group:
            group[name] = copy
    group.file.flush()


def _open(path: Path, mode: str) -> h5py.File:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return h5py.File(path, mode)
        except BlockingIOError as error:
            if time.monotonic() > deadline:
                raise ValueError(f"{path} is locked, as another program has it open") from error
            sleep(0.1)
        except OSError as error:
            raise ValueError(f"cannot open {path} as HDF5: {error}") from error
