"""Many small products, queued and then run together."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from hetmm.batch import grouping, queued
from hetmm.batch.queued import Queued
from hetmm.engines.protocol import MULTIPLY
from hetmm.operands import leases
from hetmm.operands.arguments import summed_in
from hetmm.operands.call import Call, Product
from hetmm.operands.plain import TINY_VOLUME
from hetmm.planning.machine import BLAS
from hetmm.planning.shapes import Problem
from hetmm.profiles.kernels import KERNELS
from hetmm.runtime.options import whole_number
from hetmm.runtime.plans import Restriction
from hetmm.runtime.report import TOO_BRIEF, Recording
from hetmm.runtime.routing import Choice
from hetmm.runtime.session import Session
from hetmm.scheduler import Scheduler, session_of

__all__ = ["Batch"]


class Batch:
    """A queue of products. The result is that of running them in order. For one thread's use.

    >>> batch = Batch()
    >>> first = batch.add([[2.0]], [[3.0]])
    >>> second = batch.add(first, first)
    >>> batch.execute()
    >>> second
    array([[36.]])

    Args:
        scheduler: Runs the products, and reports on each `execute`. By default, the default one.
        max_batch_size: Adding to a queue this long executes it first.
        kernel: `"blas"`, or the name of a device's kernel, such as `"portable"`. By default the
            cost model chooses for each group.
    """

    def __init__(
        self,
        scheduler: Scheduler | None = None,
        max_batch_size: int = 65536,
        kernel: str | None = None,
    ) -> None:
        session = session_of(scheduler)
        self._scheduler, self._only = scheduler, Restriction(kernel)
        self._most = whole_number(max_batch_size, "max_batch_size", least=1)
        self._queue: list[Queued] = []
        self._begun: tuple[Queued, Call] | None = None
        self._precision = None
        if kernel not in (None, "blas"):
            offered = sorted(session.kernels())
            if kernel not in offered:
                known = "no chosen device has" if kernel in tuple(KERNELS) else "there is no"
                raise ValueError(f"{known} kernel {kernel!r}: choose from {['blas', *offered]}")
            self._precision = "high" if KERNELS[kernel].precision == "high" else None

    def add(self, a: Any, b: Any, out: Any = None) -> Any:
        """Queue `a @ b`, and return the array that `execute` fills. Nothing is read until then."""
        product = queued.checked(a, b, out)
        if len(self._queue) >= self._most:
            self.execute()
        self._queue.append(product)
        return product.out

    def execute(self) -> None:
        """Run the queue and empty it. After an error it holds the products still to be done."""
        self._check_repeatable()
        session, done = session_of(self._scheduler), set[int]()
        label, start = f"a batch of {len(self._queue)}", time.perf_counter()
        try:
            with session.recording(label, start) as recording:
                for wave in grouping.waves(self._queue):
                    self._run(wave, session, recording, done)
            self.clear()
        except BaseException:
            self._queue = [each for each in self._queue if id(each) not in done]
            raise

    def clear(self) -> None:
        """Forget the queue without running it."""
        self._queue, self._begun = [], None

    def estimated_seconds(self) -> float:
        """What `execute` is predicted to take once the devices are warm, if nothing overlapped."""
        session = session_of(self._scheduler)
        precision, waves = session.precision(self._precision), grouping.waves(self._queue)
        problems = [group.problem(precision) for wave in waves for group in grouping.groups(wave)]
        for each in self._queue:
            if each.kind is None:
                (batch, m, n, k, _), dtype = (
                    Call(each.a, each.b, each.out).shapes,
                    summed_in(each.form.dtype),
                )
                problems.append(
                    Problem(m, n, k, dtype.name, dtype.itemsize, math.prod(batch), precision)
                )
        return float(sum(session.predicted_seconds(x, self._only) for x in problems if x.flops))

    def __len__(self) -> int:
        return len(self._queue)

    def _check_repeatable(self) -> None:
        if self._begun and self._begun[1].overwrote:
            for index, each in enumerate(self._queue):
                if each is self._begun[0]:
                    raise RuntimeError(
                        f"product {index} of the {len(self)} still queued was interrupted as it "
                        "overwrote its own operand, so it cannot be redone: restore that array, "
                        "clear() the batch and add the products again"
                    )

    def _run(
        self, wave: Sequence[Queued], session: Session, recording: Recording, done: set[int]
    ) -> None:
        """No product of a wave reads what another writes, so a group may be run again."""
        precision, groups = session.precision(self._precision), grouping.groups(wave)
        planned: dict[int, Product] = {}
        for index, group in enumerate(groups):
            for each in group.products if leases.keepers else ():
                leases.will_write(each.out)
            problem, start = group.problem(precision), time.perf_counter()
            choice, signature = self._choose(problem, session), None
            if choice is None or (choice.as_given and not choice.long):
                _by_numpy(group.products, problem, recording)
            else:
                stacks = group.stacks(problem) if len(groups) == 1 else None
                signature = session.signature_of(problem, choice) if stacks else None
                if not (stacks and session.repeat(signature, stacks, recording)):
                    planned[index] = group.product(problem, signature)
                    continue
            done.update(map(id, group.products))
            recording.explain(choice or TOO_BRIEF, problem.flops)
            if choice:
                session.observe(choice, time.perf_counter() - start)
        session.multiply_all(list(planned.values()), recording, self._only)
        done.update(id(each) for index in planned for each in groups[index].products)
        multiply = functools.partial(session.multiply, recording=recording, only=self._only)
        for each in wave:
            if each.kind is None:
                call = Call(each.a, each.b, each.out, scratch_bytes=session.scratch_bytes)
                self._begun = each, call
                call.perform(multiply, precision)
                done.add(id(each))

    def _choose(self, problem: Problem, session: Session) -> Choice | None:
        """None if it is too brief for a choice."""
        volume = problem.flops // problem.flops_per_term
        if self._only.kernel or volume >= min(TINY_VOLUME, session.unplanned_volume):
            return session.choose_product(problem, self._only)
        return None


def _by_numpy(products: Sequence[Queued], problem: Problem, recording: Recording) -> None:
    """One by one, so nothing is gathered."""
    start, dtype = time.perf_counter(), np.dtype(problem.dtype)
    with np.errstate(all="ignore"):
        for each in products:
            np.matmul(each.a, each.b, each.out, dtype=dtype)
    meter = recording.meter(BLAS, "blas")
    meter.spent(MULTIPLY, start)
    meter.flops += problem.flops
