"""The threads that copy and scan blocks."""

import ctypes
import math
import platform
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest

from hetmm.host import lines, table
from hetmm.host.copier import Copier, Helpers

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
CONVERSIONS = [("float16", "float32"), ("bfloat16", "float32"), ("float32", "float16")]


@pytest.fixture(scope="module")
def helpers():
    helpers = Helpers(cores=4, engines=12)
    yield helpers
    helpers.close()


@pytest.fixture
def channel(helpers):
    return helpers.channels(0)[0]


def pack(channel, target, source):
    return channel.extent(channel.start_packing(target, source))


def typed(name):
    return np.dtype(pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else name)


def cast(source, dtype):
    with np.errstate(all="ignore"):
        return source.astype(dtype)


def assert_same_bits(found, expected):
    """Processors differ on whether converting a signalling NaN makes it quiet."""
    bits = f"u{found.itemsize}"
    quiet = np.isnan(expected).astype(bits) << np.finfo(expected.dtype).nmant - 1
    loose = quiet | (quiet > 0)  # NumPy sets the last bit of a NaN whose payload is all cut off
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
    np.testing.assert_array_equal(found.view(bits) | loose, expected.view(bits) | loose)


def hard_cases(name):
    """Every 16-bit pattern; or every float16, every tie, their neighbours and random words."""
    patterns = np.arange(1 << 16, dtype="u2")
    if name != "float32":
        return patterns.view(typed(name))
    exact = cast(patterns.view("f2"), "f4")
    finite = np.sort([-65536, *exact[np.isfinite(exact)], 65536])
    ties = ((finite[1:] + finite[:-1]) / 2).astype("f4")
    near = np.concatenate([exact, ties]).view("i4")[:, None] + np.array([-1, 0, 1], "i4")
    random = np.random.default_rng(0).integers(-(2**31), 2**31, 100_001, "i4")
    return np.concatenate([near.ravel(), random]).view("f4")


@pytest.mark.parametrize("dtype", ["?", "e", "f", "d", "F", "D"])
@pytest.mark.parametrize("shape", [(1, 300, 131), (3, 37, 70), (2, 8, 9), (5, 9, 8)])
def test_the_helpers_transpose_without_touching_what_is_around(channel, dtype, shape):
    planes, lines, entries = shape
    drawn = np.random.default_rng(0).integers(0, 3, (planes, entries, lines + 2))
    source = drawn.astype(dtype)[:, :, 1:-1].swapaxes(1, 2)
    padded, jobs = np.ones((planes, lines + 2, entries + 2), dtype), channel.last
    channel.start_copy(padded[:, 1:-1, 1:-1], source)
    channel.settle()
    assert channel.last == jobs + 1
    assert np.array_equal(padded, np.pad(source, [(0, 0), (1, 1), (1, 1)], constant_values=1))


@pytest.mark.parametrize("dtype", ["?", "e", "f", "d", "F", "D"])
@pytest.mark.parametrize("n", [8, 13, 33, 71, 515])
def test_the_helpers_mirror_upper_triangles(channel, dtype, n):
    source = np.random.default_rng(0).integers(0, 3, (3, n, n + 2)).astype(dtype)[:, :, 1:-1]
    padded = np.ones((3, n + 2, n + 2), dtype)
    assert channel.start_mirroring(padded[:, 1:-1, 1:-1], source)
    channel.settle()
    expected = np.where(np.tri(n, dtype=bool), source.swapaxes(1, 2), source)
    assert np.array_equal(padded, np.pad(expected, [(0, 0), (1, 1), (1, 1)], constant_values=1))


def scan(channel, block):
    return channel.extent(channel.start_scan(block))


@pytest.mark.parametrize("dtype", ["f", "d", "F", "D"])
@pytest.mark.parametrize("width", [1, 15, 16, 33, 1001, 40_000])
def test_a_copy_fills_its_target_and_nothing_around_it(channel, dtype, width):
    source = (
        np.random.default_rng(0).standard_normal((3, 9, width + 5)).astype(dtype)[:, ::-2, 3:-2]
    )
    around = np.full((3, 7, width + 2), np.nan, dtype)
    channel.start_copy(around[:, 1:-1, 1:-1], source)
    channel.finish(channel.last)
    np.testing.assert_array_equal(around[:, 1:-1, 1:-1], source)
    assert np.isnan(around).sum() == around.size - source.size


@pytest.mark.parametrize("place", [0, 7, 16, 50_000, -17, -1])
@pytest.mark.parametrize("kind", ["<f4", ">f4", "<f8"])
def test_packing_finds_one_odd_value_wherever_it_lies(channel, kind, place):
    source, target = np.ones((1, 99, 1001), kind), np.empty((1, 99, 1001), kind[1:])
    source[0, 50, :9] = 0
    for value, largest in ((-(2.0**-140), 1), (-8, 8), (np.inf, math.inf), (np.nan, math.inf)):
        source.reshape(-1)[place] = value
        for extent in (pack(channel, target, source), scan(channel, target)):
            assert extent.largest == largest
            assert extent.smallest == (min(1, abs(value)) if "4" in kind else math.ulp(0))


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
def test_zeros_have_no_smallest_magnitude(channel, name):
    extent = scan(channel, np.full((1, 5, 77), -0.0, typed(name)))
    assert (extent.smallest, extent.largest) == (math.inf, 0)


def test_many_threads_may_post_at_once(helpers):
    def copy_often(value):
        channel, _ = helpers.channels(value // 100 - 1)
        source, target = np.empty((2, 1, 64, 4099), "f")
        for turn in range(30):
            source.fill(value + turn)
            assert pack(channel, target, source).largest == value + turn
            assert (target == value + turn).all()

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(copy_often, range(100, 1300, 100)))


def test_helpers_whose_cores_blas_keeps_taking_copy_everything(channel):
    """They then sleep between most jobs, so a lost wake-up or piece would show."""
    source, target = np.empty((2, 1, 256, 4099), "f")
    square = np.ones((300, 300), "f")
    for turn in range(1, 200):
        source.fill(turn)
        np.matmul(square, square)
        assert pack(channel, target, source).largest == turn
        assert (target == turn).all()


def test_faulting_pages_in_changes_nothing(channel):
    memory = np.arange(3 << 20, dtype="f4")
    channel.start_mapping(memory)
    channel.settle()
    np.testing.assert_array_equal(memory, np.arange(3 << 20))


def test_more_jobs_than_the_ring_has_rows_are_all_done(channel):
    sources = np.arange(200, dtype="f")[:, None, None, None] + np.zeros((1, 9, 9001), "f")
    targets = np.empty_like(sources)
    for target, source in zip(targets, sources, strict=True):
        channel.start_copy(target, source.copy())  # which only the channel keeps alive
    channel.settle()
    np.testing.assert_array_equal(targets, sources)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [(name, name) for name in ("float16", "bfloat16", "float32", "float64", "bool", *INTEGERS)]
    + CONVERSIONS,
)
def test_lines_of_any_length_are_copied_to_any_address(channel, given, wanted):
    random = np.random.default_rng(0)
    for length in (*range(131), 1001, 70_001):
        values = random.integers(0, 2 if given == "bool" else 100, (2, 5, length + 7))
        source = values.astype(typed(given))[:, ::-2, length % 7 :][..., :length]
        inside = np.s_[:, 1:-1, 1 + length * 5 % 64 :]
        expected = np.ones((2, 5, length + 67), typed(wanted))
        packed, converted = expected.copy(), expected.copy()
        expected[inside][..., :length] = source
        channel.finish(channel.start_packing(packed[inside][..., :length], source))
        channel.convert(converted[inside][..., :length], source)
        assert packed.tobytes() == converted.tobytes() == expected.tobytes(), length


@pytest.mark.parametrize(("given", "wanted"), CONVERSIONS)
def test_conversions_round_as_numpy_does(channel, given, wanted):
    source = hard_cases(given).reshape(1, 2, -1)
    for convert in (channel.start_copy, channel.start_packing, channel.convert, Copier().convert):
        target = np.zeros(source.shape, wanted)
        convert(target, source)
        channel.settle()
        assert_same_bits(target, cast(source, wanted))


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="it runs x86 code")
@pytest.mark.usefixtures("helpers")  # which start LLVM
def test_a_processor_without_f16c_converts_alike():
    triple = llvm.get_process_triple()
    machine = llvm.Target.from_triple(triple).create_target_machine("x86-64", jit=True)
    module = llvm.parse_assembly(lines.module(triple, features=""))
    assert "call" not in machine.emit_assembly(module)
    with llvm.create_mcjit_compiler(module, machine) as engine:
        engine.finalize_object()
        for given, wanted in (("float16", "float32"), ("float32", "float16")):
            address = engine.get_function_address(table.LOOPS[given, wanted])
            loop = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(address)
            source = hard_cases(given)
            target = np.zeros(source.shape, wanted)
            loop(table.CONVERT, source.ctypes.data, target.ctypes.data, target.nbytes, 0)
            assert_same_bits(target, cast(source, wanted))


def test_converter_threads_may_convert_their_bands_at_once(channel):
    source = np.random.default_rng(0).standard_normal((1, 2000, 2001), "f")
    for block in (source, source.swapaxes(1, 2)):
        target = np.zeros(block.shape, "f2")
        channel.apply(channel.convert, target, block)
        assert_same_bits(target, block.astype("f2"))


@pytest.mark.parametrize(
    ("given", "wanted"), [("float16", "float16"), ("bfloat16", "bfloat16"), *CONVERSIONS]
)
@pytest.mark.parametrize("place", [0, 7, 32, 50_000, -33, -1])
def test_the_extent_of_half_width_numbers(channel, given, wanted, place):
    source, target = np.ones((1, 99, 1001), typed(given)), np.empty((1, 99, 1001), typed(wanted))
    source[0, 50, :9] = 0
    for value, largest in ((-(2.0**-24), 1), (-8.5, 8.5), (np.inf, math.inf), (np.nan, math.inf)):
        source.reshape(-1)[place] = value
        assert pack(channel, target, source) == (min(1, abs(value)), largest)
        assert scan(channel, source) == (min(1, abs(value)), largest)


def test_the_extent_is_that_of_the_converted_entries(channel):
    source = np.array([[[1e-10, 0.5, 7e4]]], "f4")
    assert pack(channel, np.empty(source.shape, "f2"), source) == (0.5, math.inf)


@pytest.mark.parametrize("name", INTEGERS)
def test_the_extent_of_integers_counts_their_bits(channel, name):
    limits, random = np.iinfo(name), np.random.default_rng(0)
    edges = {sign * 2**bits + step for bits in range(65) for sign in (1, -1) for step in (-1, 0)}
    for value in sorted(x for x in edges if limits.min <= x <= limits.max):
        source = np.zeros((2, 3, 150), name)[..., 1:]
        source[tuple(random.integers(source.shape))] = value
        largest = 2 ** max(value, ~value).bit_length() - 1
        swapped = source.astype(source.dtype.newbyteorder())
        for extent in (scan(channel, source), pack(channel, np.empty(source.shape, name), swapped)):
            assert extent == (1, float(largest))
            assert extent.largest >= largest


def test_packing_makes_every_true_byte_one(channel):
    source = np.arange(256, dtype="u1").reshape(1, 1, -1)
    target = np.empty(source.shape, bool)
    assert pack(channel, target, source.view(bool)) == (1, 1)
    np.testing.assert_array_equal(target.view("u1"), source > 0)


def test_pages_of_bytes_at_an_odd_address_are_mapped_unchanged(channel):
    memory = np.arange(3 << 20).astype("i1")
    channel.start_mapping(memory[63:])
    channel.settle()
    np.testing.assert_array_equal(memory, np.arange(3 << 20).astype("i1"))


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize(("alpha", "beta"), [(-1, 1), (0.3, -1.7), (0.3, 0)])
def test_blending_gives_numpys_bits_and_reads_no_target_for_a_beta_of_0(
    channel, dtype, alpha, beta
):
    real = np.finfo(dtype).dtype
    whole, source = np.random.default_rng(0).standard_normal((2, 2, 300, 502)).astype(real)
    whole[0, 5, 8] = np.nan
    target, expected = whole[:, 1:, 4:], whole.copy()
    expected[:, 1:, 4:] = real.type(alpha) * source[:, 1:, 4:] + (beta and real.type(beta) * target)
    assert channel.start_blending(target.view(dtype), source[:, 1:, 4:].view(dtype), alpha, beta)
    channel.settle()
    np.testing.assert_array_equal(whole, expected)
    assert not channel.start_blending(target.view(dtype), source[:, 1:, 4:].view(dtype), 1j, beta)
