"""The options, and the one path from a call to a result."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from types import TracebackType
from typing import Any

import numpy as np
import numpy.typing as npt
from numpy import matmul, ndarray  # `np.name` is a slow lookup, since NumPy has a `__getattr__`

from hetmm import hardware, options
from hetmm.conductor import Conductor
from hetmm.inventory import Allotment, Inventory
from hetmm.operands import arguments, delegation
from hetmm.operands.call import Call, summed_in
from hetmm.operands.kept import Kept
from hetmm.planning.plan import Plan
from hetmm.planning.planner import Planner, Thresholds
from hetmm.planning.shapes import Problem
from hetmm.router import BRIEF_SECONDS, TINY_VOLUME
from hetmm.runtime.recorder import Recorder
from hetmm.runtime.report import Report
from hetmm.runtime.trace import Trace


class Scheduler:
    """Multiplies on a chosen set of engines. Any number of threads may share one.

    >>> with Scheduler(devices=[]) as scheduler:
    ...     scheduler.matmul([[1.0, 2.0]], [[3.0], [4.0]])
    array([[11.]])

    Args:
        devices: Indices into `hetmm.devices()`; one given twice makes two engines, and `[]` is the
            CPU alone. By default, `HETMM_DEVICES` or else every GPU and accelerator.
        use_cpu: If False, BLAS gets nothing that a chosen device can compute, however small.
        memory_limit: Bytes for each engine, scratch included; or `{device index: bytes}`.
        k0: Leaves smaller than this go to BLAS. A leaf's size is the cube root of m·n·k.
        k1: Leaves of this size or more go to all the devices.
        recursion_point: Blocks with an edge longer than this are split into quadrants.
            Where these three are not given, here or in the profile, the cost model decides.
        precision: `"highest"`, or `"high"`, which is faster on some GPUs but bounded only normwise.
        tensor_cores: If False, only the portable kernel runs.
        winograd: Levels of Winograd's recursion, or `"auto"`: fewer flops, but a normwise bound.
        deterministic: If True, the same inputs, devices and profile give the same bits.
        profile: The name or path of a machine profile. `plan` then needs none of its hardware.
        progress: True for a bar, or a `callable(done_flops, total_flops)`, called on any thread.
        trace: A file in which to write a Chrome/Perfetto trace of this scheduler's calls.
    """

    def __init__(
        self,
        devices: Iterable[int] | None = None,
        *,
        use_cpu: bool = True,
        memory_limit: int | Mapping[int, int] | None = None,
        k0: int | None = None,
        k1: int | None = None,
        recursion_point: int | None = None,
        precision: str = "highest",
        tensor_cores: bool = True,
        winograd: int | str = 0,
        deterministic: bool = False,
        profile: str | PathLike[str] | None = None,
        progress: bool | Callable[[int, int], object] = False,
        trace: str | PathLike[str] | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name != "self"}
        self._options = options.Options.checked(**given)
        self._recorder = Recorder(Trace(self._options.trace) if self._options.trace else None)
        self._conductor = self._new_conductor(None)
        if self._options.devices:
            _ = self._inventory.devices  # a wrong index is an error now, not in mid-job

    def matmul(self, a: Any, b: Any, out: Any = None, *, precision: str | None = None) -> Any:
        """`numpy.matmul(a, b, out)`. Operands and `out` may also be sliceable stores."""
        start, router = time.perf_counter(), self._conductor.router
        if (
            type(a) is type(b) is ndarray
            and a.ndim == b.ndim == 2
            and (dtype := a.dtype) is b.dtype
            and (flops_per_term := delegation.BLAS_TYPES.get(dtype))
            and (
                (volume := a.size * b.shape[1]) < router.direct_volume
                or (len(a), b.shape[1], len(b), dtype.name) in router.direct_shapes
            )
            and (
                # NumPy copies what BLAS cannot read, and the copies of X.T @ X are not mirrored.
                (volume < TINY_VOLUME and a.strides != b.strides[::-1])
                or ((flags := a.flags).forc and flags.aligned and b.flags.forc)
            )
            and (
                out is None
                or (type(out) is ndarray and (out.base is None or delegation.is_simple_view(out)))
            )
            and (precision is None or precision in options.PRECISIONS)
        ):
            result = matmul(a, b, out)
            seconds = time.perf_counter() - start
            self._recorder.last.call = seconds, volume * flops_per_term
            if seconds > BRIEF_SECONDS and volume >= TINY_VOLUME:
                router.spent_on_blas(seconds)
            return result

        precision = self._precision(precision)
        out = out[0] if isinstance(out, tuple) and len(out) == 1 else out
        a, b = (np.asarray(x) if type(x) in (list, tuple) else x for x in (a, b))
        if delegation.suits_numpy(a, b, out, TINY_VOLUME, router.direct_volume):
            result, flops = delegation.hand_over(a, b, out)
            self._recorder.last.call = time.perf_counter() - start, flops
            return result
        call = Call.matmul(a, b, out, self._conductor.fleet.empty)
        self._perform(call, precision, start)
        return out if out is not None else arguments.wrap(call.c, (a, b))

    def gemm(
        self,
        a: Any,
        b: Any,
        c: Any,
        *,
        alpha: complex = 1.0,
        beta: complex = 0.0,
        precision: str | None = None,
    ) -> Any:
        """`c = alpha * (a @ b) + beta * c`, in place. Returns `c`.

        With `beta=0`, `c` is never read; with `alpha=0`, neither are `a` and `b`.
        """
        start = time.perf_counter()
        self._perform(Call.gemm(a, b, c, alpha, beta), self._precision(precision), start)
        return c

    def plan(
        self,
        m: int,
        n: int,
        k: int,
        dtype: npt.DTypeLike = "float32",
        *,
        precision: str | None = None,
    ) -> Plan:
        """How an m × k by k × n product would run once the devices are warm."""
        sizes = [options.whole_number(x, name) for x, name in zip((m, n, k), "mnk", strict=True)]
        problem = self._problem(sizes, dtype, precision)
        if 0 in sizes:
            return Plan(0.0, None)
        blueprint = self._planner().plan(problem)
        return Plan(blueprint.tiling.seconds, blueprint)

    def keep(self, a: Any) -> Kept:
        """An operand whose blocks stay on the devices between calls, as far as memory allows.

        So is its `.T`. Do not change `a` until you `release()` it.
        """
        if isinstance(a, Kept):
            raise ValueError("this operand is already kept")
        if delegation.overrides_numpy(a):
            raise TypeError(f"a {type(a).__name__} has its own product: keep numpy.asarray(a)")
        matrix = arguments.Argument.of(a)
        if len(matrix.shape) != 2:
            raise ValueError(f"only a matrix can be kept, not shape {matrix.shape}")
        return Kept(matrix.data, self._conductor.fleet.tidy)

    @property
    def report(self) -> Report:
        """What this thread's last call did. It has no engines before the first."""
        return self._recorder.report

    def warm(self) -> None:
        """Start the devices now, rather than when they have proved worth it."""
        if not hardware.forked:
            self._conductor.start(self._problem([1, 1, 1], "float32", None))

    def close(self) -> None:
        """Let the devices and threads go. A later call would start them again."""
        self._conductor.fleet.close()

    def __enter__(self) -> Scheduler:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    @property
    def _inventory(self) -> Inventory:
        return self._conductor.inventory

    def _new_conductor(self, allotment: Allotment | None) -> Conductor:
        conductor = Conductor(self._options, allotment)
        weakref.finalize(self, conductor.fleet.close, cancel=True)
        return conductor

    def _confine(self, allotment: Allotment) -> None:
        """From now on use only this part of the machine. Devices that were started are let go."""
        self.close()
        self._conductor = self._new_conductor(allotment)

    def _perform(self, call: Call, precision: str, start: float) -> None:
        shapes = call.shapes
        with self._recorder.recording(f"{shapes.m} × {shapes.n} × {shapes.k}", start) as journal:
            call.perform(lambda product: self._conductor.multiply(product, journal), precision)

    def _precision(self, precision: str | None) -> str:
        return self._options.precision if precision is None else options.precision(precision)

    def _problem(self, sizes: list[int], dtype: npt.DTypeLike, precision: str | None) -> Problem:
        given = np.dtype(dtype)
        summed = summed_in(arguments.result_dtype(given, given, None))
        m, n, k = sizes
        return Problem(
            *(m, n, k, summed.name, summed.itemsize),
            precision=self._precision(precision),
            in_place=summed == given,
        )

    def _planner(self) -> Planner:
        described = self._inventory.described
        return self._conductor.router.planner() if described is None else Planner(described)

    def _thresholds(self, dtype: npt.DTypeLike) -> Thresholds:
        unit = self._problem([1, 1, 1], dtype, None)
        return self._planner().thresholds(unit.dtype, unit.itemsize, unit.precision)

    def _kernel_in_use(self, index: int, dtype: npt.DTypeLike) -> str | None:
        name = next(name for name, x in self._inventory.devices.items() if x.index == index)
        return self._conductor.start(self._problem([1, 1, 1], dtype, None)).get(name)
