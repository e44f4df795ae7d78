"""`hetmm.accelerate` and NumPy's own products."""

import re
import signal
import sys
import threading
import warnings

import numpy as np
import pytest
from faults import Saboteur
from processes import Script
from support import launches, needed, whole_numbers

import hetmm
from hetmm.accel import dispatch, numpy_calls, slots
from hetmm.runtime.copying import Copying

A, B = whole_numbers((24, 16)), whole_numbers((16, 20), seed=1)
STACK = whole_numbers((3, 24, 16), seed=2)


@pytest.fixture(scope="module")
def forced(device):
    with hetmm.Scheduler([device], use_cpu=False) as scheduler:
        yield scheduler


def seen(acceleration):
    """How many products the summary counts, and how many kernels."""
    found = re.match(r"hetmm saw (\d+) .* Devices ran (\d+) ", acceleration.summary())
    return int(found[1]), int(found[2])


def in_place(a, b):
    a = a.copy()
    a @= b
    return a


def numpys_slots():
    return [slots.read(find()) for find, _ in numpy_calls.HOOKS.values()]


REACHED = {
    "@": lambda: A @ B,
    "@=": lambda: in_place(A, B[:, :16]),
    "stack": lambda: STACK @ B,
    "matmul out": lambda: np.matmul(A, B, out=np.empty((20, 24), A.dtype).T),
    "dot": lambda: np.dot(A, B),
    "dot out": lambda: np.dot(A, B, np.empty((24, 20), A.dtype)),
    "dot of a stack": lambda: np.dot(STACK, B),
    "method": lambda: A.dot(B),
    "inner": lambda: np.inner(A, B.T),
    "tensordot": lambda: np.tensordot(STACK, B, 1),
    "einsum": lambda: np.einsum("sij,jk->sik", STACK, B, optimize=True),
    "matrix_power": lambda: np.linalg.matrix_power(A[:16], 3),
    "multi_dot": lambda: np.linalg.multi_dot([A, B, B.T]),
    "gram": lambda: np.dot(A.T, A),
    "strided": lambda: A[::2, ::-1] @ B,
    "mixed types": lambda: np.dot(A, B.astype("int8")),
    "lists": lambda: np.dot(A.astype("int64").tolist(), B.astype("int64").tolist()),
    "matrix *": lambda: A.view(np.matrix) * B,
    "matrix @": lambda: A @ B.view(np.matrix),
    "masked": lambda: np.ma.dot(np.ma.masked_less(A, 0), B).filled(),
}

LEFT = {
    "vector": lambda: A @ B[:, 0],
    "scalar": lambda: np.dot(A, 2),
    "objects": lambda: A.astype(object) @ B.astype(object),
    "long double": lambda: np.dot(A.astype("g"), B),
    "empty": lambda: A[:, :0] @ B[:0],
    "dtype": lambda: np.matmul(A, B, dtype="float64"),
    "order": lambda: np.matmul(A, B, order="F"),
    "axes": lambda: np.matmul(A.T, B, axes=[(1, 0), (0, 1), (0, 1)]),
    "wider out": lambda: np.matmul(A, B, np.empty((24, 20))),
    "dot by a stack": lambda: np.dot(B.T, STACK.swapaxes(1, 2)),
    "subclass": lambda: np.dot(A.view(np.recarray), B),
}


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("name", [*REACHED, *LEFT])
def test_the_result_is_numpys(name, forced):
    compute = {**REACHED, **LEFT}[name]
    expected = compute()
    with hetmm.accelerate(forced) as acceleration:
        result = compute()
    np.testing.assert_array_equal(result, expected, strict=True)
    assert (type(result), result.strides) == (type(expected), expected.strides)
    assert (seen(acceleration)[1] > 0) == (name in REACHED)


@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64", "int8", "uint64", "bool"])
def test_matmul_and_dot_reach_a_device_in_every_kind_of_type(dtype, forced):
    a, b = whole_numbers((24, 16), dtype), whole_numbers((16, 20), dtype, seed=1)
    expected = a @ b
    for function in np.matmul, np.dot:
        with hetmm.accelerate(forced) as acceleration:
            np.testing.assert_array_equal(function(a, b), expected, strict=True)
        assert seen(acceleration)[1] > 0


@pytest.mark.parametrize("function", [np.matmul, np.dot])
def test_a_mapped_file(function, forced, tmp_path):
    np.save(tmp_path / "a.npy", A)
    a = np.load(tmp_path / "a.npy", mmap_mode="r")
    for b in B, a.T:
        expected = function(a, b)
        with hetmm.accelerate(forced) as acceleration:
            result = function(a, b)
        assert (type(result), result.tolist()) == (type(expected), expected.tolist())
        assert seen(acceleration)[1] > 0


def test_a_large_result_owns_its_memory(forced):
    with hetmm.accelerate(forced) as acceleration:
        c = np.ones((3000, 1), "float32") @ np.ones((1, 3000), "float32")
    assert seen(acceleration)[1] > 0
    assert c.flags.owndata
    assert c.min() == c.max() == 1


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: A @ A,
        lambda: np.dot(A, A),
        lambda: np.dot(A, B, np.empty((20, 24), A.dtype).T),
        lambda: np.matmul(A, B, np.broadcast_to(A[0, 0], (24, 20))),
        lambda: np.matmul(A, B, colour=1),
        lambda: A.dot(B, None, None),
        lambda: np.matmul(A),
    ],
)
def test_a_mistake_gets_numpys_own_error(mistake, forced):
    with pytest.raises((TypeError, ValueError)) as expected:
        mistake()
    with hetmm.accelerate(forced), pytest.raises(expected.type) as raised:
        mistake()
    assert str(raised.value) == str(expected.value)
    assert len(raised.traceback) == len(expected.traceback)


@pytest.mark.parametrize("size", [4, 300])
@pytest.mark.parametrize(
    ("x", "y", "words"),
    [(1e30, 1e30, ["overflow"]), (np.inf, 0, ["invalid value"]), (np.nan, 1, []), (np.inf, 1, [])],
)
def test_floating_point_warnings_come_from_the_callers_line(x, y, words, size, forced):
    a, b = np.ones((2, size, size), "float32")
    a[-1, -1], b[-1, -1] = x, y
    with hetmm.accelerate(forced), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        a @ b
    assert launches(forced) > 0
    assert [(str(each.message), each.filename) for each in caught] == [
        (f"{each} encountered in matmul", __file__) for each in words
    ]


def test_a_result_is_searched_for_overflow_only_if_its_operands_allow_that(forced, monkeypatch):
    searched = []
    monkeypatch.setattr("hetmm.runtime.session._WORTH_SCANNING_BYTES", 0)
    monkeypatch.setattr(Copying, "largest", lambda _, c: searched.append(c.max()) or 1.0)
    with hetmm.accelerate(forced):
        for entry in 1e10, 2e17:
            np.full((2, 30, 4), entry, "float32") @ np.full((4, 30), entry, "float32")
            assert launches(forced) > 0
    assert searched == [pytest.approx(4 * 2e17**2)]


def test_errstate_can_make_overflow_an_error(forced):
    large = np.full((8, 8), 1e30, "float32")
    with hetmm.accelerate(forced), np.errstate(over="raise"), pytest.raises(FloatingPointError):
        in_place(large, large)
    assert launches(forced) > 0


def test_a_failure_is_raised_by_the_product_itself(device, monkeypatch):
    saboteur, c = Saboteur(monkeypatch), None
    with hetmm.Scheduler([device], use_cpu=False) as scheduler, hetmm.accelerate(scheduler):
        A @ B
        saboteur.arm("status", range(100))
        with pytest.raises(hetmm.DeviceError):
            c = np.dot(A, B)
    assert c is None
    assert saboteur.strikes


def test_ctrl_c_is_raised_by_the_product_itself(device):
    def interrupt(_done, _total):
        signal.raise_signal(signal.SIGINT)

    c = None
    with hetmm.Scheduler([device], use_cpu=False, progress=interrupt) as scheduler:
        with hetmm.accelerate(scheduler), pytest.raises(KeyboardInterrupt):
            c = A @ B
        assert c is None


def test_small_products_run_no_python():
    events = []
    with hetmm.accelerate():
        sys.setprofile(lambda frame, event, _: events.append(event))
        A @ B
        A.dot(B)
        sys.setprofile(None)
    assert "call" not in events


def test_what_belongs_on_blas_is_left_to_numpy_and_summed_up_by_line(device):
    a = whole_numbers((300, 300))
    with (
        hetmm.Scheduler([device], k0=1000) as scheduler,
        hetmm.accelerate(scheduler) as acceleration,
    ):
        for _ in range(3):
            np.tensordot(a, a + 1, 1)
        line = sys._getframe().f_lineno - 1
    assert scheduler.report.engines == ()
    _, place, work, reason = acceleration.summary().splitlines()[:4]
    assert re.search(rf"\d% .*s  .*test_accelerate.py:{line}$", place)
    assert work.strip() == "3 calls on BLAS: 300×300 @ 300×300, float32"
    assert "k0=1000" in reason


def test_the_gates_learn_to_pass_brief_products(monkeypatch):
    monkeypatch.setattr(dispatch, "perf_counter", lambda: 0.0)
    a, larger = whole_numbers((200, 200)), whole_numbers((201, 200))
    with hetmm.Scheduler([]) as scheduler, hetmm.accelerate(scheduler) as acceleration:
        for _ in range(5):
            a @ a
        assert seen(acceleration)[0] < 4
        before = seen(acceleration)[0]
        a.astype("float16") @ a.astype("float16")
        assert seen(acceleration)[0] == before + 1
        larger @ a
        assert seen(acceleration)[0] == before + 2


def test_the_default_scheduler_is_followed_when_it_is_replaced(device):
    hetmm.configure(devices=[device], use_cpu=False)
    with hetmm.accelerate() as acceleration:
        A @ B
        assert seen(acceleration) == (1, 1)
        hetmm.configure(devices=[])
        A @ B
        whole_numbers((300, 300)) @ whole_numbers((300, 300))
        assert seen(acceleration) == (2, 1)
        hetmm.configure(devices=[device], use_cpu=False)
        A @ B
        assert seen(acceleration) == (3, 2)


def test_hetmms_own_products_are_not_routed_again(forced):
    a = whole_numbers((200, 200))
    with hetmm.accelerate(forced) as acceleration, hetmm.Scheduler([], k0=0) as other:
        other.matmul(a, a)
        other.matmul(a.astype(int), a.astype(int))
        hetmm.matmul(A, B)
    assert seen(acceleration) == (0, 0)


def test_the_latest_gets_the_products_and_the_last_puts_everything_back(forced):
    before = numpys_slots(), list(sys.meta_path)
    first, second = hetmm.accelerate(forced), hetmm.accelerate(forced)
    A @ B
    second.stop()
    second.stop()
    A @ B @ B.T
    first.stop()
    A @ B
    assert (seen(first)[0], seen(second)[0]) == (3, 1)
    assert (numpys_slots(), sys.meta_path) == before


def test_stopping_while_other_threads_multiply(forced):
    expected, wrong, done, kernels = A @ B, [], threading.Event(), 0

    def multiply():
        while not done.is_set():
            wrong.append(
                not (np.array_equal(A @ B, expected) and np.array_equal(A.dot(B), expected))
            )

    threads = [threading.Thread(target=multiply) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(10):
            with hetmm.accelerate(forced) as acceleration:
                while not seen(acceleration)[0] and all(x.is_alive() for x in threads):
                    done.wait(0.001)
            kernels += seen(acceleration)[1]
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert kernels >= 10
    assert not any(wrong)


def test_references_are_neither_lost_nor_leaked(forced):
    a = whole_numbers((200, 200))
    with hetmm.Scheduler([]) as on_blas:
        for scheduler in forced, on_blas:
            with hetmm.accelerate(scheduler):
                before = sys.getrefcount(a)
                results = [a.dot(a) for _ in range(3)]
                assert sys.getrefcount(a) == before
                assert sys.getrefcount(results[-1]) == sys.getrefcount([a + 1][0]) + 1


def test_a_function_that_is_not_numpys_own_is_left_and_named(forced, monkeypatch):
    monkeypatch.setattr(np, "inner", lambda a, b: "theirs")
    with pytest.warns(RuntimeWarning, match="left numpy.inner alone"):
        acceleration = hetmm.accelerate(forced)
    with acceleration:
        A @ B
    assert seen(acceleration)[1] > 0
    assert "left numpy.inner alone" in acceleration.summary()


def test_in_a_new_process_with_later_imports_a_fork_and_ipython():
    needed("sklearn"), needed("IPython")
    script = Script("""
        import os
        from IPython.core.interactiveshell import InteractiveShell
        scheduler = hetmm.configure(devices=[pocl()], use_cpu=False)
        ONES @ ONES
        assert not scheduler.report.engines and "llvmlite" not in sys.modules

        shell = InteractiveShell.instance()
        shell.run_line_magic("load_ext", "hetmm")
        assert "scipy" not in sys.modules and "numba" not in sys.modules
        from scipy.linalg.blas import sgemm
        from sklearn.metrics import pairwise_distances_argmin

        def kernels(compute):
            scheduler.matmul(ONES[:0], ONES)
            compute()
            return sum(engine.launches for engine in scheduler.report.engines)

        assert kernels(lambda: sgemm(1, ONES, ONES))
        assert kernels(lambda: pairwise_distances_argmin(ONES[:9], ONES[:9]))
        if (child := os.fork()) == 0:
            os._exit(int((ONES @ ONES != 300).any() or (sgemm(1, ONES, ONES) != 300).any()))
        assert os.waitpid(child, 0)[1] == 0
        assert kernels(lambda: ONES @ ONES)
        shell.run_line_magic("unload_ext", "hetmm")
        assert not kernels(lambda: (ONES @ ONES, sgemm(1, ONES, ONES)))
    """)
    script.assert_succeeds()
