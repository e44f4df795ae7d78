"""Integer and Boolean products through floating-point BLAS."""

import itertools
import tracemalloc

import numpy as np
import pytest

from hetmm.engines.blas import integers
from hetmm.planning.blocking import INTEGER_SCRATCH_BYTES

TYPES = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]


@pytest.fixture
def products(monkeypatch):
    """The pairs of operands that reach `np.matmul`."""
    seen, matmul = [], np.matmul

    def recording(a, b, **options):
        seen.append((a, b))
        return matmul(a, b, **options)

    monkeypatch.setattr(np, "matmul", recording)
    return seen


@pytest.fixture
def slow_loop(monkeypatch):
    """So that blocks small enough to check quickly go through BLAS."""
    monkeypatch.setattr(integers, "_LOOP_ENTRY_NS", 1e15)


def check(left, right, out):
    integers.multiply(left, right, out)
    expected = left.astype(out.dtype) @ right.astype(out.dtype)
    np.testing.assert_array_equal(out, np.broadcast_to(expected, out.shape))


def check_into(left, right, dtype):
    check(left, right, np.ones((max(len(left), len(right)), left.shape[1], right.shape[2]), dtype))


def laid_out(random, block):
    """The same entries, with axes in any order, backwards, spaced out or byte-swapped."""
    order = random.permutation(3)
    dtype = block.dtype.newbyteorder() if random.random() < 0.1 else block.dtype
    steps = random.choice([1, 1, -1, 2], 3)
    memory = np.zeros((block.shape * abs(steps))[order], dtype).transpose(np.argsort(order))
    view = memory[tuple(slice(None, None, step) for step in steps)]
    view[...] = block
    return view


def entries(random, shape, dtype):
    """Of any number of bits. Half the time they crowd one end, so that sums reach their bound."""
    if dtype.kind == "b":
        return random.random(shape) < random.choice([0, 0.02, 0.2, 1])
    limits = np.iinfo(dtype)
    bits = int(random.choice([random.integers(limits.bits), limits.bits]))
    low, high = max(limits.min, -(2**bits)), min(limits.max, 2**bits)
    ends = [(low, high), (low, high), (low, min(low + 3, high)), (max(low, high - 3), high)]
    return random.integers(*ends[random.integers(4)], shape, dtype, endpoint=True)


@pytest.mark.usefixtures("slow_loop")
@pytest.mark.parametrize("result", [np.dtype(bool), *TYPES], ids=str)
@pytest.mark.parametrize("call_ns", [0, 15_000], ids=["many parts", "few parts"])
def test_any_blocks_give_numpys_bits(result, call_ns, monkeypatch):
    monkeypatch.setattr(integers, "_CALL_NS", call_ns)
    random = np.random.default_rng([result.num, call_ns])
    types = [x for x in (np.dtype(bool), *TYPES) if np.can_cast(x, result)] + 2 * [result]
    types += [np.dtype("u8")] * (result == "i8")
    for _ in range(120):
        items, m, n = random.integers(1, [4, 12, 12])
        k = random.choice([1, 2, 7, 64, 300, 2500])
        left, right = (
            laid_out(random, entries(random, shape, types[random.integers(len(types))]))
            for shape in ((random.choice([1, items]), m, k), (random.choice([1, items]), k, n))
        )
        if random.random() < 0.25:
            right, n = left.swapaxes(1, 2), m
        check(left, right, laid_out(random, np.ones((items, m, n), result)))


@pytest.mark.usefixtures("slow_loop")
@pytest.mark.parametrize("bits", [24, 53])
@pytest.mark.parametrize("depth", [1, 3, 1025])
def test_odd_sums_on_both_sides_of_a_floats_last_exact_one(bits, depth):
    root = int((2**bits / depth) ** 0.5) | 1
    for a, b in itertools.product((root - 2, root, root + 2, -root - 2), repeat=2):
        check_into(np.full((1, 2, depth), a), np.full((1, depth, 2), b), "i8")


@pytest.mark.usefixtures("slow_loop")
def test_entries_whose_every_limb_is_at_its_limit():
    ends = [2**63 - 1, -(2**63), *(sign * (2**21 - 1) * (1 + 2**22 + 2**44) for sign in (1, -1))]
    column = np.array([(x + 2**63) % 2**64 - 2**63 for x in ends]).reshape(1, -1, 1)
    for depth in (2047, 2048, 2049, 4099):
        left = column.repeat(depth, axis=2)
        check_into(left, left.swapaxes(1, 2).copy(), "i8")


@pytest.mark.parametrize("shape", [(0, 50, 50, 50), (1, 0, 50, 50), (1, 300, 0, 300), (1, 3, 4, 5)])
@pytest.mark.parametrize("dtype", ["?", "u1", "i8"])
def test_empty_and_tiny_blocks(shape, dtype):
    items, m, k, n = shape
    check_into(np.ones((items, m, k), dtype), np.ones((items, k, n), dtype), dtype)


@pytest.mark.parametrize(
    ("dtype", "largest", "floats"),
    [
        ("i8", 100, ["f4"]),
        ("i8", 10**6, ["f8"]),
        ("i8", 2**62, 6 * ["f8"]),
        ("i8", 2**63 - 1, 6 * ["f8"]),
        ("i1", 127, ["f4"]),
    ],
)
def test_the_range_decides_the_parts(products, dtype, largest, floats):
    left, right = np.random.default_rng(0).integers(-largest, largest, (2, 1, 256, 256), dtype)
    check_into(left, right, dtype)
    assert [a.dtype for a, _ in products] == floats


def test_a_block_times_its_transpose_is_converted_once(products):
    genotypes = np.random.default_rng(0).integers(0, 3, (1, 100, 300), "i1")
    check_into(genotypes, genotypes.swapaxes(1, 2), "i4")
    [(a, b)] = products
    assert a.dtype == "f4"
    assert np.shares_memory(a, b)


@pytest.mark.parametrize(("items", "m", "k", "n"), [(1, 500, 500, 1), (5000, 2, 2, 2)])
def test_thin_and_tiny_matrices_stay_with_numpys_loop(products, items, m, k, n):
    check_into(np.ones((items, m, k), "i8"), np.ones((items, k, n), "i8"), "i8")
    assert [a.dtype for a, _ in products] == ["i8"]


@pytest.mark.parametrize(("share", "dtype"), [(0.9, "?"), (0.02, "f4")])
def test_booleans_stay_with_numpys_loop_where_it_exits_early(products, share, dtype):
    random = np.random.default_rng(0)
    check_into(random.random((1, 99, 2000)) < share, random.random((1, 2000, 99)) < share, bool)
    assert [a.dtype for a, _ in products] == [dtype]


@pytest.mark.usefixtures("slow_loop")
@pytest.mark.parametrize(("m", "k", "n"), [(500, 20, 500), (500, 500, 20), (20, 500, 500)])
def test_scratch_stays_within_what_the_planner_counts(m, k, n):
    left, right = np.full((1, m, k), 2**62 + 1), np.full((1, k, n), 2**62 + 1)
    out = np.empty((1, m, n), "i8")
    tracemalloc.start()
    try:
        integers.multiply(left, right, out)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0 < peak_bytes <= (left.size + right.size + out.size) * INTEGER_SCRATCH_BYTES
