"""Zarr arrays in folders, in format 2 or 3."""

from __future__ import annotations

import math
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr import create_array  # which zarr 2 lacks, so that it counts as not installed

from hetmm.cli.files.location import RESULT_NAME, ZARR_MARKERS, Allocate, Location, check_unpacked
from hetmm.cli.files.replacing import check_room, hidden_in, writable

_CHUNK_SIDE = 1024


@contextmanager
def read(where: Location) -> Iterator[Any]:
    node = _open(where.path / where.name)
    if not isinstance(node, zarr.Array):
        root = _open(where.path)
        with _naming(where.path):
            members = list(root.members(max_depth=None)) if isinstance(root, zarr.Group) else []
        node = root[where.choose([name for name, x in members if isinstance(x, zarr.Array)])]
    check_unpacked(node.attrs, where)
    yield node


@contextmanager
def write(where: Location) -> Iterator[Allocate]:
    """Only an array is ever replaced. A group keeps its other members."""
    path = writable(where.path)
    root = _open(path)
    name = where.name or (RESULT_NAME if isinstance(root, zarr.Group) else "")
    target = path / name
    groups = [path / parent for parent in Path(name).parents]
    for place, kind in *((group, zarr.Group) for group in groups), (target, zarr.Array):
        vacant = not place.exists() or (place.is_dir() and not any(place.iterdir()))
        if not (vacant or isinstance(_open(place), kind)):
            raise ValueError(f"cannot write {where}: {place} is not a Zarr {kind.__name__.lower()}")
    version = 3 if root is None else root.metadata.zarr_format
    hidden = hidden_in(path.parent)

    def allocate(shape: tuple[int, ...], dtype: np.dtype) -> Any:
        check_room(hidden, math.prod(shape) * dtype.itemsize, where)
        return create_array(
            hidden / "new", shape=shape, dtype=dtype, chunks=_chunks(shape), zarr_format=version
        )

    try:
        hidden.mkdir()
        yield allocate
        for group in groups:
            zarr.open_group(group, mode="a", zarr_format=version)
        _swap(hidden / "new", target, hidden / "old")
    finally:
        shutil.rmtree(hidden, ignore_errors=True)
    for group in groups:
        if zarr.open_group(group, mode="r").metadata.consolidated_metadata is not None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that format 3 has not yet specified this index
                zarr.consolidate_metadata(group)


def _open(path: Path) -> Any:
    """The array or group in a folder, or None."""
    if not any((path / marker).is_file() for marker in ZARR_MARKERS):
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


def _swap(new: Path, target: Path, aside: Path) -> None:
    """A folder cannot be renamed over another, so the old one steps aside, and back on failure."""
    try:
        if target.exists():
            target.rename(aside)
        new.rename(target)
    finally:
        if aside.exists() and not target.exists():
            aside.rename(target)
