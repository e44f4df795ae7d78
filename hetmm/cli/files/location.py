"""Where an array is: a file, and its name inside a file that can hold several."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

FORMATS = "hetmm takes .npy, .npz, HDF5 (.h5) and Zarr (.zarr)"
RESULT_NAME = "result"

Allocate = Callable[[tuple[int, ...], np.dtype], Any]
"""Makes the array to fill, from its shape and type."""

_MOST_LISTED = 20


@dataclass(frozen=True)
class Location:
    path: Path
    name: str = ""

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.name else str(self.path)

    def choose(self, names: Sequence[str]) -> str:
        """The array that is meant, among those that the file holds."""
        if self.name in names:
            return self.name
        if not names:
            raise ValueError(f"{self.path} holds no arrays")
        if len(names) == 1 and not self.name:
            return names[0]
        listed = ", ".join(sorted(names)[:_MOST_LISTED]) + ", ..." * (len(names) > _MOST_LISTED)
        if self.name:
            raise ValueError(f"{self.path} has no array {self.name}; it holds {listed}")
        raise ValueError(f"{self.path} holds {listed}; choose one, as in {self.path}:{min(names)}")


def is_zarr(path: Path) -> bool:
    return any((path / marker).is_file() for marker in ("zarr.json", ".zarray", ".zgroup"))


def check_numeric(dtype: np.dtype, where: object) -> None:
    if dtype.kind not in "biufc":
        raise ValueError(f"{where} holds {dtype}, which is not a numeric type")


def check_dense(group: Any, where: Location) -> None:
    """anndata, 10x Genomics, MATLAB and Octave store a sparse matrix as a group of arrays."""
    layouts = ("data", "indices", "indptr"), ("data", "ridx", "cidx")
    if "MATLAB_sparse" in group.attrs or any(all(x in group for x in each) for each in layouts):
        raise ValueError(f"{where} is a sparse matrix; save it dense, or name another array")


def check_beside_anndata(attributes: Mapping[str, Any], name: str, where: Location) -> None:
    """anndata cannot open a file that has an unknown member at its top level."""
    if str(attributes.get("encoding-type")) == "anndata" and name != "X" and "/" not in name:
        raise ValueError(
            f"cannot write {where}: anndata would no longer open it; use {where.path}:uns/{name}"
        )
