"""Winograd's recursion, over BLAS and over devices."""

import numpy as np
import pytest
from machines import gpu, host
from support import launches, whole_numbers

import hetmm
from hetmm.engines.protocol import Meter
from hetmm.host import results
from hetmm.profiles.schema import Profile

SHAPES = [(64, 64, 64), (65, 67, 69), (130, 47, 301), (33, 255, 18)]


@pytest.fixture(params=["blas", "device"])
def make(request, device):
    """Makes schedulers for one kind of leaf, and checks at the end that kernels ran on a device."""
    made = []

    def make(**options):
        where = {"devices": [device], "use_cpu": False} if request.param == "device" else {}
        made.append(hetmm.Scheduler(**{"devices": []} | where | options))
        return made[-1]

    yield make
    for scheduler in made:
        assert (launches(scheduler) > 0) == (request.param == "device")
        scheduler.close()


def work(scheduler):
    return sum(engine.flops for engine in scheduler.report.engines)


@pytest.mark.parametrize("levels", [1, 2, 3])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_whole_numbers_are_exact_in_any_shape_and_layout(make, levels, dtype):
    scheduler = make(winograd=levels)
    for seed, (m, n, k) in enumerate(SHAPES):
        a, b = whole_numbers((m, k), dtype, seed), whole_numbers((k, n), dtype, seed + 9)
        for first, second, order in ("CCC", "FCF", "CFC", "FFC"):
            out = np.full((m, n), np.nan, dtype, order)
            scheduler.matmul(np.asarray(a, order=first), np.asarray(b, order=second), out)
            np.testing.assert_array_equal(out, a @ b)
            assert work(scheduler) < 0.95 * m * n * k * (8 if dtype == "complex64" else 2)


@pytest.mark.parametrize("levels", [1, 2, 3])
def test_each_level_makes_seven_products_of_eight(make, levels):
    scheduler = make(winograd=levels)
    a, b = whole_numbers((128, 192)), whole_numbers((192, 256), seed=1)
    np.testing.assert_array_equal(scheduler.matmul(a, b), a @ b)
    assert work(scheduler) == 2 * 128 * 192 * 256 * (7 / 8) ** levels
    assert f"Winograd levels: {levels}" in str(scheduler.plan(128, 256, 192))


@pytest.mark.parametrize("other", ["float16", "float32", "int8"])
@pytest.mark.parametrize("levels", [1, 2])
def test_narrow_operands_are_widened_before_they_are_summed(make, levels, other):
    scheduler = make(winograd=levels)
    a, b = whole_numbers((70, 51), "float16"), whole_numbers((51, 45), other, seed=1)
    for left, right in (a, b), (b.T, a.T), (scheduler.keep(a), b):
        expected = b.T @ a.T if right.shape == a.T.shape else a @ b
        np.testing.assert_array_equal(scheduler.matmul(left, right), expected, strict=True)
        assert work(scheduler) < 0.95 * 2 * 70 * 51 * 45


def test_gemm_and_stacks(make):
    scheduler = make(winograd=2)
    a, b, c = (
        whole_numbers((3, 70, 51)),
        whole_numbers((51, 45), seed=1),
        whole_numbers((3, 70, 45)),
    )
    expected = 0.5 * (a @ b) - 2 * c
    np.testing.assert_array_equal(scheduler.gemm(a, b, c, alpha=0.5, beta=-2), expected)
    assert work(scheduler) < 0.9 * 2 * c.size * 51


def test_scratch_stays_within_the_memory_limit(make):
    scheduler = make(winograd=2, memory_limit=1 << 20)
    a, b = whole_numbers((601, 700)), whole_numbers((700, 499), seed=1)
    np.testing.assert_array_equal(scheduler.matmul(a, b), a @ b)
    assert 0 < scheduler.report.engines[0].peak_bytes <= 1 << 20
    assert work(scheduler) < 0.9 * 2 * a.size * 499


def test_levels_that_fit_only_in_tiny_tiles_are_dropped(device):
    a, b, counts = whole_numbers((128, 149)), whole_numbers((149, 170), seed=1), []
    for levels in 0, 3:
        options = {"winograd": levels, "memory_limit": 65536}
        with hetmm.Scheduler([device], use_cpu=False, **options) as scheduler:
            np.testing.assert_array_equal(scheduler.matmul(a, b), a @ b)
            counts.append(scheduler.report.engines[0].launches)
    assert 0 < counts[1] <= 2 * counts[0]


@pytest.mark.parametrize("recursion_point", [None, 60])
@pytest.mark.parametrize("poison", [np.inf, np.nan, 2.0**126])
def test_non_finite_and_huge_input_takes_the_classic_path(make, poison, recursion_point):
    scheduler = make(winograd=2, recursion_point=recursion_point)
    a, b = abs(whole_numbers((100, 110))) + 1, np.ones((110, 90), "f")
    a[7, 80] = poison
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(scheduler.matmul(a, b), a @ b)
        np.testing.assert_array_equal(scheduler.matmul(b.T, a.T), b.T @ a.T)


@pytest.mark.parametrize("levels", [1, 2, 3])
def test_the_normwise_bound(make, levels):
    random, k = np.random.default_rng(0), 256
    a, b = random.standard_normal((2, k, k), np.float32)
    a *= np.float32(10) ** random.integers(-4, 5, (k, 1)).astype("f")
    error = abs(make(winograd=levels).matmul(a, b) - a.astype("d") @ b).max()
    bound = 4.5**levels * (k + 6 * 2**levels) * k * np.finfo("f").eps * abs(a).max() * abs(b).max()
    assert error < bound / 100


def test_a_kept_operand_has_different_sums_on_each_side(device):
    a, b = whole_numbers((96, 96)), whole_numbers((96, 96), seed=1)
    with hetmm.Scheduler([device], use_cpu=False, winograd=1) as scheduler:
        kept = scheduler.keep(a)
        for _ in range(2):
            np.testing.assert_array_equal(scheduler.matmul(kept, b), a @ b)
            np.testing.assert_array_equal(scheduler.matmul(b, kept.T), b @ a.T)
        assert launches(scheduler)
        assert scheduler.report.engines[0].bytes_to_device == b.nbytes


def test_symmetric_and_integer_products_stay_classic(make):
    scheduler, x = make(winograd=2), np.random.default_rng(0).standard_normal((90, 70))
    whole = whole_numbers((40, 40), "int64") << 40
    np.testing.assert_array_equal(scheduler.matmul(whole, whole + 1), whole @ (whole + 1))
    gram = scheduler.matmul(x.T, x)
    np.testing.assert_array_equal(gram, gram.T)


@pytest.mark.parametrize("devices", [(), (gpu(memory_bytes=64 << 30),)], ids=["blas", "device"])
def test_auto_recurses_only_where_it_predicts_a_gain(devices):
    profile = Profile("test", "", host(), devices)
    auto, classic = (hetmm.Scheduler(profile=profile, winograd=x) for x in ("auto", 0))
    assert "Winograd" not in str(auto.plan(256, 256, 256))
    assert "Winograd" not in str(classic.plan(32768, 32768, 32768))
    large = [scheduler.plan(32768, 32768, 32768) for scheduler in (auto, classic)]
    assert "Winograd" in str(large[0])
    assert large[0].predicted_seconds < large[1].predicted_seconds


@pytest.mark.parametrize(
    ("value", "error"), [(-1, ValueError), ("on", ValueError), (1.5, TypeError)]
)
def test_bad_levels(value, error):
    with pytest.raises(error, match="winograd"):
        hetmm.Scheduler(winograd=value)


def test_on_blas_one_tile_is_summed_once_and_its_leaves_are_cut_into_brief_calls(monkeypatch):
    monkeypatch.setattr("hetmm.planning.tiling._LONGEST_BLAS_CALL_SECONDS", 1e-6)
    a, b = whole_numbers((1201, 90)), whole_numbers((90, 1101), seed=1)
    calls, count = [], Meter.multiplied
    monkeypatch.setattr(Meter, "multiplied", lambda *x: (calls.append(x[1]), count(*x)))
    with hetmm.Scheduler([], winograd=1) as scheduler:
        assert scheduler.plan(1201, 1101, 90).tiling.shape.entries == 1201 * 1101
        np.testing.assert_array_equal(scheduler.matmul(a, b), a @ b)
    assert max(calls) <= 2 * 256 * 256 * 90


def test_on_blas_the_scratch_is_used_again(monkeypatch):
    monkeypatch.setattr("hetmm.host.results._LEAST_BYTES", 1)
    regions, new = [], results._new_region
    monkeypatch.setattr("hetmm.host.results._new_region", lambda x: regions.append(x) or new(x))
    a = whole_numbers((300, 300))
    with hetmm.Scheduler([], winograd=2) as scheduler:
        for b in a + 1, a - 1:
            np.testing.assert_array_equal(scheduler.matmul(a, b), a @ b)
    assert len(regions) == 1
