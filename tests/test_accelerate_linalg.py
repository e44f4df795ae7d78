"""`hetmm.accelerate` and the functions of `numpy.linalg` and `scipy.linalg`."""

import inspect
import pickle
import re
import warnings

import numpy as np
import pytest
import scipy
import scipy.linalg as sl
from factors import PLACES, TYPES, definite, forced, gaussian, ill_conditioned, ran_on_devices
from numpy import linalg as nl
from numpy.testing import assert_allclose, assert_array_equal
from processes import Script
from scipy.linalg import blas, lapack

import hetmm
from hetmm.linalg import condition

N = 140


@pytest.fixture(scope="module")
def s(device):
    with forced(device) as scheduler:
        yield scheduler


def calls_seen(acceleration):
    found = re.search(r"and (\d+) calls? of linalg", acceleration.summary())
    return int(found[1]) if found else 0


def outcome(call, *arrays):
    """The result or the error, the warnings, and which results lie in which arguments."""
    arrays = [x.copy("K") for x in arrays]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = call(*arrays)
        except Exception as error:
            result = error
    results = result if isinstance(result, tuple) else (result,)
    shared = [[np.may_share_memory(x, y) for y in arrays] for x in results]
    return result, results, caught, shared


def compare(s, call, *arrays, on_device=True):
    expected, theirs, their_warnings, their_sharing = outcome(call, *arrays)
    with hetmm.accelerate(s) as acceleration:
        found, ours, our_warnings, our_sharing = outcome(call, *arrays)
    if on_device:
        assert calls_seen(acceleration) == 1
        assert "on BLAS" not in acceleration.summary()
        assert "Devices ran 0" not in acceleration.summary()
        assert "LAPACK ran it" not in acceleration.summary()
    assert type(found) is type(expected)
    assert our_sharing == their_sharing
    assert [x.category for x in our_warnings] == [x.category for x in their_warnings]
    if isinstance(expected, Exception):
        assert str(found) == str(expected)
        return None
    for x, y in zip(ours, theirs, strict=True):
        assert type(x) is type(y)
        x, y = np.asarray(x), np.asarray(y)
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        assert (x.flags.c_contiguous, x.flags.f_contiguous) == (y.flags["C"], y.flags["F"])
        if y.dtype.kind not in "fc" or not np.isfinite(y).all():
            assert_array_equal(x, y)
        elif not their_warnings:
            eps = np.finfo(y.dtype if y.ndim else "float32").eps  # SciPy widens a determinant
            assert_allclose(
                x, y, rtol=0, atol=(1000 if y.ndim else 100) * eps * abs(y).max(initial=0)
            )
    return found, our_warnings, their_warnings


def wrapper(name, a):
    return (blas.get_blas_funcs if name == "trsm" else lapack.get_lapack_funcs)(name, [a])


def general(a):
    """It needs pivoting, and has a determinant that float32 can hold."""
    return np.array(np.roll(a, 3, axis=0) / a[0, 0], order="F" if a.flags["F"] else "C")


def graded(a):
    """Its eigenvalues are well apart, so that its vectors are well defined."""
    return a[:20, :20] + np.diag(np.arange(20, dtype="float32") * 100)


def unsigned(results):
    """Each eigenvector or singular vector has a sign of its own."""
    for each in results:
        each[...] = abs(each)
    return results


PIVOTS = (np.arange(N, dtype="int32") + 5).clip(max=N - 1)

CALLS = {
    "numpy cholesky": lambda a, b: nl.cholesky(a),
    "numpy solve": lambda a, b: nl.solve(general(a), b=b),
    "numpy inv": lambda a, b: nl.inv(a=general(a)),
    "numpy det": lambda a, b: nl.det(general(a)),
    "numpy det of a stack": lambda a, b: nl.det(np.stack([general(a), 0 * a])),
    "numpy slogdet": lambda a, b: nl.slogdet(general(a)),
    "numpy tensorsolve": lambda a, b: nl.tensorsolve(a.reshape(N, 2, -1), b[:, 0]),
    "cholesky": lambda a, b: sl.cholesky(a),
    "cholesky in place": lambda a, b: sl.cholesky(a, True, True),
    "cho_factor": lambda a, b: sl.cho_factor(a, lower=True),
    "cho_factor in place": lambda a, b: sl.cho_factor(a, overwrite_a=True, check_finite=False),
    "cho_solve": lambda a, b: sl.cho_solve((a, np.array(True)), b, overwrite_b=True),
    "solve_triangular": lambda a, b: sl.solve_triangular(a, b[:, 0], "C", lower=True),
    "lu_factor": lambda a, b: sl.lu_factor(general(a)),
    "lu_solve": lambda a, b: sl.lu_solve((a / a[0, 0], PIVOTS), b, 2),
    "lu": lambda a, b: sl.lu(general(a)),
    "lu of a tall one": lambda a, b: sl.lu(general(a)[:, :50], p_indices=True),
    "lu of a wide one": lambda a, b: sl.lu(general(a)[3:50], permute_l=True),
    "det": lambda a, b: sl.det(general(a)),
    "solve": lambda a, b: sl.solve(general(a), b),
    "solve in place": lambda a, b: sl.solve(a, b, overwrite_b=True),
    "solve a vector": lambda a, b: sl.solve(general(a).real, b[:, 0].real, transposed=True),
    "solve by a triangle": lambda a, b: sl.solve(np.tril(a), b, lower=True, assume_a="pos"),
    "inv": lambda a, b: sl.inv(general(a)),
    "inv in place": lambda a, b: sl.inv(a, overwrite_a=True),
    "inv by a triangle": lambda a, b: sl.inv(np.triu(a), assume_a="pos"),
    "potrf": lambda a, b: wrapper("potrf", a)(a, lower=1, clean=0, overwrite_a=1),
    "potrs": lambda a, b: wrapper("potrs", a)(a, b),
    "potri": lambda a, b: wrapper("potri", a)(a, lower=True),
    "getrf": lambda a, b: wrapper("getrf", a)(general(a)),
    "getrs": lambda a, b: wrapper("getrs", a)(a / a[0, 0], PIVOTS, b, trans=1, overwrite_b=1),
    "trtrs": lambda a, b: wrapper("trtrs", a)(a / a[0, 0], b, 1, 2, unitdiag=1),
    "trsm": lambda a, b: wrapper("trsm", a)(2, a, b, lower=1, overwrite_b=1),
    "trsm on the right": lambda a, b: wrapper("trsm", a)(alpha=1.0, a=a, b=b.T, side=1, trans_a=2),
    "numpy eigh of a stack": lambda a, b: unsigned(nl.eigh([[graded(a)], [graded(2 * a)]])),
    "inv of a stack": lambda a, b: sl.inv(np.array([a[:9, :9], a[9:18, 9:18]]), overwrite_a=True),
    "lu of a stack": lambda a, b: sl.lu(np.array([b, 2 * b[::-1]])),
    "numpy qr": lambda a, b: nl.qr(a[:, :40]),
    "numpy qr, complete": lambda a, b: nl.qr(b, "complete"),
    "numpy qr, r": lambda a, b: nl.qr(a[:40], mode="r"),
    "numpy qr, raw": lambda a, b: nl.qr(b, "raw"),
    "numpy eigh": lambda a, b: unsigned(nl.eigh(graded(a))),
    "numpy eigvalsh": lambda a, b: nl.eigvalsh(np.triu(a[:70, :70]), "U"),
    "numpy svd": lambda a, b: unsigned(nl.svd(graded(a))),
    "numpy svd, hermitian": lambda a, b: unsigned(nl.svd(graded(a), hermitian=True)),
    "numpy lstsq": lambda a, b: nl.lstsq(a[:, :20], b, rcond=None),
    "numpy pinv": lambda a, b: nl.pinv(a[:20]),
    "numpy matrix_rank": lambda a, b: nl.matrix_rank(np.tile(b, 3)),
    "qr": lambda a, b: sl.qr(b),
    "qr, economic": lambda a, b: sl.qr(a[:40], mode="economic"),
    "qr, r": lambda a, b: sl.qr(b, mode="r"),
    "eigh": lambda a, b: unsigned(sl.eigh(graded(a), lower=False)),
    "eigh of a subset": lambda a, b: unsigned(sl.eigh(graded(a), subset_by_index=[3, 7])),
    "eigh of a pair": lambda a, b: unsigned(sl.eigh(np.tril(graded(a)), np.tril(a[:20, :20]))),
    "eigvalsh of a pair": lambda a, b: sl.eigvalsh(graded(a), np.triu(a[:20, :20]), lower=False),
    "svd": lambda a, b: unsigned(sl.svd(graded(a)[:8], full_matrices=False)),
    "svdvals": lambda a, b: sl.svdvals(b),
    "lstsq": lambda a, b: sl.lstsq(a[:, :20], b[:, 0]),
    "lstsq of a wide one": lambda a, b: sl.lstsq(a[:20], b[:20]),
    "lstsq of a low rank": lambda a, b: sl.lstsq(np.tile(b, 2), a[:, 0], cond=1e-4),
    "geqrf": lambda a, b: wrapper("geqrf", a)(a[:, :40], overwrite_a=1)[:2],
}


@pytest.mark.parametrize("name", CALLS)
def test_each_function_gives_the_originals_results_in_its_layout(s, name):
    for dtype, order in zip(TYPES, "CFFC", strict=True):
        a, b = definite(N, dtype), gaussian(N, 3, dtype=dtype)
        assert compare(s, CALLS[name], a.copy(order), b.copy(order))


@pytest.mark.parametrize("name", ["solve", "solve by a triangle", "inv", "lu"])
def test_what_fits_no_device_gives_them_too(device, name):
    with forced(device, PLACES["halved on the host"]) as s:
        assert compare(s, CALLS[name], definite(300), gaussian(300, 3))


@pytest.mark.parametrize("name", ["solve", "inv", "det", "cholesky", "lu"])
@pytest.mark.parametrize("dtype", ["int16", "int64"])
def test_integers_are_promoted_as_scipy_promotes_them(s, name, dtype):
    a = (definite(20) * 3).astype(dtype)
    assert compare(s, getattr(sl, name), *(a, a[0])[: 1 + (name == "solve")])


FAILING = [
    nl.cholesky,
    nl.inv,
    sl.cholesky,
    sl.cho_factor,
    sl.inv,
    sl.det,
    lambda a: sl.inv(a, assume_a="pos"),
    lambda a: sl.solve(a, a[0]),
    lambda a: sl.solve(a, a[0], assume_a="pos"),
    lambda a: sl.lu_factor(a)[1],
    lambda a: lapack.dpotrf(a)[1],
    lambda a: lapack.dgetrf(a)[1:],
]


@pytest.mark.parametrize("call", FAILING)
def test_a_singular_matrix_gets_the_originals_error_or_info(s, call):
    a = definite(N)
    a[70], a[:, 70] = 0, 0
    compare(s, call, a)


@pytest.mark.parametrize(
    "call",
    [
        lambda a: sl.cholesky(np.where(np.tri(N, k=-100), np.nan, a)),
        lambda a: sl.solve(np.where(np.tri(N, k=-100), np.inf, a), a, assume_a="pos"),
        lambda a: sl.solve(a, a, assume_a="sym"),
        lambda a: sl.solve(a, a, assume_a="unheard of"),
        lambda a: sl.solve(a + 1j, a, transposed=True),
        lambda a: sl.inv(np.tril(a)),
        lambda a: sl.inv(np.array([a, a * (np.arange(N) > 0)]), overwrite_a=True),
        lambda a: sl.inv(np.array([a, a * np.geomspace(1, 1e-20, N)])),
        lambda a: sl.qr(a, pivoting=True),
        lambda a: sl.eigh(a, -a),
        lambda a: sl.eigh(a, subset_by_index=[5, N]),
        lambda a: sl.eigh(a, subset_by_index=[5, 6], driver="evd"),
        lambda a: sl.eigvalsh(a, subset_by_value=[40, 50]),
        lambda a: sl.lstsq(a, a[0], lapack_driver="gelsy")[0],
        lambda a: sl.solve(a, a[:5]),
        lambda a: sl.cholesky(a, nonsense=1),
        lambda a: nl.solve(a),
        lambda a: nl.inv(np.ma.masked_array(a)),
        lambda a: lapack.dtrtrs(a - np.diag(a.diagonal()), a),
        lambda a: lapack.spotrf(a),
        lambda a: lapack.dpotrf(a, lower=2),
        lambda a: lapack.dpotrf(),
        lambda a: blas.dtrsm(0.0, a, a),
    ],
)
def test_the_original_gets_what_hetmm_does_not_know(s, call):
    compare(s, call, definite(N), on_device=False)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
@pytest.mark.parametrize("dtype", TYPES[:2])
@pytest.mark.parametrize("det", [nl.det, sl.det])
def test_a_determinant_overflows_as_the_originals_does(s, det, scale, dtype):
    compare(s, det, definite(N, dtype) * scale)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("assumed", [None, "pos"])
def test_an_ill_conditioned_matrix_gets_scipys_warning(s, dtype, assumed):
    grades = np.geomspace(1, np.finfo(dtype).eps ** 0.5 / 10, N).astype(dtype)
    a = ill_conditioned(N, 100, dtype, hermitian=True) * grades * grades[:, None]
    for call in (
        lambda a: sl.solve(a, a[0], assume_a=assumed),
        lambda a: sl.inv(a, assume_a=assumed),
    ):
        _, [ours], [theirs] = compare(s, call, a)
        assert (ours.filename, ours.lineno) == (theirs.filename, theirs.lineno)
        ours, theirs = (str(x.message).rstrip(".").split(" = ") for x in (ours, theirs))
        assert ours[0] == theirs[0]
        assert float(ours[1]) == pytest.approx(float(theirs[1]), rel=0.01)


def test_the_condition_of_a_matrix_that_is_not_symmetric_is_scipys(s):
    a = np.eye(N)
    a[0, 1:], a[-1, -2] = 1e8, 1e-30
    for order in "CF":
        _, *caught = compare(s, lambda a: sl.solve(a, a[1]), a.copy(order))
        ours, theirs = (float(str(x.message)[:-1].split(" = ")[1]) for [x] in caught)
        assert ours == pytest.approx(theirs, rel=0.01, abs=0)


def test_scipys_inverse_is_as_symmetric_as_the_matrix(s):
    indefinite = definite(N) - 50 * np.eye(N)
    with hetmm.accelerate(s):
        hermitian, symmetric = sl.inv(definite(N, "complex64")), sl.inv(indefinite * (1 + 2j))
        assert ran_on_devices(s)
    assert_array_equal(hermitian, hermitian.conj().T)
    assert_array_equal(symmetric, symmetric.T)


@pytest.mark.parametrize("scale", [1e-320, 1e-310])
def test_a_subnormal_system_is_solved_with_scipys_warning(s, scale):
    a = (4 * np.eye(40) + 1 / 8) * scale
    with hetmm.accelerate(s), pytest.warns(sl.LinAlgWarning, match="rcond = 0.0"):
        assert sl.solve(a, a[0], assume_a="pos")[0] == pytest.approx(1, abs=0.01)


def test_the_norm_is_found_only_for_a_matrix_that_may_be_ill_conditioned(s, monkeypatch):
    found, norm = [], condition.norm
    monkeypatch.setattr(condition, "norm", lambda *x: found.append(1) or norm(*x))
    for smallest, norms in (1e-3, 0), (1e-15, 1):  # SciPy warns of neither
        with hetmm.accelerate(s), warnings.catch_warnings():
            warnings.simplefilter("error")
            sl.solve(np.diag(np.geomspace(1, smallest, 100)), np.ones(100), assume_a="gen")
        assert ran_on_devices(s)
        assert len(found) == norms


def test_a_warning_of_the_originals_names_the_programs_line():
    with hetmm.accelerate(hetmm.Scheduler([])) as acceleration:
        for n in 3, 600:
            with pytest.warns(sl.LinAlgWarning) as caught:
                sl.solve(np.diag(np.geomspace(1, 1e-30, n)), np.ones(n), assume_a="gen")
            assert caught[0].filename == __file__
    assert calls_seen(acceleration) == 1


def test_a_call_that_stays_on_lapack_is_counted_once_for_its_line():
    a = definite(700)
    with hetmm.accelerate(hetmm.Scheduler([])) as acceleration:
        sl.cho_solve(sl.cho_factor(a), a)
        hetmm.linalg.cho_solve((a, True), a)
    assert calls_seen(acceleration) == 2
    assert "1 call on BLAS: cho_solve of 700×700 and 700×700, float64" in acceleration.summary()
    assert "test_accelerate_linalg.py:" in acceleration.summary()


def test_hooked_functions_keep_their_identity_and_are_restored(s):
    functions = nl.solve, sl.solve, sl.lu_factor

    def described():
        assert [pickle.loads(pickle.dumps(x)) for x in functions] == list(functions)
        return [(inspect.signature(x), inspect.getsource(x), x.__doc__) for x in functions]

    before, code = described(), sl.solve.__code__
    with hetmm.accelerate(s):
        assert described() == before
    assert (described(), sl.solve.__code__) == (before, code)
    assert not hasattr(sl.solve, "__wrapped__")


def test_an_unknown_version_is_left_alone_and_named(s, monkeypatch):
    monkeypatch.setattr(scipy, "__version__", "1.170.0")
    with hetmm.accelerate(s) as acceleration:
        sl.cholesky(definite(N))
        nl.cholesky(definite(N))
    assert calls_seen(acceleration) == 1
    assert "left scipy.linalg alone, since it does not know SciPy 1.170.0" in acceleration.summary()


@pytest.mark.parametrize("when", ["before", "after"])
def test_names_are_reached_whenever_they_were_imported(device, when):
    imports = "from scipy.linalg import det; from scipy.linalg.lapack import dgetrf"
    Script(f"""
        from numpy.linalg import slogdet
        {imports if when == "before" else ""}
        def use():
            for _ in range(30):  # so that Python specialises the calls
                det(np.eye(3)), dgetrf(np.eye(3)), slogdet(np.eye(3))
        {"use()" if when == "before" else ""}
        with hetmm.accelerate(hetmm.Scheduler([{device}], use_cpu=False)) as acceleration:
            {imports}
            use()
        assert "90 calls of linalg" in acceleration.summary(), acceleration.summary()
        assert "on BLAS" not in acceleration.summary()
    """).assert_succeeds()


def test_overwriting_part_of_a_kept_array_ends_its_lease(s):
    whole = np.asfortranarray(gaussian(N, N))
    column = whole[:, 1:2]  # which the sample of a kept array misses
    with s.keep(whole) as kept:
        kept @ np.eye(N)
        hetmm.linalg.solve_triangular(2 * np.eye(N), column, overwrite_b=True, scheduler=s)
        assert_allclose(kept @ np.eye(N), whole, atol=1e-14)


def test_scipys_solve_takes_the_other_byte_order(s):
    a, b = general(definite(N)), gaussian(N, 2)
    swapped = a.astype(a.dtype.newbyteorder())  # as FITS files give
    with hetmm.accelerate(s):
        x = sl.solve(swapped, b)
    assert ran_on_devices(s)
    assert_allclose(a @ x, b, atol=1e-12)
