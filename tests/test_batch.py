"""`hetmm.Batch`, and stacks as one launch."""

import numpy as np
import pytest
from faults import Saboteur
from hypothesis import given, settings
from hypothesis import strategies as st
from support import launches, needed, whole_numbers

import hetmm


@pytest.fixture(scope="module")
def forced(device):
    with hetmm.Scheduler([device], use_cpu=False) as scheduler:
        yield scheduler


def queue(batch, shapes, dtype="float32"):
    """Adds a product of each shape, and returns a function that checks them all."""
    pairs = [
        (whole_numbers((m, k), dtype, 2 * seed), whole_numbers((k, n), dtype, 2 * seed + 1))
        for seed, (m, n, k) in enumerate(shapes)
    ]
    results = [batch.add(a, b) for a, b in pairs]

    def check():
        for (a, b), result in zip(pairs, results, strict=True):
            np.testing.assert_array_equal(result, a @ b, strict=True)

    return check


def uploaded(scheduler):
    return sum(engine.bytes_to_device for engine in scheduler.report.engines)


@pytest.mark.parametrize(("count", "n"), [(100, 64), (10, 512), (1, 7)])
def test_a_group_that_fits_is_one_launch(forced, count, n):
    batch = hetmm.Batch(forced)
    check = queue(batch, [(n, n, n)] * count)
    assert len(batch) == count
    batch.execute()
    check()
    assert (len(batch), launches(forced)) == (0, 1)


def test_groups_form_by_shape_and_type(forced):
    batch = hetmm.Batch(forced)
    shapes = [(5, 6, 7), (33, 20, 140), (1, 1, 1)] * 4
    checks = [queue(batch, shapes, dtype) for dtype in ("f", "d", "F", "e")]
    batch.execute()
    for check in checks:
        check()
    assert launches(forced) == 3 * 4
    assert forced.report.engines[0].flops == 7 * 2 * sum(m * n * k for m, n, k in shapes)


def test_groups_are_one_job_so_their_copies_overlap(device):
    ends = []
    with hetmm.Scheduler([device], use_cpu=False, progress=lambda *x: ends.append(x)) as scheduler:
        batch = hetmm.Batch(scheduler)
        check = queue(batch, [(8, 8, 8), (9, 9, 9), (10, 10, 10)] * 2)
        batch.execute()
    check()
    assert {total for _, total in ends} == {4 * (8**3 + 9**3 + 10**3)}


def test_groups_spread_over_the_devices(pocl_pair):
    with hetmm.Scheduler(pocl_pair, use_cpu=False) as scheduler:
        batch = hetmm.Batch(scheduler)
        check = queue(batch, [(n, n, n) for n in range(10, 18)])
        batch.execute()
        check()
        assert [engine.launches > 0 for engine in scheduler.report.engines] == [True, True]


def test_groups_go_to_blas_where_that_is_faster(device):
    with hetmm.Scheduler([device], k0=100) as scheduler:
        batch = hetmm.Batch(scheduler)
        check = queue(batch, [(8, 8, 8), (128, 128, 128)] * 3)
        batch.execute()
        check()
        flops = {engine.kind: engine.flops for engine in scheduler.report.engines}
    assert flops == {"blas": 6 * 8**3, "opencl": 6 * 128**3}


@pytest.mark.parametrize("weights_first", [False, True])
def test_shared_weights_are_uploaded_once(forced, weights_first):
    batch, layers = hetmm.Batch(forced), [whole_numbers((300, 300), seed=x) for x in (1, 2)]
    inputs = [whole_numbers((rows, 300), seed=9 + x) for x in range(3) for rows in (4, 16, 50)]
    pairs = [(w.T, x.T) if weights_first else (x, w.T) for x in inputs for w in layers]
    results = [batch.add(a, b) for a, b in pairs]
    batch.execute()
    for (a, b), result in zip(pairs, results, strict=True):
        np.testing.assert_array_equal(result, a @ b)
    assert uploaded(forced) == sum(w.nbytes for w in layers) + 2 * sum(x.nbytes for x in inputs)


def test_a_run_of_identical_products_within_a_group(device):
    weights, inputs = whole_numbers((60, 60)), whole_numbers((2, 60, 60), seed=1)
    with hetmm.Scheduler([device], use_cpu=False, memory_limit=1 << 20) as scheduler:
        batch = hetmm.Batch(scheduler)
        results = [batch.add(x, weights) for x in inputs for _ in range(40)]
        batch.execute()
        assert launches(scheduler) > 2
    np.testing.assert_array_equal(results, np.repeat(inputs @ weights, 40, axis=0))


def test_a_small_memory_limit_holds(discrete):
    with hetmm.Scheduler([discrete], use_cpu=False, memory_limit=1 << 20) as scheduler:
        batch = hetmm.Batch(scheduler)
        check = queue(batch, [(40, 50, 60)] * 70 + [(300, 310, 320), (3, 200, 900)] * 2)
        batch.execute()
        check()
        assert launches(scheduler) > 3
        assert scheduler.report.engines[0].peak_bytes <= 1 << 20


def test_an_empty_batch_launches_nothing(forced):
    batch = hetmm.Batch(forced)
    untouched = batch.add(np.ones((2, 2)), np.ones((2, 2)), np.zeros((2, 2)))
    batch.clear()
    assert (len(batch), batch.estimated_seconds()) == (0, 0)
    batch.execute()
    assert forced.report.engines == ()
    assert not untouched.any()


def test_adding_past_the_maximum_executes_what_is_queued(forced):
    batch = hetmm.Batch(forced, max_batch_size=3)
    first = queue(batch, [(4, 4, 4)] * 3)
    assert len(batch) == 3
    second = queue(batch, [(5, 5, 5)])
    first()
    assert len(batch) == 1
    batch.execute()
    second()


@pytest.mark.parametrize(
    ("a", "b", "out", "error"),
    [
        (np.ones((2, 3)), np.ones((2, 3)), None, ValueError),
        (np.ones((2, 2)), 3.0, None, ValueError),
        (np.ones((2, 2)), None, None, ValueError),
        (np.ones((2, 2)), np.full((2, 2), "x"), None, TypeError),
        (np.ones((2, 2)), np.ones((2, 2)), np.ones((3, 2)), ValueError),
        (np.ones((2, 2)), np.ones((2, 2)), np.ones((2, 2), int), TypeError),
        (np.ones((2, 2)), np.ones((2, 2)), np.broadcast_to(1.0, (2, 2)), ValueError),
        (np.ones((2, 2)), np.ones((2, 2)), [[0, 0], [0, 0]], TypeError),
    ],
)
def test_a_bad_operand_raises_at_add_and_leaves_the_queue(forced, a, b, out, error):
    batch = hetmm.Batch(forced, max_batch_size=2)
    check = queue(batch, [(3, 3, 3)] * 2)
    with pytest.raises(error):
        batch.add(a, b, out)
    assert len(batch) == 2
    batch.execute()
    check()


def test_stores_take_their_turn(forced, tmp_path):
    x, batch = whole_numbers((20, 20)), hetmm.Batch(forced)
    with needed("h5py").File(tmp_path / "x.h5", "w") as file:
        file["x"] = x
        first = batch.add(file["x"], x)
        second = batch.add(first, x)
        batch.add(second, file["x"], out=file["x"])
        last = batch.add(x[0], forced.keep(file["x"]).T)
        with pytest.raises(ValueError, match="inner dimension"):
            batch.add(file["x"], x[1:])
        assert batch.estimated_seconds() > 0
        batch.execute()
        assert np.array_equal(file["x"], x @ x @ x @ x)
    assert np.array_equal(last, x[0] @ (x @ x @ x @ x).T)
    assert launches(forced)


@settings(max_examples=40)
@given(st.lists(st.tuples(*[st.integers(0, 11)] * 3), max_size=12))
def test_the_result_is_that_of_running_in_order(forced, triples):
    def views(memory):
        whole = [memory[start : start + 4] for start in (0, 4, 8, 12, 16, 20, 2, 13)]
        return [*whole, whole[0].T, whole[2][::-1], whole[5].T, memory[24::2]]

    ours = np.random.default_rng(0).integers(-1, 2, (32, 4)) / 2
    theirs, batch = ours.copy(), hetmm.Batch(forced)
    for triple in triples:
        batch.add(*(views(ours)[index] for index in triple))
        np.matmul(*(views(theirs)[index] for index in triple))
    batch.execute()
    np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-9 * abs(theirs).max())
    assert bool(launches(forced)) == bool(triples)


def test_all_of_matmuls_rules_apply(forced):
    batch, x = hetmm.Batch(forced), np.random.default_rng(0).standard_normal((50, 40))
    cases = [
        (whole_numbers((3, 4, 5)), whole_numbers(5)),
        (whole_numbers(5), whole_numbers(5)),
        (np.array([[2**53 + 1]]), [[1]]),
        (np.ones((3, 0)), np.ones((0, 4))),
        (whole_numbers((6, 7), ">f4"), whole_numbers((7, 8), "i1")),
        (x.T, x),
    ]
    results = [batch.add(a, b) for a, b in cases]
    with forced.keep(x) as kept:
        from_kept = batch.add(kept.T, np.eye(50))
        assert batch.estimated_seconds() > 0
        batch.execute()
    for (a, b), result in zip(cases, results, strict=True):
        np.testing.assert_allclose(result, np.matmul(a, b), rtol=0, atol=1e-12, strict=True)
    np.testing.assert_array_equal(results[-1], results[-1].T)
    np.testing.assert_array_equal(from_kept, x.T)


def test_the_kernel_can_be_chosen(device):
    with hetmm.Scheduler([device]) as scheduler:
        for kernel in ("blas", *hetmm.devices()[device].kernels["float32-high"]):
            batch = hetmm.Batch(scheduler, kernel=kernel)
            check = queue(batch, [(30, 30, 30), (20, 20, 20)] * 2)
            batch.execute()
            check()
            assert [engine.kernel for engine in scheduler.report.engines] == [kernel]
    with pytest.raises(ValueError, match="there is no kernel 'magic'"):
        hetmm.Batch(scheduler, kernel="magic")
    with pytest.raises(ValueError, match="no chosen device has kernel 'portable'"):
        hetmm.Batch(hetmm.Scheduler([]), kernel="portable")


def test_the_estimate_grows_with_the_queue():
    batch, estimates = hetmm.Batch(hetmm.Scheduler([])), []
    for _ in range(3):
        queue(batch, [(100, 100, 100)] * 5)
        estimates.append(batch.estimated_seconds())
    assert 0 < estimates[0] < estimates[1] < estimates[2]


def test_a_failing_device_costs_one_warning(device, monkeypatch):
    saboteur = Saboteur(monkeypatch)
    with hetmm.Scheduler([device], k0=0) as scheduler:
        batch = hetmm.Batch(scheduler)
        check = queue(batch, [(8, 8, 8), (9, 9, 9), (10, 10, 10)] * 2)
        saboteur.arm("launch", [1])
        with pytest.warns(hetmm.DeviceWarning) as caught:
            batch.execute()
    check()
    assert [warning.filename for warning in caught] == [__file__]


def test_after_an_error_the_unfinished_products_stay_queued(device, monkeypatch):
    saboteur = Saboteur(monkeypatch)
    with hetmm.Scheduler([device], use_cpu=False) as scheduler:
        batch, x = hetmm.Batch(scheduler), np.full((4, 4), 0.5)
        for _ in range(3):
            batch.add(x, np.ones((4, 4)), x)
        saboteur.arm("launch", [1])
        with pytest.raises(hetmm.DeviceError):
            batch.execute()
    assert (len(batch), x[0, 0]) == (2, 2)


def test_a_long_stack_takes_few_launches(forced):
    a, b = whole_numbers((70_000, 3, 4)), whole_numbers((70_000, 4, 2), seed=1)
    np.testing.assert_array_equal(forced.matmul(a, b), a @ b)
    assert 0 < launches(forced) < 100
