"""The public face: `Scheduler`, and the functions that use the default one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from time import perf_counter
from types import TracebackType
from typing import Any

import numpy as np
import numpy.typing as npt
from numpy import matmul as numpy_matmul

from hetmm.engines import hardware
from hetmm.operands import arguments, arrays, delegation, frames
from hetmm.operands.call import Call
from hetmm.operands.kept import Kept
from hetmm.operands.plain import FLOPS_PER_TERM, plain_gemm, plain_volume
from hetmm.planning.plan import Plan
from hetmm.runtime.options import PRECISIONS, Options, whole_number
from hetmm.runtime.report import Report
from hetmm.runtime.session import Session

_VALID_PRECISIONS = (None, *PRECISIONS)
_NO_GAIN = "NumPy ran it, since no kernel would gain on such operands."
_PLAIN_SCALARS = (float, int)
_FILLS_THE_RINGS = 8192  # a product of this size uses all of a card's pinned staging memory


class Scheduler:
    """Multiplies on a chosen set of engines. Any number of threads may share one.

    >>> with Scheduler(devices=[]) as scheduler:
    ...     scheduler.matmul([[1.0, 2.0]], [[3.0], [4.0]])
    array([[11.]])

    Args:
        devices: Indices into `hetmm.devices()`; one given twice makes two engines, and `[]` is the
            CPU alone. By default, `HETMM_DEVICES` or else every GPU and accelerator.
        use_cpu: If False, BLAS gets nothing that a chosen device can compute, however small.
        memory_limit: For each engine, scratch included: bytes, "2GiB", or `{device index: size}`.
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
        memory_limit: int | str | Mapping[int, int | str] | None = None,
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
        self._session = Session(Options.checked(**given))
        if self._session.options.devices:
            _ = self._session.devices  # a wrong index is an error now, not in mid-job

    def matmul(
        self,
        a: Any,
        b: Any,
        out: Any = None,
        *,
        dtype: npt.DTypeLike | None = None,
        precision: str | None = None,
    ) -> Any:
        """`numpy.matmul(a, b, out, dtype=dtype)`. Operands and `out` may also be stores."""
        start, session = perf_counter(), self._session
        if dtype is None and (volume := plain_volume(a, b, out)) and precision in _VALID_PRECISIONS:
            if volume < session.brief_volumes[a.dtype]:
                choice, result = None, numpy_matmul(a, b, out)
            else:
                choice = session.choose_plain(a, b, precision := session.precision(precision))
                if choice.long or not choice.as_given:
                    return session.matmul(a, b, out, precision, choice, start)
                with session.sparing_cores():
                    result = numpy_matmul(a, b, out)
            session.ran_on_numpy(choice, volume * FLOPS_PER_TERM[a.dtype], start)
            return result
        precision, dtype = session.precision(precision), None if dtype is None else np.dtype(dtype)
        out = out[0] if isinstance(out, tuple) and len(out) == 1 else out
        a = arrays.dense(a) if type(a) in (list, tuple) else a
        b = arrays.dense(b) if type(b) in (list, tuple) else b
        if frames.are_numeric(a, b, out):
            left, right = frames.values(a, b)
            return frames.labelled(
                self.matmul(left, right, out, dtype=dtype, precision=precision), a, b
            )
        if delegation.suits_numpy(a, b, out, session.unplanned_volume, dtype):
            result, flops = delegation.hand_over(a, b, out, dtype)
            session.record((perf_counter() - start, flops, _NO_GAIN))
            return result
        call = Call(a, b, out, None, session.empty, session.scratch_bytes, dtype)
        session.perform(call, precision, start)
        return out if out is not None else arguments.wrap(call.result, (a, b))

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
        start, session = perf_counter(), self._session
        choice, plain = None, type(alpha) in _PLAIN_SCALARS and type(beta) in _PLAIN_SCALARS
        if plain and (volume := plain_volume(a, b, c)) and precision in _VALID_PRECISIONS:
            if volume < session.brief_volumes[a.dtype]:
                done = plain_gemm(a, b, c, alpha, beta, session.scratch_bytes)
            else:
                precision, scalars = session.precision(precision), (alpha, beta)
                choice = session.choose_plain(a, b, precision, scaled=scalars != (1, 0))
                if choice.on_devices and alpha and c is not None:
                    session.matmul(a, b, c, precision, choice, start, scalars=scalars)
                    return c
                with session.sparing_cores():
                    done = choice.as_given and not choice.long
                    done = done and plain_gemm(a, b, c, alpha, beta, session.scratch_bytes)
            if done:
                session.ran_on_numpy(choice, volume * FLOPS_PER_TERM[a.dtype], start)
                return c
        call = Call(a, b, c, (alpha, beta), scratch_bytes=session.scratch_bytes)
        session.perform(call, session.precision(precision), start, choice)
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
        m, n, k = whole_number(m, "m"), whole_number(n, "n"), whole_number(k, "k")
        return self._session.plan(m, n, k, dtype, precision)

    def keep(self, a: Any) -> Kept:
        """An operand whose blocks stay on the devices between calls, as far as memory allows.

        So is its `.T`. `a` is read-only until you `release()` it.
        """
        if isinstance(a, Kept):
            raise ValueError("this operand is already kept")
        if delegation.overrides_numpy(a) and not arrays.is_pandas(a):
            raise TypeError(f"this {type(a).__name__} has its own product: keep numpy.asarray(a)")
        return Kept(a, self.matmul, self._session.tidy())

    @property
    def report(self) -> Report:
        """What this thread's last call did. It has no engines before the first."""
        return self._session.report

    def warm(self) -> None:
        """Make the devices ready for float32 and float64 now, rather than in the background."""
        for dtype in "float32", "float64":
            self._session.start(dtype, _FILLS_THE_RINGS)

    def close(self) -> None:
        """Let the devices and threads go. A later call would start them again."""
        self._session.close()

    def __enter__(self) -> Scheduler:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()


_default: dict[None, Scheduler] = {}
"""A dict: `setdefault` settles a race between threads, with no lock for a fork to inherit."""

on_configure: list[Callable[[], None]] = []
"""Each is called when the default scheduler has been replaced."""


def default_scheduler() -> Scheduler:
    """The scheduler that the module-level functions use."""
    return _default.get(None) or _default.setdefault(None, Scheduler())


def checked_scheduler(given: Any) -> Scheduler:
    """A front end's `scheduler` argument. None stands for the default one."""
    if not (given is None or isinstance(given, Scheduler)):
        raise TypeError(f"scheduler must be a hetmm.Scheduler, not {type(given).__name__}")
    return given or default_scheduler()


def session_of(scheduler: Any) -> Session:
    """How a front end reaches the machinery behind its `scheduler` argument."""
    return checked_scheduler(scheduler)._session


def configure(**options: Any) -> Scheduler:
    """Replace the default scheduler with `Scheduler(**options)`, and return that."""
    scheduler, old = Scheduler(**options), _default.get(None)
    _default[None] = scheduler
    for watcher in on_configure:
        watcher()
    if old:
        old.close()
    return scheduler


def matmul(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    dtype: npt.DTypeLike | None = None,
    precision: str | None = None,
) -> Any:
    """The matrix product, by the rules of `numpy.matmul`, on whichever engines are fastest.

    >>> matmul([[1, 2], [3, 4]], [1, 1])
    array([3, 7])
    """
    scheduler = _default.get(None) or default_scheduler()
    return scheduler.matmul(a, b, out, dtype=dtype, precision=precision)


def gemm(
    a: Any,
    b: Any,
    c: Any,
    *,
    alpha: complex = 1.0,
    beta: complex = 0.0,
    precision: str | None = None,
) -> Any:
    """`c = alpha * (a @ b) + beta * c`, in place. Returns `c`. To transpose, pass `a.T`."""
    scheduler = _default.get(None) or default_scheduler()
    return scheduler.gemm(a, b, c, alpha=alpha, beta=beta, precision=precision)


def plan(
    m: int, n: int, k: int, dtype: npt.DTypeLike = "float32", *, precision: str | None = None
) -> Plan:
    """How an m × k by k × n product would run. Nothing is multiplied."""
    return default_scheduler().plan(m, n, k, dtype, precision=precision)


def keep(a: Any) -> Kept:
    """An operand whose blocks stay on the default scheduler's devices. See `Scheduler.keep`."""
    return default_scheduler().keep(a)


def empty(
    shape: int | Sequence[int],
    dtype: npt.DTypeLike = "float32",
    *,
    scheduler: Scheduler | None = None,
) -> np.ndarray:
    """An uninitialised array that the scheduler's first device copies with no staging.

    It outlives the scheduler. It is an ordinary array where there is no device with memory of its
    own, or the driver will not pin that much.
    """
    devices = session_of(scheduler).devices
    ordinary = np.empty(shape, dtype)  # checks the arguments, and touches no page
    device = next(iter(devices), None)
    if device is None or device.shares_host_memory or hardware.forked:
        return ordinary
    if ordinary.dtype.kind not in "iufc" or not 0 < ordinary.nbytes <= device.max_buffer_bytes:
        return ordinary
    pinned = hardware.pinned_array(device, ordinary.shape, ordinary.dtype)
    return ordinary if pinned is None else pinned
