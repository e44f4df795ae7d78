"""`hetmm.linalg` gives what NumPy and SciPy give, for any size, layout and limit on memory."""

import inspect
import json
import tracemalloc

import numpy as np
import pytest
import scipy.linalg
from factors import PLACES, TYPES, USUAL, definite, forced, gaussian, lu_error, routine
from factors import ran_on_devices as ran
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import launches

import hetmm
from hetmm import linalg
from hetmm.linalg import lapack
from hetmm.linalg.lapack import Style

ORIGINALS = {
    name: getattr(np.linalg, name, None) or getattr(scipy.linalg, name) for name in linalg.__all__
}
SOLVERS = [name for name in ORIGINALS if name not in ("qr", "lstsq", "eigh", "eigvalsh", "svd")]

LAYOUTS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "backwards": lambda x: np.flip(np.flip(x).copy()),
    "strided": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "within another": lambda x: np.pad(x, 3)[(slice(3, -3),) * x.ndim],
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
}


@pytest.fixture(scope="module")
def schedulers(device):
    made = {limit: forced(device, limit) for limit in (None, 1 << 20, 300 << 10, 64 << 10)}
    yield made
    for scheduler in made.values():
        scheduler.close()


@pytest.fixture
def s(schedulers):
    return schedulers[None]


def compare(s, name, *arguments, **options):
    """For well-conditioned matrices."""
    found = getattr(linalg, name)(*arguments, **options, scheduler=s)
    if name == "cholesky" and options.pop("upper", False):  # which NumPy 1 lacks
        expected = np.linalg.cholesky(arguments[0].T).T.copy()
    else:
        expected = ORIGINALS[name](*arguments, **options)
    assert type(found) is type(expected)
    pairs = zip(found, expected, strict=True) if type(found) is not np.ndarray else None
    for ours, theirs in pairs or [(found, expected)]:
        assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
        assert ours.flags.c_contiguous == theirs.flags.c_contiguous
        assert ours.flags.f_contiguous == theirs.flags.f_contiguous
        eps = np.finfo(theirs.dtype).eps if theirs.dtype.kind in "fc" else 0
        assert_allclose(ours, theirs, rtol=0, atol=200 * eps * np.max(abs(theirs), initial=1))


def arguments_for(name, a, b):
    if name == "cho_solve":
        return (scipy.linalg.cholesky(a), False), b
    if name == "lu_solve":
        return scipy.linalg.lu_factor(a[::-1]), b
    if name in ("solve", "lu_factor", "inv", "slogdet"):
        a = a[::-1].copy()  # so that it needs pivoting
    return (a, b) if "solve" in name else (a,)


@settings(max_examples=120)
@given(data=st.data())
def test_any_size_layout_and_limit_gives_the_originals_result(schedulers, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    def laid_out(x):
        if isinstance(x, tuple):
            return laid_out(x[0]), x[1]
        x = LAYOUTS[draw(*LAYOUTS)](x)
        x.flags.writeable = False
        return x

    name, dtype, limit = draw(*SOLVERS), draw(*TYPES), draw(*schedulers)
    n = draw(1, 2, 16, 33, 127, 129, 200, 257) + draw(0, 0, 7)
    sides = draw((), (1,), (5,), (65,), (150,))
    a, b = definite(n, dtype, seed=n), gaussian(n, *sides, dtype=dtype)
    options, flag = {}, draw(False, True)
    if name == "solve_triangular":
        options = {"trans": draw(0, "T", 2), "lower": flag, "unit_diagonal": draw(False, True)}
        a = a / a[0, 0]
    elif name == "lu_solve":
        options = {"trans": draw(0, 1, 2)}
    elif name == "cholesky" and flag:
        options = {"upper": True}
    arguments = arguments_for(name, a, b)
    if name == "cho_solve" and flag:
        arguments = (arguments[0][0].conj().T, True), b

    compare(s := schedulers[limit], name, *map(laid_out, arguments), **options)
    assert launches(s) > 0 or limit == 64 << 10
    assert ran(s) or limit
    assert all(x.peak_bytes <= (limit or np.inf) for x in s.report.engines)


@pytest.mark.parametrize("name", ORIGINALS)
def test_each_has_its_originals_parameters(name):
    ours, theirs = (inspect.signature(x).parameters for x in (vars(linalg)[name], ORIGINALS[name]))
    assert [(x.name, x.default) for x in theirs.values()] == [
        (x.name, x.default) for x in ours.values() if x.name in theirs
    ]
    assert set(ours) - set(theirs) <= {"scheduler", "upper"}


@pytest.mark.parametrize("name", SOLVERS)
def test_a_card_with_its_own_memory_gets_it_through_the_rings(discrete, name):
    with forced(discrete) as s:
        compare(s, name, *arguments_for(name, definite(400), gaussian(400, 300)))
        assert ran(s)


@pytest.mark.parametrize("shape", [(300, 70), (70, 300), (1, 9), (9, 1), (290, 301)])
@pytest.mark.parametrize("limit", [None, 300 << 10])
def test_lu_takes_any_shape(schedulers, shape, limit):
    a = gaussian(*shape)
    factors, pivots = linalg.lu_factor(a, scheduler=schedulers[limit])
    assert ran(schedulers[limit])
    assert lu_error(a, factors, pivots) < USUAL
    assert_array_equal(pivots, scipy.linalg.lu_factor(a)[1])


@pytest.mark.parametrize(
    ("first", "second"),
    [("int8", "float32"), ("float32", "complex64"), ("int64", "uint8"), ("complex64", "float64")],
)
@pytest.mark.parametrize("name", ["solve", "solve_triangular", "cholesky", "lu_factor"])
def test_types_are_promoted_as_the_original_promotes_them(s, name, first, second):
    compare(s, name, *arguments_for(name, definite(40).astype(first), gaussian(40).astype(second)))
    assert ran(s)


def test_stacks_lists_and_mapped_files_are_taken(s, tmp_path):
    a = np.array([[definite(20, seed=i + j) for i in range(3)] for j in (0, 5)])
    np.save(tmp_path / "a.npy", a[0, 0])
    for name, *arguments in [
        *[(name, a) for name in ("cholesky", "inv", "slogdet")],
        ("solve", a, gaussian(2, 1, 20, 4)),
        ("solve", a[0, 0], gaussian(5, 20, 4)),
        ("solve", a[0, 0].tolist(), [1] * 20),
        ("inv", np.load(tmp_path / "a.npy", "r")),
    ]:
        compare(s, name, *arguments)
        assert ran(s)
    a[1, 1, 5] = 0
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        linalg.inv(a, scheduler=s)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("cholesky", [np.ones((2, 3))]),
        ("cholesky", [np.eye(2, dtype="float16")]),
        ("inv", [np.ones(3)]),
        ("inv", [np.eye(2).astype(object)]),
        ("slogdet", ["text"]),
        ("solve", [np.eye(3), np.ones(2)]),
        ("solve", [np.ones((2, 3, 3)), np.ones((4, 3, 1))]),
        ("solve", [np.eye(1), 1.0]),
        ("solve_triangular", [np.eye(3), np.ones(2)]),
        ("cho_solve", [(np.ones((2, 3)), True), np.ones(2)]),
        ("lu_solve", [(np.eye(3), np.arange(2)), np.ones(3)]),
        ("lu_factor", [[[1, 2], [3]]]),
    ],
)
def test_bad_arguments_get_the_originals_errors(s, name, arguments):
    with pytest.raises((ValueError, TypeError)) as expected:
        ORIGINALS[name](*arguments)
    with pytest.raises(expected.type) as found:
        getattr(linalg, name)(*arguments, scheduler=s)
    assert str(found.value) == str(expected.value)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_empty_matrices_and_subclasses_get_the_originals_results(s):
    assert linalg.solve(np.eye(3), np.ones((3, 0)), scheduler=s).shape == (3, 0)
    assert linalg.slogdet(np.ones((0, 0)), scheduler=s) == (1, 0)
    assert type(linalg.inv(np.matrix(definite(3)), scheduler=s)) is np.matrix
    with pytest.raises(TypeError, match="scheduler must be"):
        linalg.inv(np.eye(2), scheduler="gpu")


@pytest.mark.parametrize("order", "CF")
def test_an_argument_is_overwritten_only_where_scipy_would(s, order):
    a, b = (np.array(x, order=order) for x in (gaussian(150, 150), gaussian(150, 3)))
    factors = linalg.lu_factor(a, overwrite_a=True, scheduler=s)
    x = linalg.lu_solve(factors, b, overwrite_b=True, scheduler=s)
    assert ran(s)
    assert (factors[0] is a, x is b) == (order == "F",) * 2
    assert np.array_equal(a, gaussian(150, 150)) == (order == "C")
    assert_allclose(gaussian(150, 150) @ x, gaussian(150, 3), atol=1e-9)


@pytest.mark.parametrize("trans", range(3))
@pytest.mark.parametrize("lower", [False, True])
def test_a_triangle_may_stand_on_the_right(s, lower, trans):
    a, b = definite(140, "complex128"), gaussian(70, 140, dtype="complex128")
    x = routine(s, lapack.trsm, a, b, True, lower, trans, False, Style())
    assert_allclose(x, scipy.linalg.blas.ztrsm(1, a, b, 1, lower, trans), atol=1e-14)
    assert x.flags.f_contiguous


def test_only_what_matters_crosses_and_only_once(s):
    a = definite(512, "float32")
    factor = linalg.cholesky(a, scheduler=s)
    [counts] = s.report.engines
    assert counts.bytes_to_device == counts.bytes_from_device < 0.6 * a.nbytes
    linalg.cho_solve((factor, True), a[0], scheduler=s)
    assert s.report.engines[0].bytes_to_device < 0.6 * a.nbytes
    linalg.slogdet(a, scheduler=s)
    [counts] = s.report.engines
    assert (counts.bytes_to_device, counts.bytes_from_device) == (a.nbytes, 8 * len(a))


@pytest.mark.parametrize(("name", "copies"), [("cholesky", 1), ("inv", 1), ("slogdet", 0)])
def test_the_host_holds_nothing_large_but_the_result(s, name, copies):
    a = definite(512)
    getattr(linalg, name)(a[:9, :9], scheduler=s)
    tracemalloc.start()
    try:
        getattr(linalg, name)(a, scheduler=s)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert ran(s)
    assert peak_bytes < (copies + 0.25) * a.nbytes


@pytest.mark.parametrize("place", PLACES)
def test_progress_the_trace_and_the_report_describe_the_call(device, place, tmp_path):
    told, flops, trace = [], 2 * 300**3 // 3 + 2 * 300**2, tmp_path / "trace.json"
    with forced(device, PLACES[place], progress=lambda *x: told.append(x), trace=trace) as s:
        linalg.solve(gaussian(300, 300), gaussian(300), scheduler=s)
        [counts] = s.report.engines
    assert counts.flops == pytest.approx(flops, rel=0.01)
    assert counts.compute_seconds > 0
    assert "leaves" in counts.kernel
    assert len(told) > 10
    assert told == sorted(told)
    assert {total for _, total in told} == {told[-1][0]} == {flops}
    names = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
    assert {"solve of 300 × 300, with 1 on the right", "upload", "multiply", "download"} <= names


def test_a_callback_may_itself_solve(device):
    inner, a = [], definite(40)

    def progress(done, total):
        inner.append(linalg.inv(a, scheduler=s))

    with forced(device, progress=progress) as s:
        compare(s, "cholesky", definite(200))
    assert 1 < len(inner) < 20
    assert_allclose(inner @ a, [np.eye(40)] * len(inner), atol=1e-12)


def test_what_fits_no_device_has_its_updates_shared(pocl_pair):
    with hetmm.Scheduler(pocl_pair, use_cpu=False, k1=0, memory_limit=400 << 10) as s:
        compare(s, "solve", definite(500)[::-1], gaussian(500, 2))
        assert [x.launches > 0 for x in s.report.engines] == [True, True]


@pytest.mark.parametrize("name", SOLVERS)
def test_lapack_gets_whatever_is_below_k0(device, name):
    with hetmm.Scheduler([device], k0=80, memory_limit=300 << 10) as s:
        compare(s, name, *arguments_for(name, definite(50), gaussian(50, 50)))
        assert [x.kind for x in s.report.engines] == ["blas"]
        compare(s, name, *arguments_for(name, definite(400), gaussian(400, 100)))
        assert launches(s) > 0
    with hetmm.Scheduler([device], k0=150, memory_limit=300 << 10) as s:  # as are all the pieces
        compare(s, name, *arguments_for(name, definite(400), gaussian(400, 100)))
        assert "leaves" not in "".join(x.kernel for x in s.report.engines)


def test_kept_panels_make_way_and_products_go_on(device):
    x = gaussian(200, 200)
    with forced(device, 1 << 20) as s:
        kept = s.keep(x)
        for _ in range(3):
            assert_allclose(s.matmul(kept, x), x @ x, atol=1e-11)
            compare(s, "cholesky", definite(280))
            assert ran(s)
            assert_allclose(s.matmul(x[:50], x), x[:50] @ x, atol=1e-11)


def test_deterministic_calls_repeat_their_bits(device):
    a = gaussian(300, 300)
    with forced(device, deterministic=True) as s:
        assert_array_equal(linalg.inv(a, scheduler=s), linalg.inv(a, scheduler=s))
        assert ran(s)
