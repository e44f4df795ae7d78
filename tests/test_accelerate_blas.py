"""`hetmm.accelerate` and the Fortran routines of BLAS, called as compiled code calls them."""

import ctypes
import itertools
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from faults import Saboteur
from support import launches, needed, whole_numbers

import hetmm
from hetmm.accel import gates, scipy_calls, sites, slots
from hetmm.host.elf import Unrecognised

DTYPES = {"s": "float32", "d": "float64", "c": "complex64", "z": "complex128"}
ROUTINES = [x + name for name in ("gemm", "syrk") for x in "sdcz"] + ["cherk", "zherk"]
M, N, K, PITCH = 9, 7, 5, 12


@pytest.fixture(scope="module")
def forced(device):
    with hetmm.Scheduler([device], use_cpu=False) as scheduler:
        yield scheduler


def scipys(name):
    """The address that scikit-learn's compiled code calls."""
    capsule = needed("scipy.linalg.cython_blas").__pyx_capi__[name]
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    label = get_name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    return get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, label)


def prepared(address, name, letters, alpha, beta, integer="int32", pitch=PITCH):
    """C, padding and all, and a function that makes the call. With no beta, C begins as NaN."""
    dtype = np.dtype(DTYPES[name[0]])
    a, b, c = (whole_numbers((PITCH, PITCH), dtype, seed) for seed in range(3))
    c = c if beta else np.full_like(c, np.nan)
    scalars = np.finfo(dtype).dtype if name.endswith("herk") else dtype
    turn = 1j if scalars.kind == "c" else 1
    alpha, beta = (np.array(x if x == 1 else x * turn, scalars) for x in (alpha, beta))
    m, n, k, pitch = (np.array(x, integer) for x in (M, N, K, pitch))
    if name.endswith("gemm"):
        numbers = m, n, k, alpha, a, pitch, b, pitch, beta, c, pitch
    else:
        numbers = n, k, alpha, a, pitch, beta, c, pitch
    arguments = [*map(str.encode, letters), *(x.ctypes.data_as(ctypes.c_void_p) for x in numbers)]
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arguments))(address)
    return c, lambda: function(*arguments)


def called(*arguments, **options):
    c, call = prepared(*arguments, **options)
    call()
    return c


def letters_of(name):
    if name.endswith("gemm"):
        return list(itertools.product("NtC", "nTC"))
    ops = "NC" if name.endswith("herk") else "NT" if name[0] in "cz" else "NTC"
    return list(itertools.product("Ul", ops))


@pytest.mark.parametrize("name", ROUTINES)
def test_every_entry_of_c_is_as_blas_leaves_it(name, forced):
    scalars = (1, 0), (-2, 0), (1, 1), (2, 3)
    cases = [(scipys(name), name, x, *y) for x in letters_of(name) for y in scalars]
    expected = [called(*case) for case in cases]
    with hetmm.accelerate(forced) as acceleration:
        for case, c in zip(cases, expected, strict=True):
            np.testing.assert_array_equal(called(*case), c, err_msg=str(case))
            assert launches(forced) > 0
    assert f"saw {len(cases)} products" in acceleration.summary()


@pytest.mark.parametrize("lower", [False, True])
def test_a_large_update_takes_one_more_array_and_no_mask(lower, forced, monkeypatch):
    monkeypatch.setattr("hetmm.host.blocks._BAND_BYTES", 16 << 10)
    blas, a = needed("scipy.linalg.blas"), whole_numbers((4, 1000)).T
    c = whole_numbers((1000, 1000), seed=1).T
    expected = blas.ssyrk(2, a, 3, c, lower=lower)
    with hetmm.accelerate(forced):
        blas.ssyrk(2, a)  # so that the buffers are there
        tracemalloc.start()
        try:
            blas.ssyrk(2, a, 3, c, lower=lower, overwrite_c=True)
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    np.testing.assert_array_equal(c, expected)
    assert launches(forced) > 0
    assert peak_bytes < 1.2 * c.nbytes


def test_herk_ignores_the_imaginary_parts_of_the_diagonal(forced):
    arguments = scipys("cherk"), "cherk", "LN", 2, 3
    c, call = prepared(*arguments)
    c.imag[range(N), range(N)] = np.nan
    with hetmm.accelerate(forced):
        call()
    np.testing.assert_array_equal(c, called(*arguments))
    assert launches(forced) > 0


@pytest.mark.parametrize("name", ["sgemm", "ssyrk"])
def test_integers_of_64_bits(name, forced):
    library = ctypes.CDLL(np._core._multiarray_umath.__file__)
    if not (function := getattr(library, f"scipy_{name}_64_", None)):
        pytest.skip("needs the BLAS of NumPy's wheels")
    original, letters = ctypes.cast(function, ctypes.c_void_p).value, letters_of(name)[1]
    [gate] = gates.build([(scipy_calls.gate(name[1:], np.dtype("float32"), 64), original)])
    with hetmm.accelerate(forced) as acceleration:
        c = called(gate, name, letters, 2, 3, "int64")
    np.testing.assert_array_equal(c, called(original, name, letters, 2, 3, "int64"))
    assert "saw 1 product" in acceleration.summary()
    assert launches(forced) > 0


@pytest.mark.parametrize("change", [{"alpha": 0}, {"pitch": 2}, {"letters": "NX"}])
def test_idle_and_illegal_calls_are_left_to_blas(change, forced):
    arguments = {"letters": "NN", "alpha": 1, "beta": 2, **change}
    expected = called(scipys("sgemm"), "sgemm", **arguments)
    with hetmm.accelerate(forced) as acceleration:
        np.testing.assert_array_equal(called(scipys("sgemm"), "sgemm", **arguments), expected)
    assert "saw 0 products" in acceleration.summary()


def test_an_array_and_its_transpose_go_up_once(discrete):
    blas, x = needed("scipy.linalg.blas"), whole_numbers((64, 512)).T
    with hetmm.Scheduler([discrete], use_cpu=False) as scheduler, hetmm.accelerate(scheduler):
        for gram in (
            lambda: x.T @ x,
            lambda: np.cov(x.T, dtype=x.dtype),
            lambda: blas.sgemm(1, x, x, 1, x[:64], trans_a=True),
            lambda: blas.ssyrk(1, x, trans=True),
        ):
            scheduler.matmul(x[:0], x.T)  # which clears the report
            gram()
            [engine] = scheduler.report.engines
            assert engine.launches > 0
            assert engine.bytes_to_device == x.nbytes


def test_what_belongs_on_blas_stays_with_scipys():
    blas, a = needed("scipy.linalg.blas"), whole_numbers((820, 820))
    with hetmm.Scheduler([]) as scheduler, hetmm.accelerate(scheduler) as acceleration:
        c = blas.sgemm(2, a, a)
        blas.sgemm(2, a[:9], a)
    np.testing.assert_array_equal(c, 2 * a @ a)
    assert scheduler.report.engines == ()
    assert "1 call on BLAS: 820×820 @ 820×820" in acceleration.summary()


@pytest.mark.parametrize("beta", [0, 3])
def test_blas_does_what_a_failing_device_cannot(beta, device, monkeypatch):
    arguments = scipys("sgemm"), "sgemm", "NT", 2, beta
    expected, saboteur = called(*arguments), Saboteur(monkeypatch)
    with hetmm.Scheduler([device], use_cpu=False) as scheduler, hetmm.accelerate(scheduler):
        called(*arguments)
        saboteur.arm("status", range(100))
        with pytest.warns(hetmm.DeviceWarning, match="BLAS did a gemm"):
            c = called(*arguments)
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize(("name", "letters", "beta"), [("sgemm", "NN", 0), ("ssyrk", "UN", 3)])
def test_ctrl_c_at_any_line_is_raised_once_c_is_right(name, letters, beta, forced):
    arguments = scipys(name), name, letters, 2, beta
    expected, lines_left = called(*arguments), 0

    def interrupt(frame, _event, _argument):
        nonlocal lines_left
        from_gate = frame.f_back.f_code is call.__code__
        if not (from_gate or frame.f_code.co_filename.startswith(sites.PACKAGE + "accel")):
            return None
        if (lines_left := lines_left - 1) == 0:
            raise KeyboardInterrupt
        return interrupt

    with hetmm.accelerate(forced), np.errstate():
        for line in itertools.count(1):
            (c, call), lines_left, raised = prepared(*arguments), line, False
            sys.settrace(interrupt)
            try:
                call()
                sys.settrace(None)
            except KeyboardInterrupt:
                raised = True
            np.testing.assert_array_equal(c, expected)
            assert raised == (lines_left == 0)
            if not raised:
                break
    assert line > 100
    assert launches(forced) > 0


def test_stopping_restores_scipys_slots(forced):
    module = needed("scipy.linalg._fblas")

    def targets():
        return {slots.read(slot) for slot, _ in scipy_calls.hooks(module)}

    before = targets()
    with hetmm.accelerate(forced):
        assert targets().isdisjoint(before)
    assert targets() == before


def test_no_width_is_guessed(monkeypatch):
    module = needed("scipy.linalg.cython_blas")
    monkeypatch.delitem(sys.modules, "scipy.linalg._fblas")  # which has the same routines
    silent = SimpleNamespace(__name__=module.__name__, __file__=module.__file__)
    with pytest.raises(Unrecognised, match="how wide"):
        list(scipy_calls.hooks(silent))
