"""The report, progress and the trace tell what really ran."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import launches, whole_numbers
from timelines import intervals, tracks

import hetmm
from hetmm.engines.opencl import pinned
from hetmm.engines.protocol import ACTIVITIES

M, N, K = 384, 320, 256
FLOPS = 2 * M * N * K
A, B = whole_numbers((M, K)), whole_numbers((K, N), seed=1)


def engines(devices, **options):
    """The engines' reports for one product."""
    with hetmm.Scheduler(devices, **options) as scheduler:
        np.testing.assert_array_equal(scheduler.matmul(A, B), A @ B)
        return scheduler.report.engines


def kinds(devices, **options):
    return [engine.kind for engine in engines(devices, **options) if engine.flops]


def test_k0_moves_a_product_between_blas_and_a_device(device):
    assert kinds([device], k0=316) == ["blas"]  # the cube root of m·n·k is 315.6
    assert kinds([device], k0=315) == ["opencl"]


def test_k1_moves_a_product_between_one_device_and_all(pocl_pair):
    assert kinds(pocl_pair, k0=0, k1=316) == ["opencl"]
    assert kinds(pocl_pair, k0=0, k1=315) == ["opencl", "opencl"]


def test_thresholds_apply_to_leaves(device):
    assert kinds([device], k0=200, recursion_point=384) == ["opencl"]
    assert kinds([device], k0=200, recursion_point=383) == ["blas"]


def test_every_leaf_of_the_recursion_is_launched(device):
    counts = []
    for recursion_point in (400, 100, 50):
        with hetmm.Scheduler([device], k0=0, recursion_point=recursion_point) as scheduler:
            np.testing.assert_array_equal(scheduler.matmul(A, B), A @ B)
            counts.append(launches(scheduler))
            assert counts[-1] >= len(scheduler.plan(M, N, K).leaves)
    assert counts == sorted(set(counts))


def test_a_devices_counts(each_link):
    [engine] = engines([each_link], use_cpu=False, tensor_cores=False, recursion_point=128)
    assert (engine.name, engine.kind) == (hetmm.devices()[each_link].name, "opencl")
    assert (engine.kernel, engine.flops, engine.launches) == ("portable", FLOPS, 4 * 4 * 4)
    assert engine.bytes_to_device == A.nbytes + B.nbytes
    assert engine.bytes_from_device == M * N * 4
    assert engine.peak_bytes > 0
    assert min(engine.packing_seconds, engine.transfer_seconds, engine.compute_seconds) > 0


@pytest.mark.parametrize("options", [{}, {"recursion_point": 128}])
def test_the_counts_of_blas(options):
    [engine] = engines([], **options)
    assert (engine.kind, engine.kernel, engine.flops) == ("blas", "blas", FLOPS)
    assert engine.launches == engine.bytes_to_device == engine.bytes_from_device == 0
    assert engine.compute_seconds > 0


def test_the_engines_shares_add_up(pocl_pair):
    first, second = engines(pocl_pair, k0=0, k1=0)
    assert first.name != second.name
    assert first.flops + second.flops == FLOPS
    assert first.bytes_from_device + second.bytes_from_device == M * N * 4


def test_a_device_that_shares_host_memory_skips_staging(pocl_pair, pretend, monkeypatch):
    allocate, rings = pinned.allocate, []
    monkeypatch.setattr(pinned, "allocate", lambda *given: rings.append(1) or allocate(*given))
    assert kinds(pocl_pair[:1], k0=0) == ["opencl"]
    assert not rings
    pretend(pocl_pair[0], shares_host_memory=False)
    assert kinds(pocl_pair[:1], k0=0) == ["opencl"]
    assert rings


@pytest.mark.parametrize("count", [0, 1, 2])
def test_progress_rises_to_the_total(each_link, count):
    seen = []
    options = {"k0": 0, "k1": 0, "recursion_point": 128}
    ran = kinds([each_link] * count, progress=lambda *step: seen.append(step), **options)
    assert ran == (["opencl"] * count or ["blas"])
    done, totals = zip(*seen, strict=True)
    assert len(done) > 8
    assert list(done) == sorted(set(done))
    assert {*totals} == {done[-1]} == {FLOPS}


def test_the_bar_is_drawn_on_standard_error(capsys):
    engines([], progress=True)
    printed = capsys.readouterr()
    assert "100%" in printed.err
    assert not printed.out


def test_a_trace_has_a_process_for_each_engine_and_an_event_for_each_launch(each_link, tmp_path):
    path = tmp_path / "trace.json"
    ran = engines([each_link] * 2, k0=0, k1=0, recursion_point=128, trace=path)
    [(start, stop, label)] = intervals(path, "calls", "calls")
    assert label == f"{M} × {N} × {K}"
    assert {track[:2] for track in tracks(path)} == {
        ("calls", "calls"),
        *itertools.product([engine.name for engine in ran], ACTIVITIES),
    } - {(engine.name, "pack") for engine in ran if not engine.bytes_packed}
    for engine in ran:
        assert len(intervals(path, engine.name, "multiply")) == engine.launches
        for first, last, _ in intervals(path, engine.name, "pack", "unpack"):
            assert start <= first <= last <= stop


def test_a_trace_gains_each_call_and_no_track_overlaps_itself(device, tmp_path):
    path = tmp_path / "trace.json"
    path.write_text("an older file")
    with hetmm.Scheduler([device], k0=100, trace=path) as scheduler, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rows: scheduler.matmul(A[:rows], B), [M, 8] * 4))
    assert len(intervals(path, "calls", "calls")) == 8
    assert {name for name, _, _ in tracks(path)} == {"calls", "BLAS", hetmm.devices()[device].name}
    for track in tracks(path).values():
        for earlier, later in itertools.pairwise(sorted(track)):
            assert earlier[1] <= later[0] + 0.01
