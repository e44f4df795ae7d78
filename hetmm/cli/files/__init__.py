"""Arrays in files. An operand's format is told by its contents, and a result's by its name.

Each format is a module with two context managers: `read` gives an array or a store, and `write`
gives a function that allocates the result, which appears only if the block ends normally.
"""

from __future__ import annotations

import importlib
import os
import re
import stat
import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any

from numpy.lib.format import MAGIC_PREFIX

from hetmm.cli.files.location import FORMATS, ZARR_MARKERS, Allocate, Location

_SUFFIXES = {".npy": "npy", ".npz": "npz", ".zarr": "zarr"}
_SUFFIXES |= dict.fromkeys((".h5", ".hdf5", ".hdf", ".he5"), "hdf5")
_FOREIGN = re.compile(
    r"\.(arrow|bz2|csv|feather|fits|gz|h5ad|json|mat|mtx|nc4?|parquet|pickle|pkl|pth?|rds"
    r"|safetensors|tiff?|tsv|txt|xlsx?|xz|zip|zst)"
)
_EXTRAS = {"hdf5": "HDF5 needs h5py", "zarr": "Zarr needs zarr 3"}
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_HDF5_OFFSETS = (0, 512, 1024, 2048, 4096)  # a user block, such as MATLAB's, may come first


def locate(text: str) -> Location:
    """From `FILE` or `FILE:name`. A colon may also be part of a path."""
    if not os.path.exists(text):
        for colon in re.finditer(":", text):
            path, name = Path(text[: colon.start()]), text[colon.end() :].strip("/")
            if ".." in name.split("/"):
                continue
            if path.suffix.lower() in _SUFFIXES.keys() - {".npy"}:
                return Location(path, name)
            if not name.endswith(".npy") and (path.is_file() or _is_zarr(path)):
                return Location(path, name)
    return Location(Path(text))


def read(where: Location) -> AbstractContextManager[Any]:
    return _module(_format_of(where.path)).read(where)


def write(where: Location) -> AbstractContextManager[Allocate]:
    group = next((x for x in where.path.parents if x.suffix == ".zarr"), None)
    if group and not (where.name or where.path.suffix):
        where = Location(group, where.path.relative_to(group).as_posix())
    kind = result_format(where)
    if kind == "npy" and where.path.suffix.lower() not in ("", ".npy"):
        warnings.warn(f"{where} will be a .npy file, despite its name", stacklevel=1)
    return _module(kind).write(where)


def result_format(where: Location) -> str:
    suffix = where.path.suffix.lower()
    if _FOREIGN.fullmatch(suffix.partition(":")[0]):
        raise ValueError(f"cannot write {where} in the format of its name; {FORMATS}")
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    return _format_of(where.path) if where.name else "npy"


def _format_of(path: Path) -> str:
    if _is_zarr(path):
        return "zarr"
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError(f"{path} is not a regular file or a Zarr folder; {FORMATS}")
    with path.open("rb") as file:
        start = file.read(_HDF5_OFFSETS[-1] + len(_HDF5_MAGIC))
    if MAGIC_PREFIX.startswith(start[: len(MAGIC_PREFIX)]):
        return "npy"
    if start.startswith(b"PK"):
        return "npz"
    if any(start.startswith(_HDF5_MAGIC, offset) for offset in _HDF5_OFFSETS):
        return "hdf5"
    raise ValueError(f"{path} is in an unknown format; {FORMATS}")


def _is_zarr(path: Path) -> bool:
    return any((path / marker).is_file() for marker in ZARR_MARKERS)


def _module(kind: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__name__}.{kind}")
    except ImportError as error:
        raise ValueError(f"{_EXTRAS[kind]}: pip install 'hetmm[{kind}]'") from error
