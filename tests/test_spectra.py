"""QR, eigenvectors, the SVD and least squares: LAPACK's rules, and its accuracy on any spectrum."""

import functools

import numpy as np
import pytest
import scipy.linalg as sl
from factors import TYPES, definite, forced, gaussian, kernel_matrix, ran_on_devices
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import launches

import hetmm
from hetmm import linalg
from hetmm.linalg import spectra

N = 150

SPECTRA = {
    "random": lambda n: np.random.default_rng(0).standard_normal(n),
    "clustered": lambda n: np.arange(n) % 3 + np.linspace(1, 1 + 1e-11, n),
    "repeated": lambda n: np.arange(n) % 2 * 2.0 - 1,
    "low rank": lambda n: (np.arange(n) < 3) * 1.0,
    "18 decades": lambda n: np.geomspace(1, 1e-18, n),
    "one value": np.ones,
}

SPECIAL = {
    "diagonal": lambda n: np.diag(np.random.default_rng(0).permutation(n) - 20.0),
    "ones": lambda n: np.ones((n, n)),
    "kernel": lambda n: kernel_matrix(n, 0),
    "Wilkinson's": lambda n: np.diag(abs(np.arange(n) - n // 2)) + np.eye(n, k=1) + np.eye(n, k=-1),
    "glued": lambda n: (
        np.diag(abs(np.arange(n) % 21 - 10.0))
        + sum(np.diag(np.where(np.arange(1, n) % 21, 1, 1e-8), k) for k in (1, -1))
    ),
    "graded": lambda n: definite(n) * np.outer(*[np.geomspace(1, 1e-15, n)] * 2),
    "one entry": lambda n: np.diag(np.arange(n) == 70) * 1.0,
}


@pytest.fixture(scope="module")
def s(device):
    """With small leaves, so that these matrices are merged at several levels."""
    with forced(device) as scheduler, pytest.MonkeyPatch.context() as patch:
        patch.setattr(spectra, "_LEAF", 64)
        yield scheduler


def by_scipy(s, name, *arguments, **options):
    """In the arrays' own type."""
    with hetmm.accelerate(s):
        result = getattr(sl, name)(*arguments, **options)
    assert ran_on_devices(s)
    return result


@functools.cache
def unitary(rows, columns, kind, seed):
    return np.linalg.qr(gaussian(rows, columns, dtype=kind, seed=seed))[0]


def with_spectrum(values, dtype, rows=None):
    """It is Hermitian, unless `rows` is given."""
    n, kind = len(values), np.promote_types(dtype, "float64").name
    u, v = unitary(rows or n, n, kind, 1), unitary(n, n, kind, 2 if rows else 1)
    a = u * values @ v.conj().T
    return (a if rows else (a + a.conj().T) / 2).astype(dtype)


def wide(a):
    return a.astype(np.promote_types(a.dtype, "float64"))


def skew(columns):
    return np.linalg.norm(wide(columns).conj().T @ columns - np.eye(columns.shape[1]), 2)


def misfit(a, left, values, right):
    return np.linalg.norm(a - wide(left) * values @ right, 2) / np.linalg.norm(wide(a), 2)


def eigh_errors(a, values, vectors):
    return np.array([misfit(a, vectors, values, vectors.conj().T), skew(vectors)])


def svd_errors(a, u, values, vh):
    k = len(values)
    return np.array([misfit(a, u[:, :k], values, vh[:k]), max(skew(u), skew(vh.T))])


def qr_errors(a, q, r):
    return np.array([misfit(a, q, 1, r), skew(q)])


@functools.cache
def allowed(name, shape, dtype):
    """Ten times LAPACK's residual and loss of orthogonality, on a random matrix."""
    a = gaussian(*shape, dtype=dtype)
    if name == "eigh":
        errors = eigh_errors(a := a + a.conj().T, *sl.eigh(a, driver="evd"))
    else:
        errors = {"svd": svd_errors, "qr": qr_errors}[name](a, *getattr(sl, name)(a))
    return 10 * np.maximum(errors, np.finfo(dtype).eps)


def check_eigh(s, a):
    values, vectors = by_scipy(s, "eigh", a)
    bounds, expected = allowed("eigh", a.shape, a.dtype.name), np.linalg.eigvalsh(wide(a))
    assert (eigh_errors(a, values, vectors) <= bounds).all()
    assert abs(values - expected).max() <= bounds[0] * abs(expected).max()
    assert (np.diff(values) >= 0).all()


def check_svd(s, a, full=False):
    u, values, vh = by_scipy(s, "svd", a, full)
    bounds, expected = allowed("svd", a.shape, a.dtype.name), sl.svdvals(wide(a))
    assert (svd_errors(a, u, values, vh) <= bounds).all()
    assert abs(values - expected).max() <= bounds[0] * expected[0]
    assert (np.diff(values) <= 0).all()
    assert not np.signbit(values).any()


def check_qr(s, a, mode="economic"):
    q, r = by_scipy(s, "qr", a, mode=mode)
    assert (qr_errors(a, q, r) <= allowed("qr", a.shape, a.dtype.name)).all()
    assert not np.tril(r, -1).any()
    assert not r.diagonal().imag.any()
    return q, r


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
@pytest.mark.parametrize("kind", [*SPECTRA, *SPECIAL])
def test_every_spectrum_is_found_as_well_as_a_random_one(s, kind, dtype):
    if kind in SPECIAL:
        hermitian = general = SPECIAL[kind](N).astype(dtype)
    else:
        hermitian, general = (with_spectrum(SPECTRA[kind](N), dtype, x) for x in (None, N))
    check_eigh(s, hermitian)
    check_svd(s, general)
    check_qr(s, general)


@settings(max_examples=40)
@given(data=st.data())
def test_any_shape_spectrum_and_rank(s, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    n, dtype = draw(1, 2, 3, 31, 32, 33, 34, 65, 100), draw(*TYPES)
    values = SPECTRA[draw(*SPECTRA)](n)
    values[data.draw(st.integers(1, n)) :] = 0
    check_eigh(s, np.array(with_spectrum(values, dtype), order=draw("C", "F")))
    a = with_spectrum(values, dtype, n + draw(0, 1, 40, 300))
    a = np.array(a.T if draw(False, True) else a, order=draw("C", "F"))
    check_svd(s, a, draw(False, True))
    check_qr(s, a, draw("economic", "full"))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(N, N), (1500, 70), (40, N)])
def test_qr_has_lapacks_signs_and_its_compact_form(s, shape, dtype):
    a, tolerance = gaussian(*shape, dtype=dtype), 3000 * np.finfo(dtype).eps
    a[1:, 0], a[2:, 1] = 0, 0  # for which LAPACK reflects nothing, unless they are complex
    for ours, theirs in zip(check_qr(s, a), sl.qr(a, mode="economic"), strict=True):
        assert_allclose(ours, theirs, atol=tolerance)
    for ours, theirs in zip(
        by_scipy(s, "qr", a, mode="raw")[0], sl.qr(a, mode="raw")[0], strict=True
    ):
        assert_allclose(ours, theirs, atol=tolerance)


def test_a_leaf_of_qr_may_pass_65536_rows(s):
    a = gaussian(70_001, 5)
    a[70_000] = 1000
    assert_allclose(linalg.qr(a, "r", scheduler=s), np.linalg.qr(a, "r"), atol=1e-10)
    assert ran_on_devices(s)


@pytest.mark.parametrize("use_cpu", [False, True])
def test_a_tall_matrix_that_fits_no_device_streams_through_it(device, use_cpu):
    a, b = gaussian(3000, 40), gaussian(3000, 2)
    a[:, 7] = 0
    options = {"k0": 100} if use_cpu else {"use_cpu": False}
    with hetmm.Scheduler([device], memory_limit=900 << 10, **options) as s:
        for ours, theirs in zip(linalg.qr(a, scheduler=s), np.linalg.qr(a), strict=True):
            assert_allclose(ours, theirs, atol=1e-12)
        assert launches(s) > 0
        assert all(x.peak_bytes < a.nbytes for x in s.report.engines)
        assert_allclose(
            linalg.lstsq(a, b, scheduler=s)[0], np.linalg.lstsq(a, b, None)[0], atol=1e-14
        )
        assert launches(s) > 0


def test_lapack_gets_eigenvectors_that_fit_no_device(device):
    a = definite(300)
    with forced(device, a.nbytes) as s:
        for name in "eigh", "svd":
            assert_array_equal(
                getattr(linalg, name)(a, scheduler=s)[1], getattr(np.linalg, name)(a)[1]
            )
            assert not launches(s)
            assert "no room" in s.report.reason


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("direction", [-1, 1])
def test_results_scale_with_the_matrix(s, dtype, direction):
    scale = 2.0 ** (direction * (996 if np.finfo(dtype).bits == 64 else 96))  # 1e±300, or 1e±29
    a, general = definite(70, dtype), gaussian(90, 70, dtype=dtype)
    values, vectors = by_scipy(s, "eigh", a * scale)
    assert (eigh_errors(a, values / scale, vectors) <= allowed("eigh", a.shape, dtype)).all()
    u, values, vh = by_scipy(s, "svd", general * scale)
    assert (svd_errors(general, u, values / scale, vh) <= allowed("svd", (90, 70), dtype)).all()

    wild = (scale ** np.random.default_rng(0).uniform(-1, 1, 70)).astype(a.real.dtype)
    q, r = by_scipy(s, "qr", general * wild)
    assert (qr_errors(general, q, r / wild) <= allowed("qr", (90, 70), dtype)).all()


@pytest.mark.parametrize("triangle", "LU")
def test_eigh_reads_one_triangle_and_the_real_part_of_the_diagonal(s, triangle):
    good, other = definite(70, "complex128"), np.tri(70, k=-1, dtype=bool)
    a = np.where(other if triangle == "U" else other.T, np.nan, good)
    a.imag[np.diag_indices(70)] = np.nan
    errors = eigh_errors(good, *linalg.eigh(a, triangle, scheduler=s))
    assert ran_on_devices(s)
    assert (errors <= allowed("eigh", a.shape, "complex128")).all()
    with hetmm.accelerate(s), pytest.raises(ValueError, match="infs or NaNs"):
        sl.eigh(np.where(np.tri(70, k=-60), np.nan, good), lower=False)


@pytest.mark.parametrize("name", ["eigh", "svd", "qr"])
@pytest.mark.parametrize("value", [0, np.nan])
def test_a_matrix_of_zeros_or_with_nan_gets_the_originals_answer(s, name, value):
    def answer(function, **options):
        try:
            return function(a, **options)
        except np.linalg.LinAlgError as error:
            return [str(error)]

    (a := np.zeros((40, 40)))[30, 3] = value
    ours, theirs = answer(getattr(linalg, name), scheduler=s), answer(getattr(np.linalg, name))
    for x, y in zip(ours, theirs, strict=True):
        assert_array_equal(x, y)


def one_hot(rows):
    labels = np.random.default_rng(0).integers(0, 20, (2, rows))
    return np.column_stack([np.ones(rows), *np.eye(20)[labels]])


@pytest.mark.parametrize(
    ("a", "rcond", "rank"),
    [
        (one_hot(400), None, 39),
        (one_hot(400).T, None, 39),
        (with_spectrum(np.geomspace(1, 1e-14, 15), "float64", 20), None, 15),
        (with_spectrum(np.geomspace(1, 1e-14, 15), "complex128", 200), 3e-7, 7),
        (gaussian(60, 60, dtype="float32"), None, 60),
    ],
)
def test_lstsq_has_lapacks_rank_and_the_solution_of_least_norm(s, a, rcond, rank):
    for b in a @ gaussian(a.shape[1], dtype=a.dtype), gaussian(len(a), 3, dtype=a.dtype):
        ours, theirs = linalg.lstsq(a, b, rcond, scheduler=s), np.linalg.lstsq(a, b, rcond)
        assert ran_on_devices(s)
        assert ours[2] == theirs[2] == rank
        tolerance = 100 * np.finfo(a.dtype).eps * theirs[3][0] / theirs[3][rank - 1]
        for x, y in zip(ours, theirs, strict=True):
            assert (type(x), x.dtype, x.shape) == (type(y), y.dtype, y.shape)
            assert_allclose(x, y, rtol=0, atol=tolerance * np.max(abs(y), initial=1))


def test_lapack_decides_a_rank_that_hangs_on_rounding(s):
    a, b = one_hot(400), gaussian(400)
    with hetmm.accelerate(s):
        found = sl.lstsq(a, b)  # whose cutoff is eps itself
    assert_array_equal(found[0], sl.lstsq(a, b)[0])


def test_more_reflectors_than_are_applied_at_once(s, monkeypatch):
    monkeypatch.setattr("hetmm.linalg.halving.WIDEST", 48)
    monkeypatch.setattr("hetmm.linalg.halving._ROWS_OF_Q", 100)
    check_eigh(s, definite(N, "complex128"))
    check_svd(s, a := gaussian(260, N, dtype="complex128"), full=True)
    check_qr(s, a.T)


@pytest.mark.parametrize("name", ["eigh", "svd"])
def test_deterministic_calls_repeat_their_signs_and_bits(device, name):
    with forced(device, deterministic=True) as s:
        first, second = (getattr(linalg, name)(definite(90), scheduler=s) for _ in range(2))
        assert ran_on_devices(s)
    assert all(map(np.array_equal, first, second))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TYPES[:2])
@pytest.mark.parametrize("kind", ["random", "18 decades"])
def test_sizes_at_which_tensor_cores_do_the_updates(s, kind, dtype):
    check_eigh(s, with_spectrum(SPECTRA[kind](1300), dtype))
    check_svd(s, with_spectrum(SPECTRA[kind](700), dtype, 1500))
