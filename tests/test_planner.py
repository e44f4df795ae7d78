"""The planner's decisions."""

import dataclasses

import pytest
from machines import H200, gpu, host, lanes_of, machine

import hetmm
from hetmm.planning import planner
from hetmm.planning.machine import BLAS
from hetmm.planning.shapes import Problem
from hetmm.profiles.schema import Profile


def cube(n, **fields):
    return Problem(n, n, n, **fields)


def shares(plan):
    terms = {
        lane.engine: sum(tile.terms for task in lane.tasks for tile in task.tiles)
        for lane in lanes_of(plan)
    }
    return {name: count / sum(terms.values()) for name, count in terms.items()}


@pytest.mark.parametrize(
    ("n", "leaves", "strategy", "engines"),
    [
        (399, 1, "blas", 1),
        (400, 1, "single", 1),
        (2999, 1, "single", 1),
        (3000, 1, "multi", 2),
        (6000, 1, "multi", 2),
        (12000, 8, "multi", 2),
        (19000, 64, "multi", 2),
    ],
)
def test_the_papers_machine_plans_as_the_paper_does(n, leaves, strategy, engines):
    plan = hetmm.Scheduler(profile="a8-3850").plan(n, n, n)
    assert len(plan.leaves) == leaves
    assert {(leaf.strategy, len(leaf.engines)) for leaf in plan.leaves} == {(strategy, engines)}
    if strategy == "single":
        assert "external" in plan.leaves[0].engines[0]


def test_quadrants_are_ceilings_then_floors():
    leaves = hetmm.Scheduler([], recursion_point=60).plan(101, 103, 105).leaves
    assert {(leaf.m, leaf.offset[0]) for leaf in leaves} == {(51, 0), (50, 51)}
    assert {(leaf.n, leaf.offset[1]) for leaf in leaves} == {(52, 0), (51, 52)}
    assert {(leaf.k, leaf.offset[2]) for leaf in leaves} == {(53, 0), (52, 53)}


def test_a_much_shorter_dimension_is_left_whole():
    leaves = hetmm.Scheduler([], recursion_point=1000).plan(4000, 100, 4000).leaves
    assert len(leaves) == 16
    assert {(leaf.m, leaf.n, leaf.k) for leaf in leaves} == {(1000, 100, 1000)}


def test_the_automatic_recursion_point_follows_memory():
    edges = []
    for memory in (64 << 20, 256 << 20, 1 << 30):
        box = machine(gpu(memory_bytes=memory))
        rows, columns, inner = planner.plan(box, cube(60_000)).cuts[-1].largest
        assert memory / 3 < 4 * rows * columns < memory
        assert inner == 60_000
        edges.append(planner.thresholds(box, cube(1)).recursion_point)
    assert edges[0] < edges[1] < edges[2]
    assert len(planner.plan(machine(gpu()), cube(4000)).leaves) == 1


def test_thresholds_are_where_the_plans_change():
    box = machine(gpu("first"), gpu("second"))
    found = planner.thresholds(box, cube(1))
    assert not found.pinned
    assert planner.plan(box, cube(found.k0 - 1)).engines == (BLAS,)
    assert planner.plan(box, cube(found.k0)).engines == ("first",)
    assert planner.plan(box, cube(found.k1 - 1)).engines == ("first",)
    assert planner.plan(box, cube(found.k1)).engines == ("first", "second")


def test_shares_follow_speeds():
    box = machine(gpu("slow", 1e12), gpu("fast", 8e12), gpu("middling", 3e12), use_cpu=False)
    wanted = {"fast": 8 / 12, "middling": 3 / 12, "slow": 1 / 12}
    assert shares(planner.plan(box, cube(20_000))) == pytest.approx(wanted, abs=0.02)


def test_the_cpu_takes_a_share_only_beside_a_comparable_device():
    apu = planner.plan(machine(gpu("apu", 200e9)), cube(8000))
    assert 0.15 < shares(apu)[BLAS] < 0.35
    assert planner.plan(machine(gpu("fast", 50e12)), cube(8000)).engines == ("fast",)


def test_devices_share_the_hosts_memory():
    def speed_up(packing):
        devices = [gpu(f"gpu {index}", 100e12) for index in range(4)]
        one, four = (
            planner.plan(machine(*devices[:count], on=host(1e11, packing)), cube(16384))
            for count in (1, 4)
        )
        return one.tiling.seconds / four.tiling.seconds

    assert speed_up(packing=1e12) > 1.7
    assert speed_up(packing=1e10) == pytest.approx(1)


def test_devices_that_pin_alike_gain_where_the_hosts_copying_is_the_limit():
    def seconds(name):  # a described machine tells its driver by its devices' names
        profile = Profile("four", "", host(1e11, 1e10), (gpu(name, 100e12),) * 4)
        scheduler = hetmm.Scheduler(profile=profile, use_cpu=False, k1=0)
        return scheduler.plan(16384, 16384, 16384).predicted_seconds

    assert 0.6 < seconds("NVIDIA card") / seconds("another card") < 0.8


@pytest.mark.parametrize(("n", "depth"), [(4096, 4096), (12288, 6144), (32768, 8192)])
def test_steps_are_halved_where_filling_the_pipeline_is_much_of_the_time(n, depth):
    plan = planner.plan(machine(*H200.devices, on=H200.host), cube(n))
    assert [blocking.depth for blocking in plan.tiling.blockings.values()] == [depth]


@pytest.mark.parametrize(
    "sizes",
    [(4096,) * 3, (8192,) * 3, (32768, 2048, 2048), (2048, 32768, 2048), (2048, 2048, 65536)],
)
def test_no_recursion_point_is_predicted_much_faster_than_the_automatic_plan(sizes):
    def seconds(**rules):
        plan = planner.plan(machine(*H200.devices, on=H200.host, **rules), Problem(*sizes))
        return plan.tiling.seconds

    by_hand = min(seconds(use_cpu=False, recursion_point=x) for x in (2048, 4096, 8192))
    assert seconds() <= seconds(use_cpu=False) < 1.05 * by_hand


def test_a_long_k_is_split_when_c_is_small():
    box = machine(gpu("first", 1e12), gpu("second", 1e12), use_cpu=False)
    plan = planner.plan(box, Problem(512, 512, 1 << 20))
    assert plan.tiling.parts > 1
    assert shares(plan) == pytest.approx({"first": 0.5, "second": 0.5})


def test_a_stack_of_scalars_fits_the_least_memory():
    box = machine(gpu(memory_bytes=64 << 10), use_cpu=False)
    assert planner.plan(box, cube(1, dtype="complex128", itemsize=16, count=99)).engines == ("gpu",)


def test_a_product_bound_by_memory_stays_on_the_host():
    assert planner.plan(machine(gpu()), Problem(20_000, 1, 20_000)).engines == (BLAS,)


def test_a_device_with_no_kernel_for_the_type_gets_nothing():
    single = gpu()
    single = dataclasses.replace(single, kernels=single.kernels[:1])
    box = machine(single, use_cpu=False)
    assert planner.plan(box, cube(4000, dtype="float64", itemsize=8)).engines == (BLAS,)
    assert planner.plan(box, cube(4000, dtype="int32")).engines == (BLAS,)


def test_a_tensor_kernel_that_measured_slower_is_not_planned():
    box = machine(gpu(kernels=("portable", "mma-bf16x6")))
    assert planner.plan(box, cube(4000)).tiling.blockings["gpu"].kernel == "portable"


def test_blas_calls_stay_short_enough_for_ctrl_c():
    for problem in (cube(30_000), Problem(300, 300, 10**8), cube(5000, dtype="int64", itemsize=8)):
        blocking = planner.plan(machine(), problem).tiling.blockings[BLAS]
        rate = 100e9 if problem.real_dtype else 5e8
        assert 2 * blocking.shape.entries * blocking.depth / rate < 1


def test_plans_are_immutable_values():
    scheduler = hetmm.Scheduler([])
    plan = scheduler.plan(500, 600, 700)
    assert plan == scheduler.plan(500, 600, 700) != scheduler.plan(500, 600, 701)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.predicted_seconds = 0


def test_a_plan_prints_totals_then_a_folded_tree():
    text = str(hetmm.Scheduler(profile="a8-3850").plan(19000, 19000, 19000))
    assert text.index("Predicted") < text.index("a8-3850") < text.index("8 of 9500 × 9500 × 9500")
    assert text.endswith("└─ 64 of 4750 × 4750 × 4750  multi")


def test_an_empty_product_has_no_leaves():
    plan = hetmm.Scheduler([]).plan(5, 0, 5)
    assert (plan.leaves, plan.predicted_seconds) == ((), 0)


def test_eight_devices_all_work_on_a_huge_product():
    profile = Profile("eight", "", host(), (gpu(memory_bytes=64 << 30),) * 8)
    plan = hetmm.Scheduler(profile=profile).plan(100_000, 100_000, 100_000)
    assert {len(set(leaf.engines)) for leaf in plan.leaves} == {8}


def test_pinned_operands_get_wide_tiles_on_a_card_that_can_copy_them():
    """The link is slow over short lines, and the host's copying no longer sets the pace."""
    plain = machine(H200.devices[0], on=H200.host, use_cpu=False)
    card = dataclasses.replace(plain.accelerators[0], pinning="ours")
    ordinary, ours, anothers = (
        planner.plan(dataclasses.replace(plain, accelerators=(card,)), cube(8192, pinning=x))
        for x in (None, "ours", "another's")
    )
    assert ours.tiling.shape.columns > max(ours.tiling.shape.rows, ordinary.tiling.shape.columns)
    assert ours.predicted_seconds < ordinary.predicted_seconds == anothers.predicted_seconds
