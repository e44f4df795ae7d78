"""`hetmm.dask`, on dask's local schedulers and on a real cluster."""

import json
import os
import pickle
import signal
import threading
import time
import weakref

import numpy as np
import pytest
from support import whole_numbers

import hetmm

if any(device.kind == "gpu" and not device.simulated for device in hetmm.devices()):
    pytest.importorskip("distributed")

import dask
import dask.array as da
from distributed import Client, LocalCluster

import hetmm.dask
from hetmm.dask import product


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def compute(client, array):
    return client.compute(array).result(timeout=120)


@pytest.mark.parametrize(
    ("a_shape", "a_chunks", "b_shape", "b_chunks"),
    [
        ((23, 31), 7, (31, 19), (5, 8)),
        ((6, 200), (4, 3), (200, 5), (7, 3)),
        ((200,), 3, (200,), 4),
        ((9,), 4, (2, 9, 5), 2),
        ((3, 1, 4, 60), 2, (5, 60, 3), 2),
        ((3, 4, 5), 2, (5,), 2),
        ((4, 0), 2, (0, 3), 2),
        ((0, 4), 2, (4, 3), 2),
    ],
)
def test_follows_numpys_rules_for_any_chunks(a_shape, a_chunks, b_shape, b_chunks):
    a, b = whole_numbers(a_shape), whole_numbers(b_shape, seed=1)
    c = hetmm.dask.matmul(da.from_array(a, a_chunks), da.from_array(b, b_chunks), devices=[])
    assert (c.shape, c.dtype) == ((a @ b).shape, np.float32)
    np.testing.assert_array_equal(c.compute(), a @ b, strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "complex128"])
def test_keeps_numpys_types(dtype):
    a, b = whole_numbers((5, 300), dtype), whole_numbers((300, 4), dtype, seed=1)
    if dtype == "float16":
        a[:, 0] = 4096  # sums of this size are exact only if they are rounded once
    c = hetmm.dask.matmul(da.from_array(a, (5, 7)), b)
    np.testing.assert_array_equal(c.compute(), a @ b, strict=True)


def test_a_mask_may_leave_empty_chunks():
    a, b = whole_numbers((6, 4)), whole_numbers((4, 3), seed=1)
    x = da.from_array(a, 2)
    row = x[da.arange(6, chunks=2) == 2].compute_chunk_sizes()
    assert row.chunks[0] == (0, 1, 0)
    np.testing.assert_array_equal(hetmm.dask.matmul(row, b).compute(), a[2:3] @ b, strict=True)


def test_empty_chunks_may_lie_on_any_axis():
    random = np.random.default_rng(0)

    def chunked(array):
        edges = ([0, *np.sort(random.integers(0, n + 1, 2)), n] for n in array.shape)
        return da.from_array(array, tuple(tuple(np.diff(x).tolist()) for x in edges))

    for seed in range(40):
        stack, m, k, n = random.choice([0, 1, 1, 1, 3, 4], 4)
        a = whole_numbers((stack, m, k)[seed % 3 :], seed=seed)
        b = whole_numbers([(k,), (k, n), (1, k, n), (stack, k, n)][seed % 4], seed=seed + 1)
        c = hetmm.dask.matmul(chunked(a), chunked(b), devices=[])
        assert c.shape == (a @ b).shape
        np.testing.assert_array_equal(c.compute(scheduler="synchronous"), a @ b, strict=True)


def test_inputs_may_come_from_a_shuffle(client):
    a = whole_numbers((64, 1024))
    x = da.from_array(a, (1, 512)).rechunk((64, 16), method="p2p")
    np.testing.assert_array_equal(compute(client, hetmm.dask.matmul(x, x.T + 1)), a @ (a.T + 1))


@pytest.mark.parametrize("maker", ["delayed", "choice"])
def test_chunks_that_differ_each_time_are_made_once(maker):
    if maker == "delayed":
        draw = dask.delayed(lambda: np.random.default_rng().integers(0, 99, (2, 3)))
        x = da.concatenate([da.from_delayed(draw(), (2, 3), int) for _ in range(64)])
    else:
        x = da.random.default_rng(0).choice(99, (128, 3), chunks=(2, 3))
    gram, x = dask.compute(hetmm.dask.matmul(x.T, x), x)
    np.testing.assert_array_equal(gram, x.T @ x)


def test_workers_never_read_another_file_by_a_maps_name(tmp_path):
    a, path = whole_numbers((6, 6)), tmp_path / "a.npy"
    np.save(path, a)
    lazy = hetmm.dask.matmul(np.load(path, mmap_mode="r"), a)
    sent = pickle.dumps(lazy)
    path.rename(tmp_path / "old.npy")
    np.save(path, -a)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(lazy)).compute(), a @ a)
    with pytest.raises(OSError, match="no longer the file"):
        pickle.loads(sent)


def test_composes_with_other_dask_work():
    x = da.random.default_rng(0).integers(-3, 4, (400, 6), chunks=(5, 4))
    centred = x - x.max(axis=0)
    gram = hetmm.dask.matmul(centred.T, centred)
    both = hetmm.dask.matmul(hetmm.dask.matmul(gram, x.T), x[::-1])[1:, :3] + 1
    x, centred, gram, both = dask.compute(x, centred, gram, both)
    np.testing.assert_array_equal(gram, centred.T @ centred)
    np.testing.assert_array_equal(both, (gram @ x.T @ x[::-1])[1:, :3] + 1)


def test_is_lazy_and_refuses_bad_arguments_at_once():
    a = da.from_delayed(dask.delayed(pytest.fail)("it was computed"), (4, 4), float)
    hetmm.dask.matmul(a, a, devices=[99])
    with pytest.raises(ValueError, match="inner dimension"):
        hetmm.dask.matmul(a, a[1:])
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        hetmm.dask.matmul(a[a[:, 0] > 0], a)
    with pytest.raises(ValueError, match="precision"):
        hetmm.dask.matmul(a, a, precision="low")
    with pytest.raises(TypeError, match="devise"):
        hetmm.dask.matmul(a, a, devise=[0])


@pytest.mark.parametrize("depth", [16, 128])
def test_live_chunks_do_not_grow_with_k(depth, monkeypatch):
    """With more threads than chains, idle ones would otherwise load all of A and B."""
    monkeypatch.setattr(product, "FEWEST_CHAINS", 1)
    live, counts, lock = weakref.WeakValueDictionary(), [], threading.Lock()

    def tracked(array):
        with lock:
            live[len(counts)] = array
            counts.append(len(live))
        return array

    def load(chunk):
        return tracked(chunk.copy())

    add_product = hetmm.dask.worker.add_product
    monkeypatch.setattr("hetmm.dask.worker.add_product", lambda *x: tracked(add_product(*x)))
    a, b = (
        da.ones(shape, chunks=8).map_blocks(load, name=f"load-{shape}", meta=np.empty((0, 0)))
        for shape in ((16, 8 * depth), (8 * depth, 16))
    )
    assert (hetmm.dask.matmul(a, b).compute(num_workers=8) == 8 * depth).all()
    assert len(counts) == 8 * depth
    assert max(counts) <= 32


def test_each_worker_process_has_one_scheduler_on_a_device(client, device, tmp_path):
    a, b = whole_numbers((100, 300)), whole_numbers((300, 90), seed=1)
    held = client.persist(da.from_array(a, 25) + 0)
    options = {"devices": [device], "use_cpu": False, "trace": tmp_path / "run.json"}
    for _ in range(2):
        c = hetmm.dask.matmul(held, da.from_array(b, 50) + 0, **options)
        np.testing.assert_array_equal(compute(client, c), a @ b)

    def schedulers():
        from hetmm.dask import worker

        return len(worker._schedulers)

    traces = [json.loads(path.read_text())["traceEvents"] for path in tmp_path.iterdir()]
    assert sorted(filter(None, client.run(schedulers).values())) == [1] * len(traces) != []
    for events in traces:
        processes = {x["args"]["name"] for x in events if x["name"] == "process_name"}
        assert processes == {"calls", hetmm.devices()[device].name}
        assert any(event["name"] == "multiply" for event in events)


def test_survives_a_worker_killed_in_mid_job(client, tmp_path):
    stalled = tmp_path / "stalled"

    def stall_once(chunk, block_id):
        if block_id == (0, 15) and not stalled.exists():
            (tmp_path / "pid").write_text(str(os.getpid()))
            stalled.touch()
            time.sleep(120)
        return chunk

    a, b = whole_numbers((40, 400)), whole_numbers((400, 40), seed=1)
    stalling = da.from_array(a, (10, 20)).map_blocks(stall_once, meta=a[:0])
    future = client.compute(hetmm.dask.matmul(stalling, da.from_array(b, (20, 10))))
    while not (stalled.exists() or future.done()):
        time.sleep(0.05)
    victim = int((tmp_path / "pid").read_text())
    assert victim in client.run(os.getpid).values()
    os.kill(victim, signal.SIGKILL)
    np.testing.assert_array_equal(future.result(timeout=120), a @ b)
