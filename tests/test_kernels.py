"""Every kernel of every OpenCL device, driven directly through the kernel contract."""

import math
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pyopencl as cl
import pytest
from support import program

from hetmm.engines.opencl.kernels import programs, trials
from hetmm.engines.opencl.kernels.building import build
from hetmm.engines.opencl.kernels.multiply import Layout, Panel, Target, capability
from hetmm.engines.opencl.kernels.parameters import Patch, portable_search_space
from hetmm.engines.opencl.kernels.passes import Passes
from hetmm.errors import EngineFault
from hetmm.profiles.kernels import KERNELS, PORTABLE, Bfloat16Guard, Extent, candidates, sums_of

MMA_F64, MMA_BF16X6 = "mma-f64", "mma-bf16x6"
WGMMA_BF16X6, WGMMA_F16X3 = "wgmma-bf16x6", "wgmma-f16x3"
MMA_FLOAT32 = "mma-f16x3-guarded", MMA_BF16X6
WGMMA_FLOAT32 = "wgmma-f16x3-guarded", WGMMA_BF16X6
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
# Of identical devices, one is enough.
DEVICES = list({(p.name, d.name): d for p in cl.get_platforms() for d in p.get_devices()}.values())

UNTOUCHED = 0xFF  # as a float, NaN

# Both halves of portable.cl, in shapes that fit any device.
STYLES = {
    "local": {
        "group_rows": 8,
        "group_columns": 4,
        "item_rows": 4,
        "item_columns": 8,
        "vector_width": 4,
        "depth_step": 8,
        "local_memory": 1,
    },
    "direct": {
        "group_rows": 4,
        "group_columns": 2,
        "item_rows": 4,
        "item_columns": 16,
        "vector_width": 8,
        "depth_step": 2,
        "local_memory": 0,
    },
}


@cache
def queue_of(device):
    profiling = cl.command_queue_properties.PROFILING_ENABLE
    return cl.CommandQueue(cl.Context([device]), properties=profiling)


def extent_of(blocks):
    magnitudes = np.abs([blocks.real, blocks.imag])
    largest = float(magnitudes.max())
    smallest = float(magnitudes.min(where=magnitudes > 0, initial=math.inf))
    return Extent(smallest, largest if math.isfinite(largest) else math.inf)


def passes(guard, left, right, depth):
    shifts = guard.shift(left), guard.shift(right)
    return None not in shifts and guard.multiplies(left, right, sum(shifts), depth)


@dataclass
class Bench:
    """One kernel on one device, with a guard zone after every buffer."""

    queue: cl.CommandQueue
    kernel: object
    dtype: np.dtype
    guard_bytes: int = 4096

    def buffer(self, size, contents=None):
        image = np.full(size + self.guard_bytes, UNTOUCHED, np.uint8)
        if contents is not None:
            image[:size] = np.frombuffer(contents.tobytes(), np.uint8)
        return cl.Buffer(self.queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=image)

    def read(self, buffer, launches):
        after = trials.run(self.queue, launches)
        image = np.empty(buffer.size, np.uint8)
        cl.enqueue_copy(self.queue, image, buffer, wait_for=after)
        contents, guard = np.split(image, [buffer.size - self.guard_bytes])
        assert (guard == UNTOUCHED).all(), "the guard zone was written"
        return contents

    def panel(self, blocks, rows_first=True):
        blocks = blocks.reshape(-1, *blocks.shape[-2:])
        (items, rows, depth), reals = blocks.shape, 2 if np.iscomplexobj(blocks) else 1
        layout = Layout(items, rows * reals, depth, rows_first, reals)
        upload = self.buffer(blocks.nbytes, blocks if rows_first else blocks.swapaxes(1, 2))
        shift = self.kernel.guard.shift(extent_of(blocks))
        panel = Panel(self.buffer(self.kernel.panel_bytes(layout)), layout, shift)
        self.read(panel.buffer, self.kernel.prepare(upload, panel))
        return panel

    def accepts(self, a, b):
        return passes(self.kernel.guard, extent_of(a), extent_of(b), a.shape[-1])

    def product(self, a, b, *, rows_first=(True, False), onto=None, upper=False):
        """``a · bᵀ``, added to `onto` if that is given."""
        left, right = self.panel(a, rows_first[0]), self.panel(b, rows_first[1])
        count = max(left.layout.items, right.layout.items)
        tile = self.buffer(count * left.layout.rows * right.layout.rows * self.dtype.itemsize, onto)
        scratch = trials.scratch(
            self.queue, self.kernel, count, left.layout.rows, right.layout.rows
        )
        done = self.kernel.multiply(left, right, Target(tile, onto is not None, upper, scratch))
        shape = *np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2]
        result = self.read(tile, done)
        if np.iscomplexobj(a):
            folded = self.buffer(math.prod(shape) * a.itemsize)
            fold = Passes(self.queue.context, self.dtype, a.dtype).fold
            done = fold(tile, folded, (count, *shape[-2:]), add=False)
            result = self.read(folded, [done])
        return result.view(a.dtype).reshape(shape)

    def gaussian(self, *shape, reals=1):
        random = np.random.default_rng([*shape, reals])
        values = random.standard_normal((*shape, reals), self.dtype)
        return values.view(np.result_type(self.dtype, 1j) if reals == 2 else self.dtype)[..., 0]


def make_bench(device, dtype, name, parameters=None, variant=0):
    queue = queue_of(device)
    kernel = build(queue.context, name, dtype, parameters)
    return Bench(queue, kernel.widths()[variant], dtype)


def every_kernel(*, componentwise=False):
    """Runs a test on each kernel; with `componentwise`, only on those of precision="highest"."""
    cases, precision = [], "highest" if componentwise else "high"
    for index, device in enumerate(DEVICES):
        other_style = "local" if device.type & cl.device_type.CPU else "direct"
        for dtype in (FLOAT32, FLOAT64) if device.double_fp_config else (FLOAT32,):
            names = candidates(capability(device), dtype.name, precision)
            cases += [pytest.param((device, dtype, n), id=f"{index}-{dtype}-{n}") for n in names]
            for name in sorted({*WGMMA_FLOAT32, WGMMA_F16X3, "mma-f64"}.intersection(names)):
                wide = device, dtype, name, None, 1
                cases.append(pytest.param(wide, id=f"{index}-{dtype}-{name}-wide"))
            styled = device, dtype, PORTABLE, STYLES[other_style]
            cases.append(pytest.param(styled, id=f"{index}-{dtype}-{other_style}"))
    return pytest.mark.parametrize("bench", cases, indirect=True)


@pytest.fixture
def bench(request):
    return make_bench(*request.param)


def error_ratio(c, a, b):
    """Each entry's error in units of eps·|A||B|, against a product in higher precision."""
    eps = np.finfo(a.dtype).eps
    wide = np.result_type(a.dtype, np.float64 if eps > 1e-10 else np.longdouble)
    a, b = a.astype(wide), b.astype(wide).swapaxes(-1, -2)
    return abs(c - a @ b) / (eps * (abs(a) @ abs(b)))


def assert_accurate(c, a, b):
    assert error_ratio(c, a, b).max() <= min(a.shape[-1] + 8, 16)


def powers_of_two(spread, *shape):
    return np.exp2(np.random.default_rng(shape).integers(-spread, spread + 1, shape), dtype="f")


# Shapes and layouts


@every_kernel()
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (1, 1, 1),
        (2, 3, 5),
        (16, 16, 16),
        (17, 33, 31),
        (128, 256, 64),
        (129, 257, 33),
        (2200, 5, 3),
    ],
)
def test_ragged_sizes_in_both_layouts(bench, m, n, k):
    a, b = bench.gaussian(m, k), bench.gaussian(n, k)
    c = bench.product(a, b, rows_first=(True, False))
    assert_accurate(c, a, b)
    assert np.array_equal(bench.product(a, b, rows_first=(False, True)), c)


@every_kernel()
@pytest.mark.parametrize("k", [255, 257, 513, 8193, 65536])
def test_depths_beyond_one_running_sum(bench, k):
    a, b = bench.gaussian(9, k), bench.gaussian(7, k)
    assert_accurate(bench.product(a, b), a, b)


@every_kernel()
@pytest.mark.parametrize(("left", "right"), [(3, 3), (1, 3), (3, 1)])
def test_stacks_and_broadcasting(bench, left, right):
    a, b = bench.gaussian(left, 131, 37), bench.gaussian(right, 19, 37)
    assert_accurate(bench.product(a, b), a, b)


@every_kernel()
def test_a_long_stack_of_tiny_matrices(bench):
    count = (
        66000 if bench.kernel.row.format.name == "strips" else 2000
    )  # as slabs, that is gigabytes
    a, b = bench.gaussian(count, 2, 3), bench.gaussian(1, 2, 3)
    assert_accurate(bench.product(a, b), a, b)


@every_kernel()
@pytest.mark.parametrize("rows_first", [(True, False), (False, True)])
def test_complex_products_are_folded(bench, rows_first):
    a, b = bench.gaussian(2, 67, 35, reals=2), bench.gaussian(2, 21, 35, reals=2)
    assert_accurate(bench.product(a, b, rows_first=rows_first), a, b)


@every_kernel()
@pytest.mark.parametrize("n", [260, 261])
def test_accumulate_adds_to_the_tile(bench, n):
    a, b, c = bench.gaussian(140, 40), bench.gaussian(n, 40), bench.gaussian(140, n)
    assert np.array_equal(bench.product(a, b, onto=c), c + bench.product(a, b))


@every_kernel()
@pytest.mark.parametrize("reals", [1, 2])
def test_upper_computes_the_triangle_and_skips_the_far_corner(bench, reals):
    x = bench.gaussian(555 // reals, 9, reals=reals)
    c = bench.product(x, x, upper=True)
    assert np.array_equal(np.triu(c), np.triu(bench.product(x, x)))
    assert np.isnan(c[-1, 0])


# Accuracy


@every_kernel(componentwise=True)
def test_badly_scaled_rows_columns_and_depth(bench):
    a = bench.gaussian(40, 4096) * powers_of_two(20, 40, 1) * powers_of_two(12, 4096)
    b = bench.gaussian(30, 4096) * powers_of_two(20, 30, 1) * powers_of_two(12, 1, 4096)
    assert_accurate(bench.product(a, b), a, b)


@every_kernel(componentwise=True)
def test_one_dominant_term_does_not_swamp_a_long_sum(bench):
    a, b = bench.gaussian(12, 16384), bench.gaussian(10, 16384)
    a[:, 0] = 1e6
    b[:, 0] = 1
    assert_accurate(bench.product(a, b), a, b)


@every_kernel()
def test_badly_scaled_rows_and_columns(bench):
    a = bench.gaussian(140, 300) * powers_of_two(50, 140, 1)
    b = bench.gaussian(30, 300) * powers_of_two(50, 30, 1)
    assert_accurate(bench.product(a, b), a, b)


@every_kernel()
def test_the_normwise_bound_when_rows_span_many_magnitudes(bench):
    k = 64
    a = bench.gaussian(30, k) * powers_of_two(20, 30, k)
    b = bench.gaussian(20, k) * powers_of_two(20, 20, k)
    c = bench.product(a, b)
    a, b = a.astype(float), b.astype(float)
    largest = np.outer(abs(a).max(axis=1), abs(b).max(axis=1))
    bound = (k + 8) * 2.0**-23 * (abs(a) @ abs(b).T) + k * 2.0**-38 * largest
    assert (abs(c - a @ b.T) <= bound).all()


@every_kernel(componentwise=True)
@pytest.mark.parametrize("scale", [1, 1e-30, 1e-36, 1e-42, 1e30])
def test_the_identity_changes_nothing(bench, scale):
    if scale < 1e-30 and not bench.queue.device.single_fp_config & cl.device_fp_config.DENORM:
        scale = 1e-30
    a = bench.gaussian(50, 70) * bench.dtype.type(scale)
    a[0] = np.nextafter(np.exp2(np.round(np.log2(a[0].max()))), 0)  # every slice rounds up
    identity = np.eye(70, dtype=bench.dtype)
    assert bench.accepts(a, identity)
    assert np.array_equal(bench.product(a, identity), a)
    assert np.array_equal(bench.product(identity, a), a.T)


@every_kernel(componentwise=True)
@pytest.mark.parametrize(
    ("a_bits", "b_bits", "k"), [(23, 0, 1), (17, 3, 8), (9, 9, 32), (6, 6, 2048)]
)
def test_whole_numbers_are_exact(bench, a_bits, b_bits, k):
    random = np.random.default_rng(k)
    a = random.integers(1 - 2**a_bits, 2**a_bits, (33, k))
    b = random.integers(1, 2**b_bits, (21, k), endpoint=True)
    assert np.array_equal(bench.product(a.astype(bench.dtype), b.astype(bench.dtype)), a @ b.T)


@every_kernel()
@pytest.mark.parametrize("scales", [(1e-33, 1e20), (1e34, 1e-20), (1e-17, 1e-17), (1e17, 1e17)])
def test_tiny_and_huge_values(bench, scales):
    a, b = (bench.gaussian(20 + i, 45) * bench.dtype.type(scale) for i, scale in enumerate(scales))
    assert bench.accepts(a, b)
    assert_accurate(bench.product(a, b), a, b)


@every_kernel()
def test_zeros_give_zeros(bench):
    assert not bench.product(np.zeros((5, 7), bench.dtype), bench.gaussian(6, 7)).any()


@every_kernel()
def test_inf_and_nan_are_refused_or_land_where_ieee_puts_them(bench):
    a, b = bench.gaussian(19, 21), bench.gaussian(35, 21)
    a[18, 20], a[3, 0], b[34, 20], b[7, 5], b[2, 0] = np.inf, -np.inf, np.inf, np.nan, 0
    if bench.kernel.row.format.name == "slabs":
        assert not bench.accepts(a, b)
        return
    with np.errstate(invalid="ignore"):
        expected = (a[:, None] * b).sum(axis=2)
    np.testing.assert_allclose(bench.product(a, b), expected, atol=1e-4)


# Guards, which need no device


@pytest.mark.parametrize(
    ("smallest", "shift"),
    [(math.inf, 0), (1.0, 0), (2.0**-103, 0), (0.99 * 2.0**-103, 1), (2.0**-126, 23), (0.0, 23)],
)
def test_bfloat16_blocks_are_scaled_no_more_than_they_need(smallest, shift):
    assert Bfloat16Guard().shift(Extent(smallest, 1.0)) == shift


def test_bfloat16_refuses_what_could_overflow():
    guard = Bfloat16Guard()
    assert guard.shift(Extent(1.0, 1e38)) == 0
    assert guard.shift(Extent(1.0, float(np.finfo("f").max))) is None
    assert guard.shift(Extent(1e-40, 1e35)) is None
    assert guard.shift(Extent(1.0, math.inf)) is None

    plain, scaled = Extent(1.0, 1e17), Extent(1e-40, 1e17)
    assert passes(guard, plain, plain, depth=1000)
    assert not passes(guard, plain, plain, depth=65536)
    assert not passes(guard, plain, scaled, depth=1)


@pytest.mark.parametrize("row", [x for x in KERNELS.values() if x.fallback], ids=lambda x: x.name)
def test_no_format_is_smaller_than_its_fallbacks(row):
    real_bytes = np.dtype(sums_of(row.dtypes[0])).itemsize
    for shape in [(1, 1), (17, 33), (128, 32), (4096, 4096)]:
        fallback = KERNELS[row.fallback].format.panel_bytes(real_bytes, *shape)
        assert math.prod(shape) * real_bytes <= fallback
        assert fallback <= row.panel_bytes(real_bytes, *shape)


# Choosing, building and checking


@pytest.mark.parametrize(
    ("version", "dtype", "precision", "expected"),
    [
        ((7, 5), FLOAT32, "high", []),
        ((8, 6), FLOAT32, "high", MMA_FLOAT32),
        ((8, 0), FLOAT64, "highest", ["mma-i8x15", MMA_F64]),
        ((9, 0), FLOAT32, "highest", [*WGMMA_FLOAT32, *MMA_FLOAT32]),
        ((9, 0), FLOAT32, "high", [WGMMA_F16X3, *WGMMA_FLOAT32, *MMA_FLOAT32]),
        ((9, 0), np.dtype("float16"), "highest", ["wgmma-f16", "mma-f16"]),
        ((8, 9), np.dtype("int64"), "highest", ["mma-i8"]),
        ((12, 0), FLOAT32, "high", MMA_FLOAT32),
    ],
)
def test_candidates_follow_the_compute_capability(version, dtype, precision, expected):
    device = SimpleNamespace(
        extensions="cl_khr_fp64 cl_nv_device_attribute_query",
        compute_capability_major_nv=version[0],
        compute_capability_minor_nv=version[1],
    )
    assert candidates(capability(device), dtype.name, precision) == (*expected, PORTABLE)


@pytest.mark.parametrize(("group", "local_bytes"), [(1024, 49152), (64, 16384), (256, 0), (1, 0)])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64])
def test_the_search_space_fits_small_devices(group, local_bytes, dtype):
    device = SimpleNamespace(
        type=cl.device_type.GPU,
        vendor="Nobody",
        name="X",
        max_work_group_size=group,
        max_work_item_sizes=[group] * 3,
        local_mem_size=local_bytes,
    )
    space = portable_search_space(device, dtype)
    assert space
    for shape in space:
        assert shape["group_rows"] * shape["group_columns"] <= group
        assert local_bytes or not shape["local_memory"]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"colour": 1}, "no parameters"),
        ({"item_rows": 6}, "power of two"),
        ({"depth_step": 32}, "at most 16"),
        ({"item_columns": 2}, "at least vector_width"),
        ({"group_rows": 2**20}, "no work-groups"),
        ({"depth_step": 1}, "must copy"),
    ],
)
def test_bad_parameters_are_named(change, complaint):
    with pytest.raises(ValueError, match=complaint):
        make_bench(DEVICES[0], FLOAT32, PORTABLE, STYLES["local"] | change)


def test_an_unknown_kernel_is_named():
    with pytest.raises(ValueError, match="no float32 kernel 'mma-f64'"):
        make_bench(DEVICES[0], FLOAT32, MMA_F64)


@pytest.mark.parametrize(
    ("rows", "columns", "expected"),
    [(1024, 1024, "narrow"), (32768, 64, "narrow"), (2048, 2048, "wide")],
)
def test_the_wide_patch_is_kept_for_tiles_that_fill_the_device(rows, columns, expected):
    kernel = make_bench(DEVICES[0], FLOAT32, PORTABLE).kernel
    narrow, wide = Mock(group_size=256, size="narrow"), Mock(group_size=256, size="wide")
    kernel._widths = [(Patch(128, 128, 256), narrow), (Patch(128, 256, 256), wide)]
    kernel._compute_units = 132
    left, right = (Panel(None, Layout(1, side, 64, True)) for side in (rows, columns))
    assert kernel.multiply(left, right, Target(None))[0]._entry.size == expected


def test_a_failed_build_says_why():
    with pytest.raises(cl.Error, match="STRIP"):
        programs.load_program(queue_of(DEVICES[0]).context, ["portable.cl"], {})


def test_building_again_compiles_nothing(monkeypatch):
    first = make_bench(DEVICES[0], FLOAT32, PORTABLE)
    monkeypatch.delattr(programs, "_compile")
    assert make_bench(DEVICES[0], FLOAT32, PORTABLE).kernel is not first.kernel


@every_kernel()
def test_the_self_check_passes_and_a_launch_is_timed(bench):
    trials.self_check(bench.queue, bench.kernel)
    assert 0 < trials.measure(bench.queue, bench.kernel, 100) < 1


def never_accumulate(kernel):
    multiply = kernel.multiply
    kernel.multiply = lambda left, right, target: multiply(left, right, Target(target.tile))


def ignore_the_layout(kernel):
    prepare = kernel.prepare
    kernel.prepare = lambda upload, panel: prepare(
        upload, panel._replace(layout=panel.layout._replace(rows_first=True))
    )


def lose_the_last_slice(kernel):
    prepare = kernel.prepare

    def rounded_to_17_bits(upload, panel):
        queue, bits = queue_of(DEVICES[0]), np.empty(upload.size // 4, np.uint32)
        cl.enqueue_copy(queue, bits, upload)
        cl.enqueue_copy(queue, upload, (bits + 64) >> 7 << 7)
        return prepare(upload, panel)

    kernel.prepare = rounded_to_17_bits


@pytest.mark.parametrize("sabotage", [never_accumulate, ignore_the_layout, lose_the_last_slice])
def test_the_self_check_catches_a_wrong_kernel(sabotage):
    bench = make_bench(DEVICES[0], FLOAT32, PORTABLE)
    sabotage(bench.kernel)
    with pytest.raises(EngineFault, match="self-check"):
        trials.self_check(bench.queue, bench.kernel)


# Oclgrind


def simulate(style, fault):
    """Runs inside Oclgrind, with buffers of the exact size so that it sees every overrun."""
    (device,) = DEVICES
    assert "Oclgrind" in device.name
    if fault == "race":
        read = programs._read
        programs._read = lambda file: read(file).replace("barrier(CLK_LOCAL_MEM_FENCE);", "")

    bench = make_bench(device, FLOAT32, PORTABLE, STYLES[style])
    bench.guard_bytes = 0
    if fault == "overrun":
        panel = bench.panel(bench.gaussian(3, 3))
        too_small = bench.buffer(8 * FLOAT32.itemsize)
        trials.run(bench.queue, bench.kernel.multiply(panel, panel, Target(too_small)))
    elif fault == "race":
        bench.product(bench.gaussian(3, 20), bench.gaussian(4, 20))
    else:
        for a, b in [
            (bench.gaussian(2, 35, 19), bench.gaussian(1, 41, 19)),
            (bench.gaussian(33, 16), bench.gaussian(40, 16)),
            (bench.gaussian(3, 260, reals=2), bench.gaussian(5, 260, reals=2)),
        ]:
            assert_accurate(bench.product(a, b), a, b)


def oclgrind_log(folder, style, fault="none"):
    """What Oclgrind reports. Its exit status is zero whatever it finds."""
    oclgrind = program("oclgrind")
    log = folder / "oclgrind.log"
    tests = Path(__file__).parent
    script = (
        f"import sys; sys.path[:0] = {[str(tests), str(tests.parent)]}\n"
        f"import test_kernels; test_kernels.simulate({style!r}, {fault!r})"
    )
    command = [oclgrind, "--data-races", "--uniform-writes", "--log", log]
    subprocess.run([*command, sys.executable, "-c", script], check=True)
    return log.read_text()


@pytest.mark.parametrize("style", STYLES)
def test_oclgrind_finds_no_overrun_or_race(tmp_path, style):
    assert oclgrind_log(tmp_path, style) == ""


@pytest.mark.parametrize(("fault", "report"), [("overrun", "Invalid write"), ("race", "data race")])
def test_oclgrind_finds_a_planted_fault(tmp_path, fault, report):
    assert report in oclgrind_log(tmp_path, "local", fault)
