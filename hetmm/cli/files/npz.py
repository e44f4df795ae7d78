""".npz archives. An array passes through a temporary .npy file, so it need not fit in memory."""

from __future__ import annotations

import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import numpy as np

from hetmm.cli.files import npy
from hetmm.cli.files.location import FORMATS, RESULT_NAME, Allocate, Location
from hetmm.cli.files.replacing import (
    check_room,
    has_contents,
    replace,
    turn_at,
    workspace,
    writable,
)


@contextmanager
def read(where: Location) -> Iterator[np.ndarray]:
    with _archive(where.path) as archive, tempfile.TemporaryFile() as file:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        if {"format", "shape", "data"} <= set(names) and not where.name:
            raise ValueError(f"{where} holds a SciPy sparse matrix; save its toarray() instead")
        with archive.open(f"{where.choose(names)}.npy") as member:
            shutil.copyfileobj(member, file)
        file.seek(0)
        array = npy.map_file(file, where)
    yield array


@contextmanager
def write(where: Location) -> Iterator[Allocate]:
    """The archive's other arrays are kept: those that it holds when the result is finished."""
    name, target = f"{where.name or RESULT_NAME}.npy", writable(where.path)
    old_bytes = 0
    if has_contents(target):
        with _archive(where.path):
            old_bytes = target.stat().st_size
    with workspace(target) as folder, (folder / "array").open("x+b") as file:

        def allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
            array = npy.allocate(file, folder, where, shape, dtype)
            check_room(folder, old_bytes + array.nbytes, where)
            return array

        yield allocate
        file.seek(0)
        with turn_at(target):
            before = _version(target)
            with ZipFile(finished := folder / "new", "w") as new:
                if has_contents(target):
                    _copy_all_but(name, target, new)
                with new.open(name, "w", force_zip64=True) as member:
                    shutil.copyfileobj(file, member)
            if _version(target) != before:  # by a writer that takes no turns
                raise ValueError(f"cannot write {where}: another program is changing it")
            replace(target, finished)


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat() if path.exists() else None
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status else ()


def _copy_all_but(name: str, path: Path, new: ZipFile) -> None:
    with _archive(path) as old:
        for info in old.infolist():
            if info.filename != name:
                with old.open(info) as source, new.open(info, "w", force_zip64=True) as target:
                    shutil.copyfileobj(source, target)


@contextmanager
def _archive(path: Path) -> Iterator[ZipFile]:
    try:
        with ZipFile(path) as archive:
            if not all(name.endswith(".npy") for name in archive.namelist()):
                raise ValueError(f"{path} is a zip archive but no .npz, so unzip it; {FORMATS}")
            yield archive
    except (BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"{path} is truncated, damaged or not a .npz file: {error}") from error
