"""LAPACK's rules, which other replacements for it have broken, and the bounds on accuracy."""

import numpy as np
import pytest
import scipy.linalg
from factors import (
    PLACES,
    TYPES,
    USUAL,
    cholesky_error,
    definite,
    error,
    forced,
    gaussian,
    ill_conditioned,
    kernel_matrix,
    lu_error,
    ran_on_devices,
    routine,
    solution_error,
)
from numpy.linalg import LinAlgError
from numpy.testing import assert_allclose, assert_array_equal
from tensor_cores import tensor_cores_fixture

from hetmm import linalg
from hetmm.linalg import lapack
from hetmm.linalg.lapack import Style

N = 300

cores = tensor_cores_fixture()


@pytest.fixture(scope="module", params=PLACES)
def s(request, device):
    with forced(device, PLACES[request.param]) as scheduler:
        yield scheduler


def cholesky(s, a):
    """In the matrix's own type."""
    factor, info = routine(s, lapack.potrf, a, True, Style())
    assert ran_on_devices(s)
    assert info == 0
    return factor


def lu(s, a):
    found = linalg.lu_factor(a, scheduler=s)
    assert ran_on_devices(s)
    return found


@pytest.mark.parametrize("jitter", [1e-10, 1e-12])
@pytest.mark.parametrize("limit", [None, 3 << 20])
def test_a_kernel_matrix_is_factored_as_well_as_a_random_one(device, jitter, limit):
    a, b = kernel_matrix(1024, jitter), gaussian(1024, 3)
    with forced(device, limit) as s:
        factor = cholesky(s, a)
        assert cholesky_error(a, factor) < USUAL
        assert solution_error(a, linalg.cho_solve((factor, True), b, scheduler=s), b) < USUAL
        assert lu_error(a, *lu(s, a)) < USUAL


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("graded", [False, True])
def test_ill_conditioned_and_graded_matrices_keep_the_bound(s, dtype, graded):
    condition, b = 0.01 / np.finfo(dtype).eps, gaussian(N, 70, dtype=dtype)
    grades = np.geomspace(1, condition if graded else 1, N, dtype=b.real.dtype)
    a = ill_conditioned(N, condition, dtype, hermitian=True) * grades * grades[:, None]
    factor = cholesky(s, a)
    assert cholesky_error(a, factor) < USUAL
    assert error(b, factor, linalg.solve_triangular(factor, b, lower=True, scheduler=s)) < USUAL
    a = ill_conditioned(N, condition, dtype) * grades * grades[::-1, None]
    assert lu_error(a, *(factors := lu(s, a))) < USUAL
    assert solution_error(a, linalg.lu_solve(factors, b, scheduler=s), b) < USUAL


@pytest.mark.parametrize(("dtype", "tiny"), [("float64", 1e-300), ("complex64", 1e-34)])
def test_tensor_cores_keep_the_bound_with_no_help_from_the_hosts_guard(cores, dtype, tiny):
    n = 4224 if cores.on_gpu else 512
    kernel, a = cores.kernels["float64" if dtype == "float64" else "float32"][0], definite(n, dtype)
    with cores.scheduler() as s:
        for scale in 1, tiny:
            assert cholesky_error(a * scale, cholesky(s, a * scale)) < USUAL
            assert kernel in s.report.engines[0].kernel.split("+")
        a[:, : n // 2 : 2] *= 1e-6  # so that the device's guard must refuse
        a[: n // 2 : 2] *= 1e6
        assert lu_error(a * tiny**0.5, *lu(s, a * tiny**0.5)) < USUAL


@pytest.mark.parametrize("lower", [False, True])
def test_a_matrix_that_is_not_definite_has_its_leading_block_factored(s, lower):
    good = definite(N)
    (a := good.copy())[200, 200] = -1
    with pytest.raises(LinAlgError, match="not positive definite"):
        linalg.cholesky(a, upper=not lower, scheduler=s)
    assert ran_on_devices(s)
    factor, info = routine(s, lapack.potrf, a, lower, Style())
    assert info == 201
    assert np.isfinite(factor).all()
    assert_allclose(factor[:200, :200], scipy.linalg.cholesky(good[:200, :200], lower), atol=1e-12)


@pytest.mark.parametrize("a", [np.zeros((N, N)), np.diag(np.r_[np.ones(N - 1), 0])])
def test_a_semidefinite_matrix_is_not_definite(s, a):
    assert routine(s, lapack.potrf, a, True, Style())[1] == scipy.linalg.lapack.dpotrf(a)[1] > 0


def test_lu_carries_on_past_a_column_of_zeros(s):
    (a := gaussian(N, N))[:, 170] = 0
    for function, arguments in (linalg.solve, (a, a[0])), (linalg.inv, (a,)):
        with pytest.raises(LinAlgError, match="Singular matrix"):
            function(*arguments, scheduler=s)
        assert ran_on_devices(s)
    assert linalg.slogdet(a, scheduler=s) == (0, -np.inf)
    with pytest.warns(scipy.linalg.LinAlgWarning, match="number 171 is exactly zero") as caught:
        factors, pivots = lu(s, a)
    assert caught[0].filename == __file__
    assert lu_error(a, factors, pivots) < USUAL
    assert_array_equal(pivots, scipy.linalg.lapack.dgetrf(a)[1])


def test_a_zero_on_a_triangles_diagonal_leaves_b_alone(s):
    a, b = np.triu(definite(N)), np.asfortranarray(gaussian(N, 4))
    a[140, 140] = a[260, 260] = 0
    with pytest.raises(LinAlgError, match="diagonal 140"):
        linalg.solve_triangular(a, b, overwrite_b=True, scheduler=s)
    assert_array_equal(b, gaussian(N, 4))


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("order", "CF")
def test_what_is_not_referenced_is_neither_read_nor_written(s, lower, order):
    good, b = definite(N, "complex128"), gaussian(N, 2, dtype="complex128")
    other = np.tri(N, k=-1, dtype=bool).T if lower else np.tri(N, k=-1, dtype=bool)
    a = np.array(np.where(other, np.nan, good), order=order)
    a.imag[np.diag_indices(N)] = np.nan
    factor, _ = routine(s, lapack.potrf, a, lower, Style(), clean=False)
    assert np.isnan(factor[other]).all()
    assert_allclose(factor[~other], scipy.linalg.cholesky(good, lower)[~other], atol=1e-12)
    assert not linalg.cholesky(a, upper=not lower, scheduler=s)[other].any()
    assert ran_on_devices(s)

    x = linalg.cho_solve((factor, lower), b, check_finite=False, scheduler=s)
    assert ran_on_devices(s)
    assert solution_error(good, x, b) < USUAL
    inverse = routine(s, lapack.potri, factor, lower, Style())
    assert_allclose(inverse, np.where(other, np.nan, np.linalg.inv(good)), atol=1e-14)

    unit = np.array(factor / 10, order=order)
    np.fill_diagonal(unit, np.nan)
    options = {"lower": lower, "unit_diagonal": True, "check_finite": False}
    x = linalg.solve_triangular(unit, b, **options, scheduler=s)
    assert ran_on_devices(s)
    assert_allclose(x, scipy.linalg.solve_triangular(unit, b, **options), atol=1e-12)


@pytest.mark.parametrize("where", [(N - 1, 0), (41, 40), (7, 7), (3, 250)])
def test_check_finite_looks_at_every_entry(s, where):
    (a := definite(N))[where] = np.inf
    with pytest.raises(ValueError, match="infs or NaNs"):
        linalg.solve_triangular(a, a[0], unit_diagonal=True, scheduler=s)
    with pytest.raises(ValueError, match="infs or NaNs"):
        linalg.cho_solve((a, False), a[0], scheduler=s)
    with pytest.raises(ValueError, match="infs or NaNs"):
        linalg.lu_factor(a, scheduler=s)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_the_original_gets_inf_and_nan(s, value):
    a, b = definite(N), gaussian(N)
    b[9] = value
    assert_array_equal(linalg.solve(a, b, scheduler=s), np.linalg.solve(a, b))
    a[N - 1, 20] = value
    assert_array_equal(linalg.inv(a, scheduler=s), np.linalg.inv(a))
    assert_array_equal(linalg.slogdet(a, scheduler=s), np.linalg.slogdet(a))
    assert routine(s, lapack.potrf, a, True, Style()) is None


def test_the_original_gets_a_solution_that_overflows(s):
    a, b = np.eye(N, dtype="float32") + 4 * np.eye(N, k=1, dtype="float32"), np.ones(N, "float32")
    expected = scipy.linalg.solve_triangular(a, b)
    assert not np.isfinite(expected).all()
    assert_array_equal(linalg.solve_triangular(a, b, scheduler=s), expected)


@pytest.mark.parametrize("rows", [40, 700])
@pytest.mark.parametrize("dtype", TYPES)
def test_the_first_of_equal_pivots_wins_by_the_sum_of_the_parts(s, rows, dtype):
    """Each column has entries in rows of its own, so no rounding can break a tie."""
    random, a = np.random.default_rng(0), np.zeros((rows, 8), dtype)
    values = [6, -6, 3 + 3j, 2 - 4j, 5j] if a.dtype.kind == "c" else [6, -6, 5]
    a[np.arange(rows), random.permutation(rows) % 8] = random.choice(values, rows)
    assert_array_equal(lu(s, a)[1], scipy.linalg.lu_factor(a)[1])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("direction", [-1, 1])
def test_the_result_scales_with_the_matrix(s, dtype, direction):
    root = 2.0 ** (direction * (498 if np.finfo(dtype).bits == 64 else 48))  # 1e±300, or 1e±29
    a, general = definite(N, dtype), gaussian(N, N, dtype=dtype)
    assert cholesky_error(a, cholesky(s, a * root**2) / root) < USUAL
    factors, pivots = lu(s, general * root**2)
    unscaled = np.tril(factors, -1) + np.triu(factors) / root**2
    assert lu_error(general, unscaled, pivots) < USUAL

    wild = (root ** np.random.default_rng(0).uniform(-1, 1, N)).astype(a.real.dtype)
    a = a * wild * wild[:, None]
    assert cholesky_error(a, cholesky(s, a)) < USUAL


def test_numpy_works_in_float64_and_scipy_in_float32(s):
    a, b = ill_conditioned(N, 1e6, "float32"), gaussian(N, dtype="float32")
    exact = np.linalg.solve(a.astype(float), b.astype(float))
    as_numpy = linalg.solve(a, b, scheduler=s)
    assert ran_on_devices(s)
    as_scipy = linalg.lu_solve(lu(s, a), b, scheduler=s)
    assert as_numpy.dtype == as_scipy.dtype == np.float32
    errors = [np.linalg.norm(x - exact) / np.linalg.norm(exact) for x in (as_numpy, as_scipy)]
    assert errors[0] < 1e-7
    assert 1e-5 < errors[1] < 0.1


def test_a_device_that_flushes_subnormals_leaves_tiny_matrices_alone(device, pretend):
    pretend(device, flushes_subnormals=True)
    a = gaussian(40, 40, dtype="float32")
    with forced(device) as s:
        assert lu_error(a, *lu(s, a)) < USUAL
        assert routine(s, lapack.getrf, a * np.float32(1e-36), Style()) is None


@pytest.mark.gpu
def test_indices_pass_two_to_the_31(device):
    n = 46_400
    a = np.zeros((n, n), "float32")
    np.fill_diagonal(a, 4)
    a[-1, :-1], a[-1, -1] = 2, n + 8
    with forced(device) as s:
        assert_array_equal(cholesky(s, a)[-1], np.r_[np.ones(n - 1), 3])
