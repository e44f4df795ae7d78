"""Handlers for the `gemm`, `syrk` and `herk` that SciPy's modules link to.

scikit-learn's compiled code, and numba's, reach BLAS through SciPy's `cython_blas`.

If a handler raises, BLAS does the whole call. So C is written early only where BLAS would not
read it, and otherwise in one last step that the gate takes.
"""

from __future__ import annotations

import ctypes
import functools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from hetmm.accel import dispatch, slots
from hetmm.accel.gates import FortranGate, Gate, Outcome
from hetmm.accel.sites import calling_site
from hetmm.errors import DeviceError, warn_caller
from hetmm.host import blocks, processor
from hetmm.host.elf import Unrecognised, resolve

MODULES = tuple(
    f"scipy.linalg.{name}"
    for name in (
        *("_fblas", "_fblas_64", "cython_blas"),
        *("_matfuncs_expm", "_matfuncs_schur_sqrtm", "_internal_matfuncs"),  # `expm` and `sqrtm`
    )
)

_SYMBOL = re.compile(r"(?:scipy_)?([sdcz])(gemm|syrk|herk)_(64_?)?")
_DTYPES = {"s": "float32", "d": "float64", "c": "complex64", "z": "complex128"}
_ARGUMENTS = ctypes.c_size_t * 13


def hooks(module: ModuleType) -> Iterator[tuple[int, Gate]]:
    """The slots of one of `MODULES`, with their gates."""
    if not (found := list(slots.of_imports(module, _SYMBOL))):
        raise Unrecognised("it links to no BLAS routine by a known name")
    for symbol, slot in found:
        letter, name, wide = symbol.groups()
        if not (wide or _declares_32_bits(module) or _is_narrow(slots.read(slot), symbol[0])):
            raise Unrecognised(f"nothing says how wide the integers of {symbol[0]} are")
        yield slot, gate(name, np.dtype(_DTYPES[letter]), 64 if wide else 32)


def others() -> Iterator[str]:
    """A sentence for each package that has brought a BLAS of its own."""
    pools = processor.thread_pools().select(user_api="blas").info()
    folders = {Path(pool["filepath"]).parent.name for pool in pools}
    names = {x.removesuffix(".libs") for x in folders if x.endswith(".libs")}
    for name in sorted(names | {"pyscf", "torch"} & sys.modules.keys()):
        if not name.startswith(("numpy", "scipy")):
            yield f"hetmm does not see the products in {name}'s own compiled code."


@functools.cache
def gate(name: str, dtype: np.dtype, integer_bits: int) -> FortranGate:
    routine = _Routine(name, dtype, ctypes.c_int64 if integer_bits == 64 else ctypes.c_int32)
    return FortranGate(routine.handle, integer_bits, (2, 3, 4) if name == "gemm" else (2, 2, 3))


def _declares_32_bits(module: ModuleType) -> bool:
    if capsules := getattr(module, "__pyx_capi__", None):
        return "(char *, char *, int *, int *, int *," in repr(capsules.get("dgemm"))
    return module.__name__.endswith("._fblas")


def _is_narrow(address: int, symbol: str) -> bool:
    """Whether it is the very routine to which `_fblas` links, and so has integers of 32 bits."""
    known = sys.modules.get("scipy.linalg._fblas")
    return known is not None and resolve(str(known.__file__), symbol) == address


class _Illegal(Exception):
    """An argument that BLAS will complain of."""


class _Update(NamedTuple):
    """C = alpha·op(A)·op(B) + beta·C, where an op that conjugates is yet to."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    alpha: Any
    beta: Any
    conjugated: tuple[bool, bool]
    triangle: str | None = None
    hermitian: bool = False


class _Routine(NamedTuple):
    name: str
    dtype: np.dtype
    integer: Any

    def handle(self, arguments: int) -> Outcome | None:
        if not (dispatcher := dispatch.for_caller()):
            return None
        try:
            read = self._gemm if self.name == "gemm" else self._rank_update
            update = read(*_ARGUMENTS.from_address(arguments))
            return _perform(dispatcher, update) if update.alpha else None
        except _Illegal:
            return None
        except BaseException as error:
            dispatcher.session.settle()
            if not isinstance(error, (DeviceError, MemoryError)):
                raise
            message = f"BLAS did a {self.name} that hetmm could not: {error}"
        warn_caller(message)
        return None

    def _gemm(self, *at: int) -> _Update:
        a_op, b_op = _letter(at[0], "NTC"), _letter(at[1], "NTC")
        m, n, k = (self.integer.from_address(x).value for x in at[2:5])
        a = self._matrix(at[6], at[7], m, k, transposed=a_op != "N")
        b = self._matrix(at[8], at[9], k, n, transposed=b_op != "N")
        c = self._matrix(at[11], at[12], m, n)
        alpha, beta = _scalar(at[5], self.dtype), _scalar(at[10], self.dtype)
        is_complex = self.dtype.kind == "c"
        return _Update(
            a, b, c, alpha, beta, (is_complex and a_op == "C", is_complex and b_op == "C")
        )

    def _rank_update(self, *at: int) -> _Update:
        hermitian = self.name == "herk"
        ops = "NTC" if self.dtype.kind == "f" else "NC" if hermitian else "NT"
        triangle, transposed = _letter(at[0], "UL"), _letter(at[1], ops) != "N"
        n, k = (self.integer.from_address(x).value for x in at[2:4])
        a, c = self._matrix(at[5], at[6], n, k, transposed), self._matrix(at[8], at[9], n, n)
        scalars = np.finfo(self.dtype).dtype if hermitian else self.dtype
        alpha, beta = _scalar(at[4], scalars), _scalar(at[7], scalars)
        conjugated = hermitian and transposed, hermitian and not transposed
        return _Update(a, a.T, c, alpha, beta, conjugated, triangle, hermitian)

    def _matrix(
        self, address: int, pitch_at: int, rows: int, columns: int, transposed: bool = False
    ) -> np.ndarray:
        if transposed:
            return self._matrix(address, pitch_at, columns, rows).T
        pitch, size = self.integer.from_address(pitch_at).value, self.dtype.itemsize
        if not (0 < rows <= pitch and columns > 0):
            raise _Illegal  # or it is empty, which is as well left to BLAS
        interface = {
            "version": 3,
            "data": (address, False),
            "typestr": self.dtype.str,
            "shape": (rows, columns),
            "strides": (size, pitch * size),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface)).view(self.dtype)


def _letter(address: int, allowed: str) -> str:
    if (letter := ctypes.string_at(address, 1).decode("latin-1").upper()) not in allowed:
        raise _Illegal
    return letter


def _scalar(address: int, dtype: np.dtype) -> Any:
    return np.frombuffer(ctypes.string_at(address, dtype.itemsize), dtype)[0]


def _perform(dispatcher: dispatch.Dispatcher, update: _Update) -> Outcome | None:
    given, c, alpha, beta = (update.a, update.b), update.c, update.alpha, update.beta
    a, b = (np.empty_like(x) if y else x for x, y in zip(given, update.conjugated, strict=True))

    def conjugate() -> None:
        for source, target in zip(given, (a, b), strict=True):
            if target is not source:
                np.conjugate(source, out=target)

    # BLAS's matrices lie by columns, and hetmm's results by rows.
    in_place = not (beta or update.triangle)
    outcome = dispatcher.offer(
        b.T, a.T, c.T, calling_site(a, b), apart=not in_place, prepare=conjugate
    )
    if outcome is None or outcome.result is None:
        return outcome
    total = outcome.result
    if alpha != 1 or beta:
        _scale_and_add(total, update)
    if in_place:
        return outcome
    if update.hermitian:
        np.fill_diagonal(total.imag, 0)
    parts = [(i, _wanted(update, i, i + 1)) for i in range(len(c))] if update.triangle else [...]
    # No Python runs in these, so Ctrl-C cannot come between them. It could in `numpy.copyto`.
    writes = map(c.T.__setitem__, parts, map(total.__getitem__, parts))
    return Outcome(c, functools.partial(list, writes))


def _scale_and_add(total: np.ndarray, update: _Update) -> None:
    """`total = alpha * total + beta * C.T`, in bands that stay in a core's cache."""

    def scale(rows: slice) -> None:
        band = rows, _wanted(update, rows.start, rows.stop)
        # herk's scalars are real, and what lies in the diagonal's imaginary parts must not spread.
        new, old = (x[band].view(update.alpha.dtype) for x in (total, update.c.T))
        with np.errstate(all="ignore"):
            if update.alpha != 1:
                new *= update.alpha
            if update.beta:
                new += old if update.beta == 1 else update.beta * old

    blocks.in_threads(scale, blocks.bands_of(total))


def _wanted(update: _Update, start: int, stop: int) -> slice:
    """The rows of C that the update reaches, in those of its columns."""
    return slice(start if update.triangle == "L" else 0, stop if update.triangle == "U" else None)
