"""Finds where an argument's entries are kept: in which arrays, and in which parts of files."""

from __future__ import annotations

import contextlib
import gc
import math
import os
import sys
import types
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from hetmm.operands.maps import inode_of, mapping_of, span

_VIEW_DEPTH = 4  # references from a view to its data: say an object, its dict, a list, a wrapper
_VIRTUAL_DEPTH = 8
_LONGEST_CONTAINER = 10_000


class Place(NamedTuple):
    """A part of a file. Whatever is None is unknown, and so might be any."""

    file: Hashable = None
    """Its inode, or a Zarr array's folder."""
    device: int | None = None
    """Only of maps: on Btrfs and in containers, `stat` gives another number for the same one."""
    file_bytes: int | None = None
    start: int = 0
    stop: float = math.inf
    format: str | None = None
    member: Hashable = None
    """Its name among the arrays of a file in that format."""


class Holding(NamedTuple):
    where: np.ndarray | Place
    entries: float


def place_of(array: np.ndarray) -> Place | None:
    """The part of a file that this array maps, if any."""
    if (mapping := mapping_of(array)) is None:
        return None
    whole = Place(mapping.inode, mapping.device, mapping.file_bytes)
    if mapping.origin is None:
        return whole
    addresses = span(array)
    return whole._replace(
        start=addresses.start - mapping.origin, stop=addresses.stop - mapping.origin
    )


def holdings(value: Any) -> list[Holding]:
    """A store of no known library is taken for a view of the arrays and stores it refers to."""
    found: list[Holding] = []
    level, seen = [value], {}
    for _ in range(_VIEW_DEPTH + 1):
        below: list[Any] = []
        for each in level:
            if id(each) in seen:
                continue
            seen[id(each)] = each
            if places := list(_places(each)):
                entries = math.prod(each.shape) if hasattr(type(each), "shape") else math.inf
                found += (Holding(place, entries) for place in places)
            else:
                below += _referents(each)
        level = below
    return found


def _places(value: Any) -> Iterator[np.ndarray | Place]:
    if isinstance(value, np.ndarray):
        yield value
    elif _is_a(value, "h5py", "Dataset"):
        yield from _hdf5(value, _VIRTUAL_DEPTH) if value else ()  # a closed one is false
    elif _is_a(value, "h5py", "Group") and value:
        yield Place(_hdf5_file(value.file))
    elif _is_a(value, "netCDF4", "Variable"):
        group = value.group()
        yield Place(_still_open(group.filepath()), format="netcdf", member=(group.path, value.name))
    elif _is_a(value, "zarr", "Array"):
        yield Place(_zarr(value), format="zarr")


def _referents(value: Any) -> list[Any]:
    if isinstance(value, (type, types.ModuleType, types.FrameType)):
        return []
    if isinstance(value, types.FunctionType):
        return gc.get_referents(*value.__closure__ or ())
    if _is_a(value, "dask.array", "Array"):
        return list(value.dask.values())
    if isinstance(value, (list, tuple)) and len(value) > _LONGEST_CONTAINER:
        return []
    return gc.get_referents(value)


def _hdf5(dataset: Any, depth: int) -> Iterator[Place]:
    h5py, file = sys.modules["h5py"], dataset.file
    identity = _hdf5_file(file)
    yield Place(identity, format="hdf5", member=h5py.h5g.get_objinfo(dataset.id).objno)
    for name, _, _ in dataset.external or ():
        yield Place(inode_of(name))
    if not dataset.is_virtual:
        return
    if not depth or dataset.id.get_access_plist().get_virtual_prefix():
        yield Place()
        return
    for name, member in {(x.file_name, x.dset_name) for x in dataset.virtual_sources()}:
        try:
            if name == ".":
                yield from _hdf5(file[member], depth - 1)
                continue
            with h5py.File(os.path.join(os.path.dirname(file.filename), name), "r") as source:
                yield from _hdf5(source[member], depth - 1)
        except (OSError, KeyError):  # HDF5 has more places to look
            yield Place()


def _hdf5_file(file: Any) -> int | None:
    sure = file.driver == "sec2"
    return inode_of(file.id.get_vfd_handle()) if sure else _still_open(file.filename)


def _still_open(name: str) -> int | None:
    """The inode of the file that was opened by this name. None if the name has left it."""
    inode = inode_of(name)
    with contextlib.suppress(OSError):  # Windows has no such list, but renames no open file
        if inode not in (inode_of(int(x)) for x in os.listdir("/dev/fd")):
            return None
    return inode


def _zarr(array: Any) -> Hashable:
    """Zarr 3 calls the folder `root`, and Zarr 2 `path`."""
    if folder := getattr(array.store, "root", None) or getattr(array.store, "path", None):
        return os.path.realpath(os.path.join(str(folder), array.path))
    return str(array.store_path) if hasattr(array, "store_path") else (id(array.store), array.path)


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
