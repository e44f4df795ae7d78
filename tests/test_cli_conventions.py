"""`hetmm multiply` reads the numbers that a file's owner sees, or says why it cannot."""

import os
import subprocess
import sys

import numpy as np
import pytest
from array_files import A, assert_equal, assert_refused, h5py, load, multiply, save, zarr
from processes import PYTHONPATH
from support import needed

import hetmm

netCDF4, xarray = needed("netCDF4"), needed("xarray")
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

GAPPED = np.array([[np.nan, 1, 0], [2, 200, 4], [0, 6, 7]])
WHOLE = np.nan_to_num(GAPPED)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_with_xarray(values, version, **encoding):
    """As netCDF, or in that version of Zarr. Returns the path, and what xarray reads there."""
    data, path = xarray.Dataset({"v": (("i", "j"), values)}), "x.zarr" if version else "x.nc"
    if version:
        data.to_zarr(path, zarr_format=version, encoding={"v": encoding})
    else:
        data.to_netcdf(path, encoding={"v": encoding})
    return path, xarray.load_dataset(path)["v"].values


@pytest.mark.parametrize("version", [None, 2, 3])
@pytest.mark.parametrize(
    ("values", "encoding"),
    [
        (GAPPED, {}),
        (GAPPED, {"_FillValue": -9999}),
        (GAPPED, {"_FillValue": 0}),
        (GAPPED, {"_FillValue": None, "missing_value": 1e20, "dtype": "f4"}),
        (GAPPED, {"_FillValue": -1, "dtype": "i4"}),
        (GAPPED, {"_FillValue": -1, "dtype": "i1", "_Unsigned": "true"}),
        (GAPPED, {"_FillValue": -32767, "dtype": "i2", "scale_factor": 0.25, "add_offset": 9.0}),
        (WHOLE.astype("i8"), {}),
        (WHOLE > 0, {}),
    ],
)
def test_what_xarray_saved_is_what_xarray_reads(values, encoding, version):
    path, seen = save_with_xarray(values, version, **encoding)
    multiply(f"{path} {path}:v -o c.npy")
    assert_equal(load("c.npy"), seen @ seen)


@pytest.mark.parametrize("version", [2, 3])
def test_a_complex_mark_in_zarr(version):
    path, seen = save_with_xarray(GAPPED * (1 + 1j), version, _FillValue=-9999 + 1j)
    multiply(f"{path} {path} -o c.npy")
    assert_equal(np.isnan(load("c.npy")), np.isnan(seen @ seen))


def test_decoded_blocks_reach_a_device(device):
    path, seen = save_with_xarray(A, None, dtype="i2", scale_factor=np.float32(0.5), _FillValue=99)
    outcome = multiply(f"{path} {path} --transpose-a -o c.npy --devices {device} --no-cpu")
    assert hetmm.devices()[device].name in outcome.out
    assert_equal(load("c.npy"), seen.T @ seen)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("fill_value", [0, 7])
def test_a_plain_zarrs_fill_value_is_a_number(version, fill_value):
    zarr.create_array("x.zarr", data=WHOLE, zarr_format=version, fill_value=fill_value)
    multiply("x.zarr x.zarr -o c.npy")
    assert_equal(load("c.npy"), WHOLE @ WHOLE)


@pytest.mark.parametrize("version", [2, 3])
def test_xarray_still_opens_a_group_that_was_given_a_result(version):
    path, seen = save_with_xarray(np.eye(3), version)
    multiply(f"{path}:v {path}:v -o {path}")
    assert_equal(xarray.load_dataset(path)["result"].values, seen)


def test_marks_in_plain_hdf5(monkeypatch):
    save("x.h5", v=np.nan_to_num(GAPPED, nan=-9999).astype(">f8"))
    with h5py.File("x.h5", "r+") as file:
        file["v"].attrs["missing_value"] = [-9999.0, -8888.0]
    multiply("x.h5 x.h5 -o c.npy")
    assert_equal(load("c.npy"), GAPPED @ GAPPED)
    monkeypatch.setitem(sys.modules, "xarray", None)
    assert_refused("x.h5 x.h5 -o c.npy", "missing_value", "pip install xarray")


def test_netcdf_variables():
    with netCDF4.Dataset("x.nc", "w") as file:
        axes = [file.createDimension(*each) for each in zip("ij", A.shape, strict=True)]
        file.createVariable("j", "f4", axes)[:] = A  # called as a dimension is
    for x in "x.nc", "x.nc:j":
        multiply(f"{x} {x} --transpose-a -o c.npy")
        assert_equal(load("c.npy"), A.T @ A)

    with netCDF4.Dataset("x.nc", "a") as file:
        file.createVariable("unfilled", "f4", ("i", "j"), fill_value=False)[:] = A
        file.createVariable("gaps", "f4", ("i", "j"))[:] = np.ma.masked_equal(A, 3)
        file.createVariable("unwritten", "i2", ("i", "j"))[:5] = A[:5]
        file.createVariable("invalid", "f4", ("i", "j"))[:] = A
        file["invalid"].valid_range = [A.min(), A.max() - 1]
        file.createVariable("valid", "f4", ("i", "j"), fill_value=-99).valid_min = A.min()
        file["valid"][:] = np.ma.masked_equal(A, 3)
        file.createDimension("time", None)
        file.createVariable("long", "f4", ("time", "j"))[:] = A
        file.createVariable("short", "f4", ("time", "j"))[:5] = A[:5]
    for name, seen in ("unfilled", A), ("long", A), ("valid", np.where(A == 3, np.nan, A)):
        multiply(f"x.nc:{name} x.nc:j --transpose-b -o c.npy")
        assert_equal(load("c.npy"), seen @ A.T)
    causes = dict.fromkeys(("gaps", "unwritten", "short"), "missing") | {"invalid": "valid_range"}
    for name, cause in causes.items():
        assert_refused(f"x.nc:{name} x.nc:j --transpose-b -o c.npy", f"x.nc:{name}", cause)


def save_as_matlab(path, **variables):
    """Each is its class and its array."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, (kind, array) in variables.items():
            stored = array.T if array.size else np.array(array.shape, "u8")
            if stored.dtype.kind == "c":
                stored = np.rec.fromarrays([stored.real, stored.imag], names="real,imag")
            file[name] = stored
            file[name].attrs["MATLAB_class"] = np.bytes_(kind)
            if not array.size:
                file[name].attrs["MATLAB_empty"] = np.uint8(1)
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


@pytest.mark.parametrize(
    ("kind", "a", "b"),
    [
        ("double", WHOLE, WHOLE[::-1]),
        ("single", A + 1j * A[::-1], A[:21, :4]),
        ("double", np.zeros((0, 3)), WHOLE),
        ("double", np.zeros((2, 0)), np.zeros((0, 3))),
        ("logical", (WHOLE > 0).astype("u1"), (WHOLE > 1).astype("u1")),
    ],
)
def test_matlabs_product(kind, a, b):
    save_as_matlab("x.mat", a=(kind, a), b=(kind, b))
    expected = (a @ b).astype(float) if kind == "logical" else a @ b
    multiply("x.mat:a x.mat:b -o c.npy")
    assert_equal(load("c.npy"), expected)
    multiply("x.mat:b x.mat:a -o c.npy --transpose-a --transpose-b")
    assert_equal(load("c.npy"), expected.T)


def test_what_is_no_matrix_in_matlab():
    codes = np.ones((2, 2), "u2")
    save_as_matlab("x.h5", a=("char", codes), b=("table", codes), c=("double", np.ones((2, 2, 2))))
    with h5py.File("x.h5", "r+") as file:
        file.create_group("d").attrs["MATLAB_sparse"] = 2
    for name, cause in zip("abcd", ("char", "table", "pages", "sparse"), strict=True):
        assert_refused(f"x.h5:{name} x.h5:{name} -o c.npy", cause)
    save("a.npy", a=WHOLE)
    assert_refused("a.npy a.npy -o x.h5", "MATLAB")


def test_octaves_product():
    save("x.h5", **{"a/value": A.T, "a/type": b"float matrix", "e/value": [21, 0]})
    with h5py.File("x.h5", "r+") as file:
        file["e/type"] = b"matrix"
        file["a"].attrs["OCTAVE_NEW_FORMAT"] = 1
        file["e"].attrs.update(OCTAVE_NEW_FORMAT=1, OCTAVE_EMPTY_MATRIX=1)
    multiply("x.h5:a x.h5:a/value --transpose-a -o c.npy")
    assert_equal(load("c.npy"), A.T @ A)
    multiply("x.h5:a x.h5:e -o c.npy")
    assert_equal(load("c.npy"), np.zeros((37, 0)))
    assert_refused("x.h5:a x.h5:e -o x.h5:a/value", "Octave")


def test_older_formats_are_named():
    needed("scipy.io").savemat("x.mat", {"a": A})
    netCDF4.Dataset("x.nc", "w", format="NETCDF3_CLASSIC").close()
    assert_refused("x.mat:a x.mat:a -o c.npy", "-v7.3")
    assert_refused("x.nc x.nc -o c.npy", "netCDF-3")


@pytest.mark.parametrize("x", ["x.h5", "x.zarr"])
def test_anndata(x):
    save(x, **{"X/data": A[0], "X/indices": A[0], "X/indptr": A[0], "obsm/p": WHOLE})
    root = h5py.File(x, "r+") if x == "x.h5" else zarr.open_group(x)
    root.attrs["encoding-type"] = "anndata"
    del root
    for name in f"{x}:X", x:
        assert_refused(f"{name} {name} -o c.npy", f"{x}:X is a sparse")
    assert_refused(f"{x}:obsm/p {x}:obsm/p -o {x}", "anndata", "uns/result")
    multiply(f"{x}:obsm/p {x}:obsm/p -o {x}:uns/result")
    assert_equal(load(x, "uns/result"), WHOLE @ WHOLE)


def test_compression_by_a_plugin():
    (plugins := needed("hdf5plugin")).register()  # in place of netCDF4's, for another HDF5
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=A, **plugins.Blosc())

    def in_a_new_process(first):
        script = f"import sys, hetmm.cli; {first}; hetmm.cli.main()"
        flags = ["multiply", "x.h5", "x.h5", "--transpose-a", "-o", "c.npy", "--devices", "none"]
        environment = os.environ | {"PYTHONPATH": PYTHONPATH}
        environment.pop("HDF5_PLUGIN_PATH", None)  # netCDF4 sets it
        command = [sys.executable, "-c", script, *flags]
        return subprocess.run(command, capture_output=True, text=True, env=environment).stderr

    assert "pip install hdf5plugin" in in_a_new_process("sys.modules['hdf5plugin'] = None")
    assert in_a_new_process("pass") == ""
    assert_equal(load("c.npy"), A.T @ A)
