"""The CF conventions, by which netCDF and xarray store codes for their values. xarray decodes."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from hetmm.cli.files.location import Location

MARKS = ("_FillValue", "missing_value")
_UNPACKED = {"scale_factor": 1, "add_offset": 0}


def decoded(stored: Any, attributes: Mapping[str, Any], where: Location, declared: bool) -> Any:
    """What xarray reads. `declared` says whether the file is known to be netCDF's or xarray's."""
    if stored.dtype.kind not in "iufc":
        return stored
    names = (*MARKS, *_UNPACKED, "_Unsigned", "dtype")
    codes = {name: _plain(attributes[name]) for name in names if name in attributes}
    if not (declared and str(codes.get("dtype")) == "bool"):
        codes.pop("dtype", None)
    for name, neutral in _UNPACKED.items():
        if not declared and np.any(codes.pop(name, neutral) != neutral):
            raise ValueError(
                f"{where} is packed with {name}, but not by netCDF or xarray, so the formula "
                "is unknown; save its decoded values first"
            )
    for name in codes.keys() & {*MARKS, *_UNPACKED}:
        if np.asarray(codes[name]).dtype.kind not in "iufc":
            raise ValueError(f"the {name} of {where} is {codes[name]!r}, which is not a number")
        if name in MARKS and np.isnan(codes[name]).all():
            del codes[name]
    return _Decoded(stored, codes, where) if codes else stored


def _plain(attribute: Any) -> Any:
    """HDF5 gives a number as an array of one, and text as bytes."""
    if isinstance(attribute, (np.ndarray, list)) and len(attribute) == 1:
        attribute = attribute[0]
    return attribute.decode(errors="replace") if isinstance(attribute, bytes) else attribute


class _Decoded:
    def __init__(self, stored: Any, codes: dict[str, Any], where: Location) -> None:
        try:
            import xarray
        except ImportError as error:
            raise ValueError(
                f"{where} has {' and '.join(codes)}, which xarray decodes: pip install xarray"
            ) from error
        self._xarray, self._stored, self._codes = xarray, stored, codes
        self.shape, self.ndim, self.chunks = stored.shape, stored.ndim, stored.chunks
        # xarray would announce, for each block, that it honours several marks.
        warnings.filterwarnings("ignore", category=xarray.SerializationWarning)
        self.dtype = self._decode(np.empty(0, stored.dtype)).dtype

    def __getitem__(self, box: tuple[slice, ...]) -> np.ndarray:
        return self._decode(self._stored[box])

    def _decode(self, block: np.ndarray) -> np.ndarray:
        native = block.astype(block.dtype.newbyteorder("="), copy=False)
        coded = self._xarray.Dataset({"values": ("entry", native.ravel(), self._codes)})
        return np.asarray(self._xarray.decode_cf(coded)["values"]).reshape(block.shape)
