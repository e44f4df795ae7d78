"""Checks a call's arguments by the rules of `numpy.matmul`, before anything is written."""

from __future__ import annotations

import numbers
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hetmm.operands.kept import Kept, Lease


@dataclass(frozen=True)
class Argument:
    """An operand or a result: an ndarray, or a store that is only ever sliced."""

    data: Any
    transposed: bool = False
    lease: Lease | None = None

    @classmethod
    def of(cls, value: Any) -> Argument:
        if isinstance(value, Kept):
            if value._lease.released:
                raise ValueError("this kept operand was released: call Scheduler.keep again")
            return cls(value._matrix, value._transpose_of is not None, value._lease)
        return cls(value if is_store(value) and len(value.shape) > 1 else np.asarray(value))

    @property
    def shape(self) -> tuple[int, ...]:
        shape = tuple(self.data.shape)
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.data.dtype)

    @property
    def T(self) -> Argument:
        return Argument(self.data, not self.transposed, self.lease)

    @property
    def array(self) -> np.ndarray | None:
        if not isinstance(self.data, np.ndarray):
            return None
        return self.data.swapaxes(-1, -2) if self.transposed else self.data

    def with_axis(self, axis: int) -> Argument:
        """A vector as a matrix."""
        return replace(self, data=np.expand_dims(self.data, axis))


@dataclass(frozen=True)
class Shapes:
    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    result: tuple[int, ...]


def is_store(value: Any) -> bool:
    """Whether this is something like an HDF5 dataset, which must not be converted whole."""
    if isinstance(value, (np.ndarray, np.generic)):
        return False
    if not all(hasattr(value, name) for name in ("shape", "dtype", "__getitem__")):
        return False
    try:
        np.dtype(value.dtype)
    except TypeError:
        return False
    return True


def overrides_numpy(value: Any) -> bool:
    """Whether this object defines for itself what `numpy.matmul` means."""
    ours = np.ndarray.__array_ufunc__
    if getattr(type(value), "__array_ufunc__", ours) is not ours:
        return True
    return isinstance(value, np.ndarray) and hasattr(value, "mask")


def check_shapes(a: tuple[int, ...], b: tuple[int, ...], out: tuple[int, ...] | None) -> Shapes:
    if not (a and b):
        raise ValueError(f"cannot multiply shapes {a} and {b}: scalars are not allowed, use *")
    k, inner = a[-1], b[-2] if len(b) > 1 else b[0]
    if k != inner:
        raise ValueError(
            f"cannot multiply shapes {a} and {b}: mismatch in the inner dimension ({k} and {inner})"
        )
    core = (*a[-2:-1], *b[-1:][: len(b) - 1])
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2]) if len(a) > 2 or len(b) > 2 else ()
    except ValueError:
        raise ValueError(f"the stacks of shapes {a} and {b} do not broadcast together") from None
    if out is not None and out != (*batch, *core):
        # The operands may be broadcast to a larger stack in `out`, but never the other way.
        wider = out[: max(0, len(out) - len(core))]
        pairs = zip(reversed(batch), reversed(wider), strict=False)
        fits = len(wider) >= len(batch) and all(x in (1, y) for x, y in pairs)
        if not fits or out[len(wider) :] != core:
            raise ValueError(
                f"non-broadcastable output: its shape is {out}, "
                f"but the product of {a} and {b} has shape {(*batch, *core)}"
            )
        batch = wider
    return Shapes(batch, a[-2] if len(a) > 1 else 1, b[-1] if len(b) > 1 else 1, k, (*batch, *core))


def check_output(out: Any, name: str) -> None:
    if not (isinstance(out, np.ndarray) or (is_store(out) and hasattr(out, "__setitem__"))):
        raise TypeError(f"{name} must be an array, not {type(out).__name__}")
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError(f"{name} is read-only")


def result_dtype(a: np.dtype, b: np.dtype, out: np.dtype | None) -> np.dtype:
    """The type of the product. NumPy raises if there is none, or `out` cannot take it."""
    return np.matmul.resolve_dtypes((a, b, out))[2]


def check_scalar(value: Any, name: str, dtype: np.dtype) -> Any:
    """`value` as a `dtype`, unless that would change what kind of number it is."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if not isinstance(value, (numbers.Number, np.bool_)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    number: Any = value
    if dtype.kind in "cO":
        return dtype.type(number)
    if number.imag == 0 and (dtype.kind == "f" or number.real % 1 == 0):
        with np.errstate(over="ignore"):
            return np.array(number.real if dtype.kind == "f" else int(number.real)).astype(dtype)[
                ()
            ]
    raise TypeError(f"{name}={value!r} cannot scale a product of type {dtype}")


def wrap(result: np.ndarray, operands: tuple[Any, Any]) -> Any:
    """Give a new result the subclass that NumPy would, or make it a scalar."""
    subclassed = [x for x in operands if isinstance(x, np.ndarray) and type(x) is not np.ndarray]
    winner = max(subclassed, key=lambda x: x.__array_priority__, default=None)
    if winner is None or (winner.__array_priority__ < 0 and len(subclassed) < 2):
        return result if result.ndim else result[()]
    context = (np.matmul, operands, 0)
    try:
        return winner.__array_wrap__(result, context, result.ndim == 0)
    except TypeError:  # the signature before NumPy 2
        return winner.__array_wrap__(result, context)
