"""A brief call like an earlier one takes the direct path, with its guard, report and recovery."""

import gc
import sys
import warnings
from collections import Counter
from functools import partial

import numpy as np
import pyopencl as cl
import pytest
from faults import DEATH, NO_MEMORY, Saboteur
from routes import total
from support import launches, whole_numbers

import hetmm
from hetmm.engines.opencl.direct import DirectPath
from hetmm.planning import tasks, tiling

LAYOUTS = {
    "rows": lambda x: x,
    "columns": np.asfortranarray,
    "pitched": lambda x: np.pad(x, 3)[3:-3, 3:-3],
}


@pytest.fixture
def scheduler(each_link):
    with hetmm.Scheduler([each_link], use_cpu=False) as made:
        yield made


def python_calls(function, *arguments):
    """Of this thread, by file."""
    calls = Counter()
    gc.disable()  # or an earlier test's scheduler might close meanwhile
    sys.setprofile(
        lambda frame, event, _: calls.update([frame.f_code.co_filename] * (event == "call"))
    )
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
        gc.enable()
    return calls


def is_direct(function, *arguments):
    files = "".join(python_calls(function, *arguments))
    return "direct.py" in files and "job.py" not in files


def goes_direct(scheduler, *arguments):
    return is_direct(scheduler.matmul, *arguments)


def prepare(scheduler, *arguments):
    for _ in range(2):  # one is enough, unless it frees a buffer
        scheduler.matmul(*arguments)
    assert goes_direct(scheduler, *arguments)


def operands(m=64, n=64, k=64, dtype="float32", seed=0):
    return whole_numbers((m, k), dtype, seed), whole_numbers((k, n), dtype, seed + 1)


def test_a_square_and_a_product_of_two_matrices_each_have_their_own(scheduler):
    a, b = operands()
    prepare(scheduler, a, a)
    assert np.array_equal(scheduler.matmul(b, b), b @ b)
    assert total(scheduler, "bytes_to_device") == b.nbytes
    assert np.array_equal(scheduler.matmul(a, b), a @ b)
    assert total(scheduler, "bytes_to_device") == 2 * b.nbytes


def test_it_takes_under_a_hundred_python_calls_and_one_queue(scheduler, monkeypatch):
    queues, launch = set(), cl.enqueue_nd_range_kernel

    def noting(queue, *arguments, **options):
        queues.add(queue)
        return launch(queue, *arguments, **options)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", noting)
    prepare(scheduler, *operands())
    queues.clear()
    assert python_calls(scheduler.matmul, *operands()).total() < 100
    assert (len(queues), launches(scheduler)) == (1, 1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("recursion_point", [None, 50])
@pytest.mark.parametrize(("left", "right"), [("rows", "columns"), ("columns", "pitched")])
@pytest.mark.parametrize("sizes", [(55, 90, 61), (1, 60, 99), (99, 1, 7), (60, 70, 1)])
def test_each_call_has_its_own_data(each_link, sizes, left, right, recursion_point, dtype):
    out, reports = LAYOUTS["pitched"](np.empty(sizes[:2], dtype)), []
    with hetmm.Scheduler([each_link], use_cpu=False, recursion_point=recursion_point) as scheduler:
        for seed in range(4):
            a, b = operands(*sizes, dtype, seed)
            a, b = LAYOUTS[left](a), LAYOUTS[right](b)
            np.testing.assert_array_equal(scheduler.matmul(a, b, out), a @ b)
            np.testing.assert_array_equal(scheduler.matmul(a, b), a @ b, strict=True)
            counts = "flops", "launches", "bytes_to_device", "bytes_from_device"
            reports.append([total(scheduler, name) for name in counts])
        assert goes_direct(scheduler, a, b, out)
    assert reports == reports[:1] * 4
    assert total(scheduler, "compute_seconds") > 0


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("edges", [(4096,), (32, 16)], ids=["one tile", "several"])
def test_every_shape_of_a_class_is_cheap_from_its_first_call(scheduler, monkeypatch, edges, dtype):
    monkeypatch.setattr(tiling, "_EDGES", edges)
    random, layouts = np.random.default_rng(0), list(LAYOUTS.values())
    prepare(scheduler, *operands(40, 50, 60, dtype))
    for seed in range(25):
        m, n, k = random.integers(17, 65, 3).tolist()
        a, b = (layouts[random.integers(3)](x) for x in operands(m, n, k, dtype, seed))
        out = np.full((m, n), np.nan, dtype)
        calls = python_calls(scheduler.matmul, a, b, out)
        np.testing.assert_array_equal(out, a @ b)
        assert not any("job.py" in name or "tiling.py" in name for name in calls)
        assert calls.total() < 400 * (1 if len(edges) == 1 else 2)
        assert total(scheduler, "flops") == 2 * m * n * k
        assert total(scheduler, "bytes_to_device") == a.nbytes + b.nbytes
        assert (launches(scheduler) > 1) == (len(edges) > 1 and max(m, n) > 32)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_squares_of_a_class_send_each_block_once(scheduler, monkeypatch, layout):
    monkeypatch.setattr(tiling, "_EDGES", (32,))
    prepare(scheduler, *[operands()[0]] * 2)
    for n in 33, 50, 64:
        a = LAYOUTS[layout](whole_numbers((n, n), seed=n))
        assert goes_direct(scheduler, a, a)
        np.testing.assert_array_equal(scheduler.matmul(a, a), a @ a)


def test_a_new_shape_that_stays_on_blas_is_a_look_up():
    (a, b), scheduler = operands(1400, 1400, 1400), hetmm.Scheduler([])
    scheduler.matmul(a, b)
    assert python_calls(scheduler.matmul, a[:1390], b[:, :1380]).total() < 25
    assert total(scheduler, "flops") == 2 * 1390 * 1380 * 1400


def test_blocks_and_tiles_of_several_chunks(discrete, chunks_of, monkeypatch):
    chunks_of(4 << 10)
    monkeypatch.setattr("hetmm.planning.cost.UPLOAD_RING_BYTES", 1 << 20)
    monkeypatch.setattr("hetmm.planning.cost.DOWNLOAD_RING_BYTES", 1 << 20)
    with hetmm.Scheduler([discrete], use_cpu=False) as scheduler:
        prepare(scheduler, *operands(90, 100, 110))
        a, b = operands(90, 100, 110, seed=5)
        np.testing.assert_array_equal(scheduler.matmul(a, b), a @ b)


def test_overlap_and_symmetry_keep_their_rules(scheduler):
    x, y = np.random.default_rng(0).standard_normal((2, 64, 64), "float32")
    prepare(scheduler, x, y.T)
    assert not goes_direct(scheduler, x, x.T)
    assert not goes_direct(scheduler, x, y.T, x)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        scheduler.matmul(y, y.T.copy("F"), x)


def test_it_outlasts_whatever_takes_or_frees_its_buffers(each_link):
    (a, b), (big, other) = operands(), operands(400, 400, 400)
    with hetmm.Scheduler([each_link], use_cpu=False, memory_limit=1 << 20) as scheduler:
        kept = scheduler.keep(-a)
        for disturb in (
            lambda: scheduler.matmul(big, other),
            lambda: scheduler.matmul(kept, b),
            scheduler.keep(b).release,
            scheduler.close,
        ):
            prepare(scheduler, a, b)
            disturb()
            np.testing.assert_array_equal(scheduler.matmul(a, b), a @ b)
            np.testing.assert_array_equal(scheduler.matmul(kept, b), -a @ b)
            assert 0 < total(scheduler, "peak_bytes") <= 1 << 20


@pytest.mark.parametrize("odd", [np.inf, np.nan, 1e-42, 3e38])
def test_the_guard_sees_every_call(device, pretend, odd):
    pretend(device, flushes_subnormals=True)
    a, identity = operands()[0], np.eye(64, dtype="float32")
    with hetmm.Scheduler([device], use_cpu=False) as scheduler, np.errstate(all="ignore"):
        prepare(scheduler, a, identity)
        a[-1, -1] = odd
        np.testing.assert_array_equal(scheduler.matmul(a, identity), a @ identity)
        kinds = {engine.kind for engine in scheduler.report.engines if engine.flops}
        assert kinds == {"blas" if odd < 1 else "opencl"}
        prepare(scheduler, operands()[0], identity)


@pytest.mark.parametrize("status", [DEATH, NO_MEMORY])
@pytest.mark.parametrize("step", ["upload", "prepare", "launch", "status", "download", "wait"])
def test_a_fault_costs_at_most_one_warning(each_link, monkeypatch, step, status):
    saboteur, (a, b) = Saboteur(monkeypatch), operands(seed=3)
    with hetmm.Scheduler([each_link], k0=0) as scheduler:
        prepare(scheduler, *operands())
        saboteur.arm(step, [0], status)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            np.testing.assert_array_equal(scheduler.matmul(a, b), a @ b)
    assert saboteur.strikes == 1
    assert [x.filename for x in caught] == [__file__] * (status == DEATH)
    assert bool(launches(scheduler)) == (status == NO_MEMORY)


@pytest.mark.parametrize(("alpha", "beta"), [(1, 0), (2.0, 0.0), (1, 1), (-3, 0.5)])
def test_a_small_gemm_is_numpys(alpha, beta):
    (a, b), c = operands(8, 8, 8), whole_numbers((8, 8), seed=7)
    expected, scheduler = alpha * (a @ b) + beta * c, hetmm.Scheduler([])
    c[0, 0] += 0 if beta else np.nan
    calls = python_calls(lambda: scheduler.gemm(a, b, c, alpha=alpha, beta=beta))
    np.testing.assert_array_equal(c, expected)
    assert calls.total() < 10
    assert total(scheduler, "flops") == 2 * 8**3


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("edges", [(4096,), (32, 16)], ids=["one tile", "several"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_gram_matrix_sends_its_operand_once_and_is_mirrored(
    scheduler, monkeypatch, edges, layout, dtype
):
    monkeypatch.setattr(tiling, "_EDGES", edges)
    random = np.random.default_rng(0)
    prepare(scheduler, (x := LAYOUTS[layout](whole_numbers((60, 64), dtype))).T, x)
    for k, n in (60, 64), (33, 47), (64, 17):
        x = LAYOUTS[layout](random.standard_normal((k, n), dtype))
        out = np.full((n, n), np.nan, dtype)
        assert goes_direct(scheduler, x.T, x, out)
        np.testing.assert_array_equal(out, out.T)
        np.testing.assert_allclose(out, x.T @ x, atol=500 * np.finfo(dtype).eps)
        assert total(scheduler, "bytes_to_device") == x.nbytes
        assert total(scheduler, "flops") == n * (n + 1) * k


@pytest.mark.parametrize(("alpha", "beta"), [(1, 0), (2.0, 0.0), (1, 1), (-3, 0.5)])
@pytest.mark.parametrize("edges", [(4096,), (32, 16)], ids=["one tile", "several"])
@pytest.mark.parametrize("gram", [False, True])
def test_gemm(scheduler, monkeypatch, edges, gram, alpha, beta):
    monkeypatch.setattr(tiling, "_EDGES", edges)
    went_direct = []
    for seed in range(4):
        a, b = operands(50, 50, 60, seed=seed)
        b, c = a.T if gram else b, LAYOUTS["pitched"](whole_numbers((50, 50), seed=seed))
        expected = alpha * (a @ b) + beta * c
        c[0, 0] += 0 if beta else np.nan
        went_direct.append(is_direct(partial(scheduler.gemm, a, b, c, alpha=alpha, beta=beta)))
        np.testing.assert_array_equal(c, expected)
    assert went_direct[-2:] == [True, True]
    assert scheduler.gemm(a, b, c, alpha=alpha, beta=beta) is c


@pytest.mark.filterwarnings("ignore::hetmm.DeviceWarning")
@pytest.mark.parametrize("step", ["launch", "status", "download", "wait"])
def test_a_late_fault_adds_nothing_to_c_twice(each_link, monkeypatch, step):
    monkeypatch.setattr(tiling, "_EDGES", (32,))
    saboteur, (a, b), struck = Saboteur(monkeypatch), operands(), 0
    for turn in range(4):
        with hetmm.Scheduler([each_link], k0=0) as scheduler:
            update = partial(scheduler.gemm, a, b, c := np.zeros((64, 64), "float32"), beta=1)
            update(), update()
            assert is_direct(update)
            saboteur.arm(step, [turn], DEATH)
            update()
            struck += not launches(scheduler)
            saboteur.arm(step, [], DEATH)
        np.testing.assert_array_equal(c, 4 * a @ b)
    assert struck


def run_batch(scheduler, products):
    batch = hetmm.Batch(scheduler)
    results = [batch.add(*each) for each in products]
    direct = is_direct(batch.execute)
    for (a, b, *_), result in zip(products, results, strict=True):
        np.testing.assert_array_equal(result, a @ b)
    return direct


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("left", "right"), [("rows", "columns"), ("columns", "pitched")])
@pytest.mark.parametrize("shared", [None, 0, 1])
@pytest.mark.parametrize("count", [1, 3, 60])
def test_a_batch_of_separate_arrays_is_one_launch(scheduler, count, shared, left, right, dtype):
    for turn in range(3):
        products = [list(operands(10, 13, 12, dtype, 99 * turn + i)) for i in range(count)]
        for each in products:
            each[:] = LAYOUTS[left](each[0]), LAYOUTS[right](each[1])
            each.append(LAYOUTS["pitched"](np.empty((10, 13), dtype)))
            if shared is not None:
                each[shared] = products[0][shared]
        direct = run_batch(scheduler, products[::-1])
    assert direct
    assert (launches(scheduler), total(scheduler, "flops")) == (1, 2 * count * 10 * 13 * 12)
    distinct = {id(x): x.nbytes for each in products for x in each[:2]}
    assert total(scheduler, "bytes_to_device") == sum(distinct.values())


@pytest.mark.parametrize("chunk_bytes", [1 << 10, 6 << 10])
def test_a_batch_in_chunks_of_lines_and_of_matrices(discrete, chunks_of, monkeypatch, chunk_bytes):
    chunks_of(chunk_bytes)
    monkeypatch.setattr("hetmm.planning.cost.UPLOAD_RING_BYTES", 1 << 20)
    monkeypatch.setattr("hetmm.planning.cost.DOWNLOAD_RING_BYTES", 1 << 20)
    with hetmm.Scheduler([discrete], use_cpu=False) as scheduler:
        runs = ([operands(20, 23, 18, seed=9 * j + i) for i in range(7)] for j in range(3))
        assert [run_batch(scheduler, products) for products in runs][-1]


@pytest.mark.parametrize(
    "changed",
    [
        np.asfortranarray,
        lambda a: a.repeat(2, axis=1)[:, ::2],
        lambda a: np.frombuffer(b"x" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
        lambda a: np.where(a == 3, np.float32("inf"), a),
    ],
    ids=["another layout", "strided", "unaligned", "infinite"],
)
def test_one_odd_matrix_sends_a_batch_the_long_way(scheduler, changed):
    products = [operands(20, 23, 18, seed=i) for i in range(5)]
    assert [run_batch(scheduler, products) for _ in range(3)][-1]
    products[3] = changed(products[3][0]), products[3][1]
    with np.errstate(all="ignore"):
        assert not run_batch(scheduler, products)


def test_the_waves_of_a_batch_are_reported_together(scheduler):
    pairs = [operands(20, 20, 20, seed=i) for i in range(3)]
    for _ in range(3):
        batch = hetmm.Batch(scheduler)
        results = [batch.add(batch.add(a, b), b) for a, b in pairs]
        direct = is_direct(batch.execute)
    assert (direct, launches(scheduler), total(scheduler, "flops")) == (True, 2, 12 * 20**3)
    np.testing.assert_array_equal(results, [a @ b @ b for a, b in pairs])


def test_what_a_fault_leaves_of_a_product_opens_no_path(scheduler):
    plan = scheduler.plan(64, 64, 64)
    whole = plan.problem.whole
    assert [tasks.lanes(plan, [*whole.after(rows)])[0].direct for rows in (0, 9)] == [True, False]


def random_call(scheduler, random, base):
    """Of any kind that the path takes, with sizes near `base` so that classes come again."""
    m, n, k = (int(x + random.integers(-1, 2) * (x > 8)) for x in base)
    dtype, kind = random.choice(["float32", "float64"]), random.integers(4)

    def matrix(*shape):
        return LAYOUTS[random.choice([*LAYOUTS])](random.integers(-3, 4, shape).astype(dtype))

    a = matrix(m, m if kind == 0 else k)
    b = (a, a.T, matrix(k, n), matrix(k, n))[kind]
    if kind == 3:
        batch, lefts = hetmm.Batch(scheduler), [a, *(np.copy(a) * i for i in range(base[0] % 4))]
        rights = [np.copy(b) if base[1] % 2 else b for _ in lefts]
        results = list(map(batch.add, lefts, rights))
        batch.execute()
        assert np.array_equal(results, np.matmul(lefts, b))
    elif random.integers(2):
        assert np.array_equal(scheduler.matmul(a, b), a @ b)
    else:
        c, alpha, beta = matrix(m, b.shape[1]), random.choice([1, -2]), random.choice([0, 1, 3])
        expected = alpha * (a @ b) + beta * c
        assert np.array_equal(scheduler.gemm(a, b, c, alpha=alpha, beta=beta), expected)


@pytest.mark.parametrize("seed", range(4))
def test_any_run_of_calls(each_link, monkeypatch, seed):
    random, run, ran = np.random.default_rng(seed), DirectPath.run, []
    monkeypatch.setattr(DirectPath, "run", lambda *x: ran.append(run(*x)) or ran[-1])
    options = ({}, {"recursion_point": 40}, {"memory_limit": "512KiB"}, {})[seed % 4]
    bases = [(1, 1, 1), *random.choice([1, 2, 7, 31, 64, 100, 150], (3, 3))]
    with hetmm.Scheduler([each_link], use_cpu=False, **options) as scheduler:
        for base in np.repeat(bases, 80, axis=0):
            random_call(scheduler, random, base)
    assert sum(ran) > 20
