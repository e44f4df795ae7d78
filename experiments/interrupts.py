"""Send real Ctrl-Cs at random times into products on a device, and check the call after each.

They are shared among the direct path and the pipeline, each with and without `out`. More go to new
processes as they start their device. The status is 1 after a wrong answer, a late write or a hang.
"""

from __future__ import annotations

import faulthandler
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

import hetmm
from experiments.command import Parser

_PATIENCE_SECONDS = 120
_LOST_AFTER_SECONDS = 2
_START_UP_SECONDS = 1.0
_DEPTH = 24

# A thread could send a signal only when this process gave up the GIL.
_SENDER = """
import os, signal, sys, time
for line in sys.stdin:
    time.sleep(float(line))
    os.kill(os.getppid(), signal.SIGINT)
"""

Send = Callable[[float], object]
"""Has a Ctrl-C arrive after so many seconds."""


class Trial:
    """One product, whose answer changes with every checked call."""

    def __init__(self, scheduler: hetmm.Scheduler, size: int, with_out: bool) -> None:
        self._scheduler = scheduler
        self._a, self._b = np.ones((size, _DEPTH), "float32"), np.ones((_DEPTH, size), "float32")
        self._out = np.empty((size, size), "float32") if with_out else None

    def interrupt(self, send: Send, within_seconds: float) -> bool:
        """False if no KeyboardInterrupt came."""
        deadline = time.perf_counter() + within_seconds + _LOST_AFTER_SECONDS
        try:
            send(random.uniform(0, within_seconds))
            while time.perf_counter() < deadline:
                self._scheduler.matmul(self._a.copy(), self._b.copy(), self._out)
        except KeyboardInterrupt:
            return True
        return False

    def check(self) -> float:
        """Returns the seconds that a call takes. The third may be a direct one again."""
        if self._out is not None:
            self._out[...] = -1
        for _ in range(3):
            scale = random.randrange(2, 100)
            result = self._scheduler.matmul(scale * self._a, self._b)
            if not (result == scale * _DEPTH).all():
                sys.exit("a wrong answer after an interrupt")
            if not any(engine.launches for engine in self._scheduler.report.engines):
                sys.exit("no kernel ran after an interrupt")
        if self._out is not None and not (self._out == -1).all():
            sys.exit("`out` was written after an interrupt")
        return self._scheduler.report.seconds


@contextmanager
def sender() -> Iterator[Send]:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with subprocess.Popen([sys.executable, "-c", _SENDER], stdin=subprocess.PIPE, bufsize=0) as job:
        pipe = job.stdin
        assert pipe is not None
        try:
            yield lambda seconds: pipe.write(b"%f\n" % seconds)
        finally:
            faulthandler.cancel_dump_traceback_later()


def stress(trial: Trial, send: Send, count: int) -> int:
    """Returns how many were lost."""
    lost = 0
    for _ in range(count):
        faulthandler.dump_traceback_later(_PATIENCE_SECONDS, exit=True, file=sys.__stderr__ or 2)
        lost += not trial.interrupt(send, 3 * trial.check())
    trial.check()
    return lost


def start_up(devices: Sequence[int] | None) -> None:
    """For a process that has not used OpenCL. The devices are listed as the scheduler is made."""
    with sender() as send:
        faulthandler.dump_traceback_later(_PATIENCE_SECONDS, exit=True)
        ones, scheduler = np.ones((300, 300), "float32"), None
        try:
            send(random.uniform(0, _START_UP_SECONDS))
            scheduler = hetmm.Scheduler(devices, use_cpu=False)
            scheduler.matmul(ones, 2 * ones)
            time.sleep(_START_UP_SECONDS + _LOST_AFTER_SECONDS)
            print("One was lost during start-up")
        except KeyboardInterrupt:
            pass
        Trial(scheduler or hetmm.Scheduler(devices, use_cpu=False), 300, with_out=False).check()


def main(argv: Sequence[str]) -> int:
    parser = Parser("experiments.interrupts", __doc__)
    parser.add_argument("--count", type=int, default=2000, help="interrupts (default: 2000)")
    parser.add_argument("--start-ups", type=int, default=5, help="new processes (default: 5)")
    parser.add_argument("--devices", type=int, nargs="+", help="indices (default: every GPU)")
    arguments = parser.parse_args(argv)
    faulthandler.enable(sys.__stderr__ or 2)

    tiled = {"recursion_point": 550, "progress": lambda *_: None}  # a watched call is never direct
    paths: dict[str, tuple[int, Any]] = {"direct path": (256, {}), "pipeline": (1100, tiled)}
    with sender() as send:
        for name, (size, options) in paths.items():
            with hetmm.Scheduler(arguments.devices, use_cpu=False, **options) as made:
                for with_out in False, True:
                    start, count = time.perf_counter(), -(-arguments.count // 4)
                    lost = stress(Trial(made, size, with_out), send, count)
                    print(
                        f"{name}, {'with' if with_out else 'no'} out: {count} interrupts, "
                        f"{lost} lost, every next call right ({time.perf_counter() - start:.0f} s)",
                        flush=True,
                    )
    code = f"from experiments.interrupts import start_up; start_up({arguments.devices})"
    for _ in range(arguments.start_ups):
        if status := subprocess.run([sys.executable, "-c", code]).returncode:
            sys.exit(f"a process that was interrupted as it started ended with status {status}")
    print(f"start-up: {arguments.start_ups} interrupts, every next call right")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
