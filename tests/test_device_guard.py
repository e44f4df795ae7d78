"""The kernels that scale by rows, and the guard that decides on the device whether they may run."""

import itertools

import numpy as np
import pytest
from numerics import LAYOUTS, assert_within, gaussian, laid_out, widened
from routes import total
from tensor_cores import tensor_cores_fixture

import hetmm
from hetmm.engines.opencl.kernels import guarded, trials
from hetmm.profiles.kernels import KERNELS, Witness

tensor_cores = tensor_cores_fixture()

M, N, K = 70, 45, 600
USUAL = {"float32": 8, "float64": 2}  # times S. Tensor cores truncate their float32 sums

both_types = pytest.mark.parametrize("dtype", ["float32", "float64"])


def scales(random, count, spread):
    return 2.0 ** random.uniform(-spread, spread, count)


def ordinary(random, m, n, k):
    a, b = random.standard_normal((m, k)), random.standard_normal((k, n))
    yield "Gaussian", a, b
    yield "uniform", random.uniform(-1, 1, (m, k)), random.uniform(-1, 1, (k, n))
    yield "positive", random.random((m, k)), random.exponential(size=(k, n))
    yield "half zeros", np.maximum(a, 0), np.maximum(b, 0)
    yield "scaled", a * scales(random, (m, 1), 40), b * scales(random, n, 40)
    yield "rows of zeros", a * (np.arange(m) % 3 > 0)[:, np.newaxis], b * (np.arange(n) % 4 > 0)
    yield "small whole numbers", np.round(9 * a), np.round(9 * b)


def awkward(random):
    a, b, inner = (
        random.standard_normal((K, K)),
        random.standard_normal((K, N)),
        scales(random, K, 30),
    )
    yield "inner scale", a[:M] * inner, b / inner[:, np.newaxis]
    outlier, hole = a[:M].copy(), b.copy()
    outlier[3, 17], hole[17, 5] = 1e14, 0
    yield "an outlier meets a zero", outlier, hole
    yield "triangular", np.triu(a)[-M:], b
    yield "banded", np.triu(np.tril(a, 3), -3)[:M], b
    yield "sparse", a[:M] * (random.random((M, K)) < 0.02), b * (random.random((K, N)) < 0.02)


@both_types
def test_ordinary_data_passes(tensor_cores, dtype):
    with tensor_cores.scheduler() as scheduler:
        for name, a, b in ordinary(np.random.default_rng(0), M, N, K):
            a, b = a.astype(dtype), b.astype(dtype)
            assert_within(USUAL[dtype], scheduler.matmul(a, b), a, b)
            assert tensor_cores.passed(scheduler, dtype), name


@pytest.mark.gpu
@both_types
def test_chance_refuses_no_entry_of_a_large_tile(tensor_cores, dtype):
    with tensor_cores.scheduler() as scheduler:
        for name, a, b in ordinary(np.random.default_rng(0), 1024, 1024, 1000):
            scheduler.matmul(a.astype(dtype), b.astype(dtype))
            assert tensor_cores.passed(scheduler, dtype), name
        x = np.maximum(np.random.default_rng(0).standard_normal((2048, 16384), dtype), 0)
        assert_within(8, scheduler.matmul(x, x[::-1].T)[::300, ::200], x[::300], x[::-200].T)
        assert tensor_cores.passed(scheduler, dtype)


@both_types
def test_awkward_data_goes_to_the_reserve(tensor_cores, dtype):
    reserve = KERNELS[tensor_cores.kernels[dtype][0]].witness.reserve
    with tensor_cores.scheduler() as scheduler:
        for name, a, b in awkward(np.random.default_rng(0)):
            a, b = a.astype(dtype), b.astype(dtype)
            assert_within(K + 8, scheduler.matmul(a, b), a, b)
            assert reserve in scheduler.report.engines[0].kernel.split("+"), name


@both_types
def test_the_identity_is_exact(tensor_cores, dtype):
    flat = 1 + np.random.default_rng(0).random((M, 130)).astype(dtype) / 64
    with tensor_cores.scheduler() as scheduler:
        for a in flat, flat[:, :2], flat * np.finfo(dtype).smallest_normal / 8:
            identity = np.eye(a.shape[1], dtype=dtype)
            np.testing.assert_array_equal(scheduler.matmul(a, identity), a)
            np.testing.assert_array_equal(scheduler.matmul(identity, a.T), a.T)
            assert not tensor_cores.passed(scheduler, dtype)


def test_two_large_whole_numbers_meet_exactly_in_float32(tensor_cores):
    a = np.full((3, 256), 100, "float32")
    a[:, 0] = 2049
    b = a[:2].T.copy()
    with tensor_cores.scheduler() as scheduler:
        np.testing.assert_array_equal(scheduler.matmul(a, b), 2049**2 + 255 * 100**2)
        assert not tensor_cores.passed(scheduler, "float32")
        b[0] = 2047
        np.testing.assert_array_equal(scheduler.matmul(a, b), 2049 * 2047 + 255 * 100**2)
        assert tensor_cores.passed(scheduler, "float32")


@pytest.mark.parametrize("bits", [1, 10, 22])
def test_whole_numbers_are_rebuilt_exactly(tensor_cores, bits):
    random = np.random.default_rng(bits)
    a, b = (random.integers(-(2**bits), 2**bits, x, endpoint=True) for x in ((M, 500), (500, N)))
    with tensor_cores.scheduler() as scheduler:
        np.testing.assert_array_equal(scheduler.matmul(a * 1.0, b * 1.0), a @ b)
        assert tensor_cores.passed(scheduler, "float64")


@both_types
def test_parallel_rows_do_not_wrap(tensor_cores, dtype):
    """Their sums are as large as their norms allow, and the norms cover an octave."""
    a = (gaussian(K) * 2 ** np.linspace(0, 1, 120)[:, np.newaxis]).astype(dtype)
    with tensor_cores.scheduler() as scheduler:
        for b in a.T.copy(), -a.T:
            assert_within(8, scheduler.matmul(a, b), a, b)
            assert tensor_cores.passed(scheduler, dtype)


@both_types
def test_norms_may_overflow_and_entries_be_subnormal(tensor_cores, dtype):
    info, a, b = np.finfo(dtype), gaussian((M, K), dtype, 1), gaussian((K, N), dtype, 2)
    large = info.max / (16 if dtype == "float64" else 2**30)
    with tensor_cores.scheduler() as scheduler:
        for left, right in (a * large, b / large), (a * (info.tiny / 32), b * large**0.5):
            assert_within(4, scheduler.matmul(left, right), left, right)
            assert tensor_cores.passed(scheduler, dtype)


@both_types
@pytest.mark.parametrize("special", [np.inf, np.nan])
def test_inf_and_nan_reach_even_a_column_of_zeros(tensor_cores, dtype, special):
    a, b = gaussian((M, K), dtype), np.zeros((K, 2), dtype)
    a[5, K - 1] = special
    with tensor_cores.scheduler() as scheduler:
        result = scheduler.matmul(a, b)
        assert not tensor_cores.passed(scheduler, dtype)
    assert np.isnan(result[5]).all()
    assert not np.delete(result, 5, axis=0).any()


@both_types
def test_only_the_refused_pairs_change_kernel(tensor_cores, dtype):
    a, b = gaussian((256, 128), dtype, 1), gaussian((128, 128), dtype, 2)
    kernel = tensor_cores.kernels[dtype][0]
    with tensor_cores.scheduler(recursion_point=128) as scheduler:
        scheduler.matmul(a, b)
        launches = total(scheduler, "launches")
        a[200, 1:] = 0
        for _ in range(3):
            assert_within(16, scheduler.matmul(a, b), a, b)
            ran = set(scheduler.report.engines[0].kernel.split("+"))
            assert ran == {kernel, KERNELS[kernel].witness.reserve}
            assert total(scheduler, "launches") == launches
        scheduler.matmul(a[:128], b)
        assert tensor_cores.passed(scheduler, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_any_shape_layout_stack_or_memory(tensor_cores, dtype):
    use = np.finfo(dtype).dtype.name
    a, b = gaussian((131, 257), dtype, 1), gaussian((257, 67), dtype, 2)

    def check(scheduler, left, right, given=None):
        assert_within(USUAL[use], result := scheduler.matmul(given or left, right), left, right)
        assert tensor_cores.passed(scheduler, use)
        return result

    with tensor_cores.scheduler() as scheduler:
        for left, right in itertools.pairwise(LAYOUTS[:5]):
            check(scheduler, laid_out(a, left), laid_out(b, right))
        check(scheduler, a[:1], b[:, :1])
        check(scheduler, a[:60].reshape(3, 20, -1), np.stack(np.split(b[:, :27], 3, axis=1)))
        gram = check(scheduler, b.T, b)
        np.testing.assert_array_equal(gram, gram.T)
        with scheduler.keep(a) as kept:
            check(scheduler, a, b, kept)
            check(scheduler, a, b, kept)
            assert total(scheduler, "bytes_to_device") == b.nbytes
    a, b = gaussian((150, 2100), dtype, 1), gaussian((2100, 30), dtype, 2)
    with tensor_cores.scheduler(memory_limit=8 << 20) as scheduler:
        check(scheduler, a, b)
        assert total(scheduler, "launches") > 1
        assert total(scheduler, "peak_bytes") <= 8 << 20


@pytest.mark.gpu
@both_types
def test_k_may_be_longer_than_a_sum_of_bytes_holds(tensor_cores, dtype):
    k = 140_000
    a, b = np.full((1, k), np.pi, dtype), np.full((k, 2), -np.e, dtype)
    with tensor_cores.scheduler() as scheduler:
        assert_within(k / 100, scheduler.matmul(a, b), a, b)
        assert tensor_cores.passed(scheduler, dtype)


@both_types
def test_tensor_cores_false_turns_them_off(tensor_cores, dtype):
    with tensor_cores.scheduler(tensor_cores=False) as scheduler:
        scheduler.matmul(gaussian((M, K), dtype), gaussian((K, N), dtype))
        assert scheduler.report.engines[0].kernel == "portable"


def near_the_edge(random, dtype):
    """A few rows and columns, made to err as much as they can while they might still pass."""
    k, kind = int(random.choice([5, 24, 64, 128, 128, 300])), random.integers(5)
    a, b = abs(random.standard_normal((2, 3, k))) + random.choice([0.0, 1.0])
    bits = np.finfo(dtype).nmant
    if kind == 0:  # the inner dimension's scale cancels
        inner = scales(random, k, random.uniform(0, 1) ** 3 * bits)
        a, b = a * inner, b / inner
    elif kind == 1:  # outliers set the scale, and meet zeros
        a[:, 0], b[:, 0], a[:, 1], b[:, 1] = scales(random, 3, bits / 2), 0, 0, scales(random, 3, 9)
    elif kind == 2:  # large where the other is small, but for a few terms
        side, small = random.random(k) < 0.5, 2.0 ** -random.uniform(0, bits + 10)
        own = np.arange(k) >= random.integers(0, 1 + k // 8)
        a, b = np.where(own & side, a * small, a), np.where(own & ~side, b * small, b)
    elif kind == 3:  # sparse
        a, b = (x * (random.random(x.shape) < random.uniform(0.05, 1)) for x in (a, b))
    else:  # whole numbers whose sums are about to leave the exact range
        a[:, 0] *= random.choice([1, 10, 30])
        b[:, 0] *= random.choice([1, 10, 30])
        size = 2.0**bits * random.uniform(0.3, 1) / (a @ b.T).max()
        share = random.choice([0.5, 0.5, random.uniform(0.1, 0.9)])
        a, b = np.floor(a * size**share), np.floor(b * size ** (1 - share))
    return a.astype(dtype), b.T.astype(dtype), kind == 4


def hunt(tensor_cores, dtype, cases):
    """For each input that passes the guard, whether it keeps the contract."""
    random = np.random.default_rng(13)
    with tensor_cores.scheduler() as scheduler:
        for _ in range(cases):
            a, b, whole = near_the_edge(random, dtype)
            result = scheduler.matmul(a, b)
            if tensor_cores.passed(scheduler, dtype):
                exact = widened(a) @ widened(b)
                bound = 0 if whole else (len(b) + 8) * np.finfo(dtype).eps * exact
                yield bool((abs(result - exact) <= bound).all())


@both_types
def test_nothing_that_passes_breaks_the_contract(tensor_cores, dtype):
    cases = 1500 if hetmm.devices()[tensor_cores.device].kind == "gpu" else 200
    kept = list(hunt(tensor_cores, dtype, cases))
    assert all(kept)
    assert 0.2 < len(kept) / cases < 0.8


@both_types
def test_the_hunt_finds_what_a_lax_guard_lets_through(tensor_cores, dtype, monkeypatch):
    monkeypatch.setattr(trials, "self_check", lambda *_: None)  # which would notice first
    monkeypatch.setattr(guarded, "_MORE_THAN_ONE_TERM", 0)
    monkeypatch.setattr(Witness, "least_overlap", 0)
    assert not all(hunt(tensor_cores, dtype, 200))
