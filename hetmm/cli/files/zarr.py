"""Zarr arrays in folders, in format 2 or 3."""

from __future__ import annotations

import base64
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr import create_array  # which zarr 2 lacks, so that it counts as not installed

from hetmm.cli.files import cf
from hetmm.cli.files.location import (
    RESULT_NAME,
    Allocate,
    Location,
    check_beside_anndata,
    check_dense,
    is_zarr,
)
from hetmm.cli.files.replacing import check_room, turn_at, workspace, writable

_CHUNK_SIDE = 1024
_DIMENSIONS = "_ARRAY_DIMENSIONS"  # where xarray names the axes in format 2


@contextmanager
def read(where: Location) -> Iterator[Any]:
    node = _open(where.path / where.name)
    if isinstance(node, zarr.Group):
        check_dense(node, where)
    if not isinstance(node, zarr.Array):
        root = _open(where.path)
        with _naming(where.path):
            members = list(root.members(max_depth=None)) if isinstance(root, zarr.Group) else []
        for name, member in members:
            if isinstance(member, zarr.Group) and not where.name:
                check_dense(member, Location(where.path, name))
        name = where.choose([name for name, x in members if isinstance(x, zarr.Array)])
        node = root[name]
    yield _decoded(node, where)


@contextmanager
def write(where: Location) -> Iterator[Allocate]:
    """Only an array is ever replaced. A group keeps its other members."""
    path = writable(where.path)
    name = where.name or (RESULT_NAME if isinstance(_open(path), zarr.Group) else "")
    while is_zarr(path.parent):  # the groups above may have an index to bring up to date
        path, name = path.parent, Path(path.name, name).as_posix()
    groups = [path / parent for parent in Path(name).parents]
    version = _check_place(path, name, where)

    with workspace(path) as folder:

        def allocate(shape: tuple[int, ...], dtype: np.dtype) -> Any:
            check_room(folder, math.prod(shape) * dtype.itemsize, where)
            return _create(folder / "new", shape, dtype, Path(name).name or RESULT_NAME, version)

        yield allocate
        with turn_at(path):
            if _check_place(path, name, where) != version:
                raise ValueError(f"cannot write {where}: another program changed its Zarr format")
            for group in groups:
                zarr.open_group(group, mode="a", zarr_format=version)
            _swap(folder / "new", path / name, folder)
            for group in groups:
                if zarr.open_group(group, mode="r").metadata.consolidated_metadata is not None:
                    with warnings.catch_warnings():
                        warnings.simplefilter("ignore")  # that format 3 has not specified the index
                        zarr.consolidate_metadata(group)


def _decoded(array: Any, where: Location) -> Any:
    """To xarray, format 2's fill value marks missing entries. To Zarr itself it is a number."""
    attributes = dict(array.attrs)
    if _DIMENSIONS in attributes and array.metadata.zarr_format == 2:
        if array.fill_value is not None:
            attributes["_FillValue"] = array.fill_value
    elif "_FillValue" in attributes and array.dtype.kind in "fc":
        parts = np.ravel(attributes["_FillValue"])
        if parts.dtype.kind == "U":  # the real and any imaginary part, each a double in base64
            with _naming(where.path):
                doubles = np.frombuffer(b"".join(map(base64.b64decode, parts)), "<f8")
                attributes["_FillValue"] = doubles.view("<c16") if len(parts) == 2 else doubles
    declared = _DIMENSIONS in attributes or getattr(array.metadata, "dimension_names", None)
    return cf.decoded(array, attributes, where, bool(declared))


def _check_place(path: Path, name: str, where: Location) -> Any:
    """Returns the version of the format in which to write."""
    groups = [(path / parent, zarr.Group) for parent in Path(name).parents]
    for place, kind in *groups, (path / name, zarr.Array):
        vacant = not place.exists() or (place.is_dir() and not any(place.iterdir()))
        if not (vacant or isinstance(_open(place), kind)):
            raise ValueError(f"cannot write {where}: {place} is not a Zarr {kind.__name__.lower()}")
    if (root := _open(path)) is None:
        return 3
    check_beside_anndata(root.attrs, name, where)
    return root.metadata.zarr_format


def _create(path: Path, shape: tuple[int, ...], dtype: np.dtype, name: str, version: Any) -> Any:
    """xarray opens no group in which an array's axes have no names, and masks a fill value."""
    axes = [f"{name}_axis_{axis}" for axis in range(len(shape))]
    options: dict[str, Any] = {"dimension_names": axes}
    if version == 2:
        options = {"attributes": {_DIMENSIONS: axes}, "fill_value": None}
        options["config"] = {"write_empty_chunks": True}  # as there is no fill value to stand in
    return create_array(
        path, shape=shape, dtype=dtype, chunks=_chunks(shape), zarr_format=version, **options
    )


def _open(path: Path) -> Any:
    """The array or group in a folder, or None."""
    if not is_zarr(path):
        return None
    with _naming(path):
        return zarr.open(path, mode="r")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"cannot open {path} as Zarr: {error}") from error


def _chunks(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Square where the matrices are large, and spanning several where they are small."""
    chunks = [max(1, min(length, _CHUNK_SIDE)) for length in shape[-2:]]
    for length in reversed(shape[:-2]):
        chunks.insert(0, max(1, min(length, _CHUNK_SIDE**2 // math.prod(chunks))))
    return tuple(chunks)


def _swap(new: Path, target: Path, discarded: Path) -> None:
    """A folder cannot be renamed over another, so the old one steps aside, and back on failure."""
    aside = discarded.with_suffix(".old")  # where no later run would remove it, after a kill
    try:
        if target.exists():
            target.rename(aside)
        new.rename(target)
    finally:
        if aside.exists():
            aside.rename(discarded / "old" if target.exists() else target)
