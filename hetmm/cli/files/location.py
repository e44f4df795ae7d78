"""Where an array is: a file, and its name inside a file that can hold several."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

FORMATS = "hetmm takes .npy, .npz, HDF5 (.h5) and Zarr (.zarr)"
RESULT_NAME = "result"
ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")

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


def check_numeric(dtype: np.dtype, where: object) -> None:
    if dtype.kind not in "biufc":
        raise ValueError(f"{where} holds {dtype}, which is not a numeric type")


def check_unpacked(attributes: Mapping[str, Any], where: Location) -> None:
    """netCDF and xarray may store codes for the values, which h5py and zarr do not decode."""
    for name, neutral in ("scale_factor", 1), ("add_offset", 0):
        if np.any(attributes.get(name, neutral) != neutral):
            raise ValueError(f"{where} is packed with {name}; save its decoded values first")
    if attributes.get("_Unsigned") in ("true", b"true"):
        raise ValueError(f"{where} is packed with _Unsigned; save its decoded values first")
    for name in "_FillValue", "missing_value":
        marks = np.ravel(attributes.get(name, np.nan))
        if marks.dtype.kind in "iuf" and not np.isnan(marks).all():
            message = f"{where} marks missing entries with {marks[0]}, which counts as a number"
            warnings.warn(message, stacklevel=1)
