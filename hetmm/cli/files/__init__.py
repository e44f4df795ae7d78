"""Arrays in files. A file's format is told by its contents, and a new one's by its name.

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
from typing import Any, BinaryIO

from numpy.lib.format import MAGIC_PREFIX

from hetmm.cli.files.location import FORMATS, Allocate, Location, is_zarr
from hetmm.cli.files.replacing import has_contents

_SUFFIXES = {".npy": "npy", ".npz": "npz", ".zarr": "zarr"}
_SUFFIXES |= dict.fromkeys((".h5", ".hdf5", ".hdf", ".he5"), "hdf5")
_FOREIGN = re.compile(
    r"\.(arrow|bz2|csv|feather|fits|gz|h5ad|json|mat|mtx|nc4?|parquet|pickle|pkl|pth?|rds"
    r"|safetensors|tiff?|tsv|txt|xlsx?|xz|zip|zst)"
)
_EXTRAS = {"hdf5": "HDF5 needs h5py", "zarr": "Zarr needs zarr 3"}
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_OLDER = {
    b"MATLAB 5": "a MATLAB file older than version 7.3; save it with -v7.3",
    b"CDF": "a netCDF-3 file; convert it with `nccopy -k nc4`",
}


def locate(text: str) -> Location:
    """From `FILE` or `FILE:name`. A colon may also be part of a path."""
    if not os.path.exists(text):
        for colon in re.finditer(":", text):
            path, name = Path(text[: colon.start()]), text[colon.end() :].strip("/")
            if ".." in name.split("/"):
                continue
            if path.suffix.lower() in _SUFFIXES.keys() - {".npy"}:
                return Location(path, name)
            if not name.endswith(".npy") and (path.is_file() or is_zarr(path)):
                return Location(path, name)
    return Location(Path(text))


def read(where: Location) -> AbstractContextManager[Any]:
    if not (is_zarr(where.path) or stat.S_ISREG(where.path.stat().st_mode)):
        raise ValueError(f"{where.path} is not a regular file or a Zarr folder; {FORMATS}")
    if kind := _format_of(where.path):
        return _module(kind).read(where)
    with where.path.open("rb") as file:
        start = file.read(16)
    for magic, cause in _OLDER.items():
        if start.startswith(magic):
            raise ValueError(f"{where.path} is {cause}")
    raise ValueError(f"{where.path} is in an unknown format; {FORMATS}")


def write(where: Location) -> AbstractContextManager[Allocate]:
    kind = result_format(where := _in_group(where))
    if kind == "npy" and where.path.suffix.lower() not in ("", ".npy"):
        warnings.warn(f"{where} will be a .npy file, despite its name", stacklevel=1)
    return _module(kind).write(where)


def result_format(where: Location) -> str:
    """A file that exists keeps its format, so that nothing else in it is lost."""
    path = _in_group(where).path
    suffix = path.suffix.lower()
    if _FOREIGN.fullmatch(suffix.partition(":")[0]):
        raise ValueError(f"cannot write {where} in the format of its name; {FORMATS}")
    named = _SUFFIXES.get(suffix)
    if not (has_contents(path) or is_zarr(path)):
        if path.exists() and not path.is_file() and named != "zarr":
            raise ValueError(f"cannot write {path}: it is not a regular file")
        return named or "npy"
    found = _format_of(path) or ("npy" if named == "npy" else None)  # a damaged earlier result
    if found is None or named not in (None, found):
        raise ValueError(
            f"cannot write {where}: {path} is in {f'the {found}' if found else 'an unknown'} "
            "format, and its contents would be lost; remove it, or choose another name"
        )
    return found


def _in_group(where: Location) -> Location:
    """`x.zarr/a/b` is `x.zarr:a/b`."""
    group = next((x for x in where.path.parents if x.suffix == ".zarr"), None)
    if group and not (where.name or where.path.suffix):
        return Location(group, where.path.relative_to(group).as_posix())
    return where


def _format_of(path: Path) -> str | None:
    if is_zarr(path):
        return "zarr"
    with path.open("rb") as file:
        start = file.read(len(MAGIC_PREFIX))
        if MAGIC_PREFIX.startswith(start):
            return "npy"
        if start.startswith(b"PK"):
            return "npz"
        return "hdf5" if _is_hdf5(file) else None


def _is_hdf5(file: BinaryIO) -> bool:
    """A user block may come first, whose size is a power of two from 512."""
    powers = range(9, file.seek(0, os.SEEK_END).bit_length())
    for offset in 0, *(2**power for power in powers):
        file.seek(offset)
        if file.read(len(_HDF5_MAGIC)) == _HDF5_MAGIC:
            return True
    return False


def _module(kind: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__name__}.{kind}")
    except ImportError as error:
        raise ValueError(f"{_EXTRAS[kind]}: pip install 'hetmm[{kind}]'") from error
