"""BLAS works while real devices start. The process may fork or end meanwhile."""

import contextlib
import dataclasses
import threading

import numpy as np
import pytest
from machines import H200
from processes import Script
from support import assert_all_end, launches, wait_until, whole_numbers

import hetmm
from hetmm.engines import hardware, precompiling
from hetmm.engines.opencl import engine, pinned
from hetmm.engines.opencl.kernels import programs
from hetmm.errors import EngineFault
from hetmm.host import processor
from hetmm.profiles import files
from hetmm.profiles.schema import Rate
from hetmm.runtime import inventory, race, starting
from hetmm.scheduler import session_of

PATIENCE_SECONDS = 120
A, B = whole_numbers((600, 500)), whole_numbers((500, 700), seed=1)

pytestmark = pytest.mark.filterwarnings("error::hetmm.DeviceWarning")


@pytest.fixture
def slow_host(device, monkeypatch):
    """A profile by which A @ B takes BLAS seconds and the device none, and that stays so."""
    monkeypatch.setattr(inventory, "is_plainly_wrong", lambda _: False)
    monkeypatch.setattr(race.Race, "observe", lambda *_: None)
    monkeypatch.setattr(starting, "has_built_anything", lambda: False)  # or it might wait
    slow = (Rate(64, 1e8),)
    return dataclasses.replace(
        H200,
        host=dataclasses.replace(H200.host, float32_blas=slow, float64_blas=slow),
        devices=(
            dataclasses.replace(H200.devices[0], name=hetmm.devices()[device].name, driver=""),
        ),
    )


@pytest.fixture
def gate(monkeypatch):
    """No kernel is built until it is set."""
    opened, warm = threading.Event(), engine.OpenCLEngine.warm

    def held(*arguments):
        assert opened.wait(PATIENCE_SECONDS)
        return warm(*arguments)

    monkeypatch.setattr(engine.OpenCLEngine, "warm", held)
    yield opened
    opened.set()


def await_start(scheduler):
    roster = session_of(scheduler).roster
    wait_until(lambda: not roster.is_starting, "the start does not end", PATIENCE_SECONDS)


def test_blas_answers_while_the_device_starts(device, slow_host, gate):
    with hetmm.Scheduler([device], profile=slow_host) as scheduler:
        for _ in range(2):
            np.testing.assert_array_equal(scheduler.matmul(A, B), A @ B)
            assert not launches(scheduler)
            assert "starting" in scheduler.report.reason
        gate.set()
        await_start(scheduler)
        np.testing.assert_array_equal(scheduler.matmul(A, B), A @ B)
        assert launches(scheduler)
        assert hetmm.devices()[device].name in scheduler.report.reason


def test_a_product_that_would_outlast_the_start_waits_for_it(device, slow_host, monkeypatch):
    monkeypatch.setattr(starting, "_FIRST_COMPILE_SECONDS", 1.0)
    with hetmm.Scheduler([device], profile=slow_host) as scheduler:
        np.testing.assert_array_equal(scheduler.matmul(A, B), A @ B)
        assert launches(scheduler)


def test_a_second_type_starts_beside_the_first(device, slow_host):
    with hetmm.Scheduler([device], profile=slow_host) as scheduler:
        for a, b in (A, B), (A.astype(float), B.astype(float)):
            scheduler.matmul(a, b)
            assert "starting" in scheduler.report.reason
            await_start(scheduler)
            np.testing.assert_array_equal(scheduler.matmul(a, b), a @ b)
            assert launches(scheduler)


def test_after_warm_the_first_calls_build_and_pin_nothing(discrete, monkeypatch):
    with hetmm.Scheduler([discrete], use_cpu=False) as scheduler:
        scheduler.warm()
        monkeypatch.setattr(programs, "_kernel", lambda *_: pytest.fail("it made a kernel"))
        monkeypatch.setattr(pinned, "allocate", lambda *_: pytest.fail("it pinned memory"))
        for dtype in ["float32"] * 3 + ["float64"] * 3:
            a, b = A[:90, :80].astype(dtype), B[:80, :70].astype(dtype)
            np.testing.assert_array_equal(scheduler.matmul(a, b), a @ b)
            assert launches(scheduler)


@pytest.fixture
def limits(monkeypatch):
    """Each limit that is put on BLAS's eight threads, and None as it is lifted."""

    @contextlib.contextmanager
    def held_to(threads):
        try:
            limits.append(threads)
            yield
        finally:
            limits.append(None)

    limits = []
    monkeypatch.setattr(processor, "cores", lambda: 8)
    monkeypatch.setattr(processor, "blas_held_to", held_to)
    return limits


@pytest.mark.parametrize("hooked", [False, True])
def test_blas_leaves_a_core_to_the_start_only_during_each_call(
    device, slow_host, gate, limits, hooked
):
    huge = np.full((300, 300), 1e30, "float32")
    with hetmm.Scheduler([device], profile=slow_host) as scheduler, contextlib.ExitStack() as stack:
        multiply = np.matmul if hooked else scheduler.matmul
        stack.enter_context(hetmm.accelerate(scheduler) if hooked else contextlib.nullcontext())
        stack.callback(gate.set)
        multiply(A, B)
        with np.errstate(over="raise"), contextlib.suppress(FloatingPointError):
            multiply(huge, huge)
    assert limits == [7, None] * 2


def test_so_do_brief_calls_of_lapack(device, slow_host, gate, limits):
    with hetmm.Scheduler([device], profile=slow_host) as scheduler, hetmm.accelerate(scheduler):
        A.astype(float) @ B.astype(float)
        limits.clear()
        for function, n in (np.linalg.inv, 300), (np.linalg.inv, 120), (np.linalg.eigvals, 120):
            function(np.eye(n))
        np.linalg.inv(np.eye(20))  # which has one thread
        gate.set()
        await_start(scheduler)
        np.linalg.inv(np.eye(120))
    assert limits == [7, None] * 3


def test_a_programs_product_stays_numpys_while_the_device_starts(device, slow_host, gate):
    with (
        hetmm.Scheduler([device], profile=slow_host) as scheduler,
        hetmm.accelerate(scheduler) as acceleration,
    ):
        A[:, :300] @ B[:300]
        gate.set()
    assert "while the devices were starting" in acceleration.summary()
    assert not scheduler.report.engines  # it multiplied nothing itself


def test_a_device_that_fails_to_start_is_told_of_by_the_next_call(device, slow_host, monkeypatch):
    def broken(*_):
        assert failing.wait(PATIENCE_SECONDS)
        raise EngineFault("no context")

    failing = threading.Event()
    monkeypatch.setattr(engine.OpenCLEngine, "warm", broken)
    with hetmm.Scheduler([device], profile=slow_host) as scheduler:
        scheduler.matmul(A, B)
        failing.set()
        await_start(scheduler)
        with pytest.warns(hetmm.DeviceWarning, match="no context"):
            np.testing.assert_array_equal(scheduler.matmul(A, B), A @ B)
        assert "no chosen device works" in scheduler.report.reason


@pytest.mark.parametrize("multiplies_again", [False, True])
def test_a_start_that_fails_under_accelerate_gives_one_warning(
    device, slow_host, monkeypatch, multiplies_again
):
    def broken(*_):
        assert failing.wait(PATIENCE_SECONDS)
        raise EngineFault("no context")

    failing = threading.Event()
    monkeypatch.setattr(engine.OpenCLEngine, "warm", broken)
    with hetmm.Scheduler([device], profile=slow_host) as scheduler:
        acceleration = hetmm.accelerate(scheduler)
        A @ B
        failing.set()
        await_start(scheduler)
        with pytest.warns(hetmm.DeviceWarning, match="no context") as caught:
            A @ B if multiplies_again else acceleration.stop()
        acceleration.stop()
    assert len(caught) == 1


def test_ctrl_c_while_it_starts_leaves_the_start_to_finish(device, slow_host, gate):
    def progress(done, total):
        if not gate.is_set():
            raise KeyboardInterrupt

    with hetmm.Scheduler([device], profile=slow_host, progress=progress) as scheduler:
        with pytest.raises(KeyboardInterrupt):
            scheduler.matmul(A, B)
        gate.set()
        await_start(scheduler)
        np.testing.assert_array_equal(scheduler.matmul(A, B), A @ B)
        assert launches(scheduler)


@pytest.mark.parametrize("stage", ["_serve", "_start"])
def test_closing_stops_the_start_and_a_later_call_begins_it_again(
    device, slow_host, monkeypatch, stage
):
    def held_until_closed(starter, *arguments):
        if not reached.is_set():
            roster = session_of(scheduler).roster
            starts = roster.starts
            reached.set()
            wait_until(lambda: roster.starts is not starts, "closing does not stop the start")
        proceed(starter, *arguments)

    before, reached = set(threading.enumerate()), threading.Event()
    proceed = getattr(starting.Starter, stage)
    monkeypatch.setattr(starting.Starter, stage, held_until_closed)
    with hetmm.Scheduler([device], profile=slow_host) as scheduler:
        scheduler.matmul(A, B)
        assert reached.wait(PATIENCE_SECONDS)
        scheduler.close()
        assert_all_end(set(threading.enumerate()) - before)
        assert not session_of(scheduler).engines.started
        scheduler.matmul(A, B)
        await_start(scheduler)
        scheduler.matmul(A, B)
        assert launches(scheduler)


def test_fork_and_exit_at_any_stage_of_a_start(device):
    def script(forks):
        return Script(f"""
            import os, time
            from hetmm.runtime import routing

            routing.START_SECONDS, routing._saving = 0, lambda *_: 1e-30
            os.environ["HETMM_DEVICES"] = "{device}"
            scheduler = hetmm.Scheduler(k1=10**6)
            launches(scheduler)
            assert "starting" in scheduler.report.reason
            for _ in range({forks}):
                if not (child := os.fork()):
                    sys.exit(7 + launches(scheduler))
                assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
                time.sleep(0.1)
        """)

    for each in [script(0), script(4)]:
        each.assert_succeeds()


def test_a_child_starts_none_of_the_devices_that_its_parent_listed(device):
    Script(f"""
        import multiprocessing
        from hetmm.runtime import routing
        from hetmm.scheduler import session_of

        def batch():
            queued = hetmm.Batch(scheduler)
            result = queued.add(ONES, 2 * ONES)
            queued.execute()
            return result

        calls = {{
            "matmul": lambda: scheduler.matmul(ONES, 2 * ONES),
            "gemm": lambda: scheduler.gemm(ONES, ONES, ONES.copy(), alpha=2.0, beta=0.0),
            "stack": lambda: scheduler.matmul(np.stack([ONES] * 3), 2 * ONES[None]),
            "kept": lambda: scheduler.matmul(scheduler.keep(ONES), 2 * ONES),
            "batch": batch,
        }}

        def starts(name):
            assert (calls[name]() == 600).all()
            session = session_of(scheduler)
            return bool(session.roster.starts or session.engines.started)

        routing.START_SECONDS, routing._saving = 0, lambda *_: 1e-30
        scheduler = hetmm.Scheduler([{device}], k1=10**6)
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            started = [name for name in calls if pool.apply(starts, [name])]
        assert not started, started
        assert starts("matmul")  # as the parent does
    """).assert_succeeds()


def test_a_helper_fills_the_caches_once(device, tmp_path, monkeypatch):
    def compilation():
        return precompiling.Compilation(gpu, H200.devices[0], np.dtype("float32"), ["portable"])

    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path)
    gpu = dataclasses.replace(hardware.devices()[device], kind="gpu")
    first, second = compilation(), compilation()
    assert not first.done
    assert not precompiling.has_built_anything()
    assert first.begin()
    assert second.begin()
    while not second.await_kernel("portable"):
        pass
    assert len(list(tmp_path.glob("built-*-portable"))) == 1
    assert not compilation().begin()
    assert first.done
    assert precompiling.has_built_anything()


def test_with_no_cache_to_write_there_is_nothing_to_wait_for(device, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path / "file" / "hetmm")
    gpu = dataclasses.replace(hardware.devices()[device], kind="gpu")
    compilation = precompiling.Compilation(gpu, H200.devices[0], np.dtype("float32"), ["portable"])
    assert compilation.await_kernel("portable")


def test_every_path_gives_one_sentence(device):
    small, batch_reasons = np.ones((8, 8), "float32"), []
    with hetmm.Scheduler([device], use_cpu=False) as forced, hetmm.Scheduler([]) as alone:
        for scheduler, a, b, words in [
            *[(forced, small, 2 * small, "use_cpu=False")] * 3,  # the third is a direct call
            (forced, small[:0], small, "nothing to multiply"),
            (alone, small, small, "too brief"),
            (alone, A, B, "no GPU or accelerator"),
            (alone, A[:200].astype(object), B[:, :9].astype(object), "NumPy"),
        ]:
            scheduler.matmul(a, b)
            assert words in (reason := scheduler.report.reason)
            assert reason.endswith(".")
            assert ". " not in reason
        for kernel in "blas", "portable":
            batch = hetmm.Batch(forced, kernel=kernel)
            batch.add(small, 2 * small)
            batch.execute()
            batch_reasons.append(f"kernel={kernel!r}" in forced.report.reason)
    assert batch_reasons == [True, True]
    assert not list(files.user_folder().glob("*"))  # nothing that was learned is stored
