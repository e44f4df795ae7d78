"""netCDF-4 variables, which are HDF5 datasets with some further rules."""

from __future__ import annotations

from typing import Any

import h5py
import numpy as np

from hetmm.cli.files import cf
from hetmm.cli.files.location import Location

RENAMED = "_nc4_non_coord_"
"""Goes before the name of a variable that is called as a dimension is."""


def is_variable(dataset: h5py.Dataset) -> bool:
    signs = {"_NCProperties", "_Netcdf4Dimid", "_Netcdf4Coordinates"}
    return not signs.isdisjoint([*dataset.file.attrs, *dataset.attrs])


def is_bare_dimension(node: Any) -> bool:
    """It is stored as a dataset, but has no values."""
    return "a netCDF dimension but not a netCDF variable" in str(node.attrs.get("NAME"))


def decoded(dataset: h5py.Dataset, where: Location) -> Any:
    for axis, limit in enumerate(dataset.maxshape):
        if limit is None and (records := _records(dataset, axis)) > dataset.shape[axis]:
            raise ValueError(
                f"{where} has missing entries: only {dataset.shape[axis]} of the {records} "
                "records along its unlimited dimension were written"
            )
    return cf.decoded(_Undisputed(dataset), dataset.attrs, where, declared=True)


def _records(dataset: h5py.Dataset, axis: int) -> int:
    """An unlimited dimension is as long as the longest variable that has it."""
    users = [x for scale in dataset.dims[axis].values() for x in scale.attrs["REFERENCE_LIST"]]
    lengths = [len(scale) for scale in dataset.dims[axis].values()]
    return max(lengths + [dataset.file[user].shape[along] for user, along in users], default=0)


class _Undisputed:
    """A variable's stored numbers. It refuses those that netCDF4 masks but xarray takes as data."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self.shape, self.ndim, self.dtype = dataset.shape, dataset.ndim, dataset.dtype
        self.chunks, self._dataset, attributes = dataset.chunks, dataset, dataset.attrs
        self._marks = [x for name in cf.MARKS for x in np.ravel(attributes.get(name, []))]
        self._compared = self.dtype
        if self.dtype.kind == "i" and attributes.get("_Unsigned") in ("true", b"true"):
            self._compared = np.dtype(self.dtype.str.replace("i", "u"))
        self._rules: list[tuple[np.ufunc, Any, str]] = []
        # The default fill is 0 where filling is turned off, and every value of a byte is data.
        if "_FillValue" not in attributes and self.dtype.itemsize > 1 and dataset.fillvalue:
            self._add(np.equal, [dataset.fillvalue], "netCDF's default for missing entries")
        limits = np.ravel(attributes.get("valid_range", []))
        for test, name, limit in (
            (np.less, "valid_min", limits[:1]),
            (np.greater, "valid_max", limits[1:]),
        ):
            self._add(test, limit, "outside its valid_range")
            self._add(test, np.ravel(attributes.get(name, [])), f"beyond its {name}")

    def _add(self, test: np.ufunc, given: Any, cause: str) -> None:
        """As in netCDF4, a limit counts only if the variable's type holds it."""
        if len(given) == 1 and np.asarray(given).dtype.kind in "iuf":
            with np.errstate(all="ignore"):
                limit = np.asarray(given).astype(self.dtype)
            if limit == given:
                self._rules.append((test, limit.view(self._compared), cause))

    def __getitem__(self, box: tuple[slice, ...]) -> np.ndarray:
        block: np.ndarray = self._dataset[box]
        for test, limit, cause in self._rules:
            suspects = block[test(block.view(self._compared), limit)]
            if (disputed := suspects[~np.isin(suspects, self._marks)]).size:
                raise ValueError(
                    f"it holds {disputed[0]}, which is {cause}, so netCDF4 would mask it but "
                    "xarray would not; save it with a _FillValue that marks what is missing"
                )
        return block
