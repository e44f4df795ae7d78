"""Checks a call's arguments by the rules of `numpy.matmul`, before anything is written."""

from __future__ import annotations

import functools
import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from hetmm.operands import arrays
from hetmm.operands.kept import Kept
from hetmm.operands.leases import Lease, is_locked
from hetmm.operands.maps import address
from hetmm.operands.stores import Store, is_store, taken
from hetmm.profiles.kernels import NARROW_TYPES


class Argument:
    """An operand or a result: an ndarray, or a store that is only ever sliced."""

    __slots__ = ("array", "data", "dtype", "lease", "shape", "transposed")

    def __init__(self, value: Any, probe: bool = True) -> None:
        """Without `probe`, nothing is read from a store, and its declared type is believed."""
        if isinstance(value, Kept):
            self._hold(*value.contents())
        elif isinstance(value, Argument):
            self._hold(value.data, value.transposed, value.lease)
        else:
            self._hold(taken(value, probe), False, None)

    @classmethod
    def of(cls, data: Any, transposed: bool = False, lease: Lease | None = None) -> Argument:
        """Of data that has been taken already."""
        argument = cls.__new__(cls)
        argument._hold(data, transposed, lease)
        return argument

    def _hold(self, value: Any, transposed: bool, lease: Lease | None) -> None:
        self.data, self.transposed, self.lease = value, transposed, lease
        self.array: np.ndarray | None = value if type(value) is np.ndarray else None
        self.shape: tuple[int, ...] = tuple(value.shape)
        self.dtype: np.dtype = np.dtype(value.dtype)
        if transposed:
            self.array = None if self.array is None else value.swapaxes(-1, -2)
            self.shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])

    @property
    def T(self) -> Argument:
        return Argument.of(self.data, not self.transposed, self.lease)


class Shapes(NamedTuple):
    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    result: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.m} × {self.n} × {self.k}"


@functools.lru_cache(1024)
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


def taken_output(out: Any, name: str, read: bool = False) -> np.ndarray | Store:
    """Where to write. `gemm`'s "c" may be any memory, but NumPy refuses such an "out"."""
    sliced = is_store(out, "__setitem__")
    view = arrays.own_memory(out) if sliced or name == "c" or isinstance(out, np.ndarray) else None
    if view is not None:
        if not view.flags.writeable:
            why = " while it is kept: release it first" if is_locked(out) else ""
            raise ValueError(f"{name} is read-only{why}")
        return view
    if not sliced:
        raise TypeError(f"{name} must be an array, not {type(out).__name__}")
    if read and not is_store(out):
        raise TypeError(f"beta must be 0, since a {type(out).__name__} cannot be read")
    # A result may be write-only, so it is not probed unless it says that it is packed.
    return Store(out, probe=read or hasattr(out, "scale_factor") or hasattr(out, "add_offset"))


def padded_output(out: Any, a: tuple[int, ...], b: tuple[int, ...]) -> Any:
    """NumPy lets `out` lack the product's leading axes of length 1. This view has them."""
    shape = check_shapes(a, b, None).result
    if isinstance(out, np.ndarray) and (1,) * (len(shape) - out.ndim) + out.shape == shape:
        return np.asarray(out).reshape(shape)
    return out


def same_matrices(first: Argument, second: Argument) -> bool:
    """Whether the two are one array seen the same way, as the factors of X.T @ X are."""
    x, y = first.array, second.array
    if x is None or y is None:
        return first.data is second.data and first.transposed == second.transposed
    alike = (x.strides, x.shape, x.dtype) == (y.strides, y.shape, y.dtype)
    return alike and address(x) == address(y)


def result_dtype(
    a: np.dtype, b: np.dtype, out: np.dtype | None, asked: np.dtype | None = None
) -> np.dtype:
    """The type of the product. NumPy raises if there is none, or `out` cannot take it."""
    signature: Any = None, None, None if asked is None else type(asked)
    return np.matmul.resolve_dtypes((a, b, out), signature=signature)[2]


@functools.lru_cache(64)
def summed_in(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def narrow_name(dtype: np.dtype, summed: np.dtype) -> str | None:
    """The name of a type that a device can widen to the one that is `summed`, or narrow from it."""
    name = dtype.name
    if name not in NARROW_TYPES or name == summed.name or dtype.itemsize > summed.itemsize:
        return None
    return name if summed.kind in ("f" if "float" in name else "iu") else None


def widest_dtype(a: np.dtype, b: np.dtype, c: np.dtype) -> np.dtype:
    """The type in which `gemm` works: the widest of the three."""
    widest = np.result_type(result_dtype(a, b, c), c)
    # No integer type holds both uint64 and a signed one, and a float would lose their last bits.
    return np.dtype(np.int64) if c.kind == "i" and widest.kind == "f" else widest


def check_scalar(value: Any, name: str, dtype: np.dtype) -> Any:
    """`value` as a `dtype`, unless that would change what kind of number it is."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if not isinstance(value, (numbers.Number, np.bool_)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    number: Any = value
    if dtype.kind in "cO":
        return dtype.type(number)
    if number.imag == 0 and dtype.kind == "f":
        with np.errstate(over="ignore"):
            return dtype.type(number.real)
    if number.imag == 0 and math.isfinite(number.real) and number.real % 1 == 0:
        return np.uint64(int(number.real) % 2**64).astype(dtype)  # it wraps, as the product does
    raise TypeError(f"{name}={value!r} cannot scale a product of type {dtype}")


def wrap(result: np.ndarray, operands: tuple[Any, Any]) -> Any:
    """Give a new result the subclass that NumPy would, or make it a scalar."""
    if type(operands[0]) is type(operands[1]) is np.ndarray and result.ndim:
        return result
    wrappers = [x for x in operands if hasattr(x, "__array_wrap__")]
    if np.__version__.startswith("1."):  # where a plain array always loses
        wrappers = [x for x in wrappers if type(x) is not np.ndarray]
    winner = max(wrappers, key=_priority, default=result)
    if type(winner) is np.ndarray:
        return result if result.ndim else result[()]
    context = (np.matmul, operands, 0)
    try:
        return winner.__array_wrap__(result, context, result.ndim == 0)
    except TypeError:  # NumPy tries the older signatures too
        try:
            return winner.__array_wrap__(result, context)
        except TypeError:
            return winner.__array_wrap__(result)


def _priority(operand: Any) -> tuple[float, bool]:
    """A plain array loses a tie."""
    return getattr(operand, "__array_priority__", 0.0), type(operand) is not np.ndarray
