"""Files for `hetmm multiply`, in the current folder, and what it should do with them."""

from pathlib import Path

import numpy as np
import pytest
from command_line import hetmm_command
from support import needed, whole_numbers

h5py = needed("h5py")
zarr = pytest.importorskip("zarr", minversion="3", reason="zarr 3 needs Python 3.11")

CONTAINERS = ["npz", "h5", "zarr"]
FORMATS = ["npy", *CONTAINERS]
A, B = whole_numbers((37, 21)), whole_numbers((21, 30), seed=1)


def save(path, **arrays):
    if path.endswith(".npy"):
        np.save(path, *arrays.values())
    elif path.endswith(".npz"):
        np.savez_compressed(path, **arrays)
    elif path.endswith(".h5"):
        with h5py.File(path, "w") as file:
            file.update(arrays)
    else:
        group = zarr.open_group(path)
        for name, array in arrays.items():
            group.create_array(name, data=array)


def load(path, name="result"):
    if path.endswith(".npy"):
        return np.load(path)
    if path.endswith(".zarr"):
        node = zarr.open(path, mode="r")
        return np.asarray((node if isinstance(node, zarr.Array) else node[name])[...])
    with (np.load if path.endswith(".npz") else h5py.File)(path) as file:
        return file[name][...]


def multiply(arguments, warning=None):
    outcome = hetmm_command(f"multiply {arguments}")
    assert outcome.status == 0, outcome.err
    if warning:
        [line] = outcome.err.splitlines()
        assert line.startswith("hetmm: warning: ")
        assert warning in line
    else:
        assert outcome.err == ""
    assert not list(Path().rglob(".hetmm*"))
    return outcome


def assert_refused(arguments, *causes):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before = contents()
    hetmm_command(f"multiply {arguments}").assert_refused(*causes)
    assert contents() == before


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
