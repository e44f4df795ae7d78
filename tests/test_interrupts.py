"""Ctrl-C stops a product, and leaves the scheduler fit for the next."""

import os
import signal
import threading

import numpy as np
import pytest
from processes import Script
from support import launches

import hetmm

PATIENCE_SECONDS = 60


@pytest.fixture(autouse=True)
def _pythons_own_handler():
    """A shell starts background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


class CtrlC:
    """A progress callback that interrupts part-way, then stalls its engine until it is let go."""

    def __init__(self):
        self.let_go, self.waited_in_vain, self._pressed = threading.Event(), False, False

    def __call__(self, done, total):
        if done > total / 3 and not self._pressed:
            self._pressed = True
            os.kill(os.getpid(), signal.SIGINT)
            self.waited_in_vain = not self.let_go.wait(PATIENCE_SECONDS)


def interrupt(devices):
    """Returns the launches of the call after the interrupted one."""
    a, b = np.ones((2, 512, 512), "float32")
    out, ctrl_c = np.zeros_like(a), CtrlC()
    with hetmm.Scheduler(devices, k0=0, k1=0, recursion_point=128, progress=ctrl_c) as scheduler:
        with pytest.raises(KeyboardInterrupt):
            scheduler.matmul(a, b, out)
        assert not ctrl_c.waited_in_vain
        assert not out.all()
        out[...] = -1
        ctrl_c.let_go.set()

        assert (scheduler.matmul(a, 2 * b) == 1024).all()
    assert (out == -1).all()
    return launches(scheduler)


@pytest.mark.parametrize("engines", [1, 2])
def test_on_devices_even_if_one_is_stuck(each_link, engines):
    assert interrupt([each_link] * engines)


def test_on_blas():
    assert not interrupt([])


def test_real_signals_at_random_times_and_during_start_up(device):
    Script(f"""
        from experiments import interrupts
        sys.exit(interrupts.main("--count 20 --start-ups 1 --devices {device}".split()))
    """).assert_succeeds()
