"""One call of `matmul` or `gemm`, from its arguments to the product that engines compute."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetmm.host.pinning import pinning_for
from hetmm.host.threads import Lock
from hetmm.operands import arguments, leases, overlap, stores
from hetmm.operands.arguments import Argument, narrow_name, summed_in
from hetmm.operands.chunks import Chunked, temporary
from hetmm.operands.maps import mapping_of
from hetmm.operands.sink import Sink
from hetmm.operands.sources import ArrayStack, Source, source_of, suits_blas
from hetmm.planning.machine import BLAS_SCRATCH_BYTES
from hetmm.planning.shapes import Problem, Side

_WORTH_A_TILE = 256 * 256  # entries: copying fewer costs less than a tile of their own
_MOST_FORMS = 256

_problems: dict[Hashable, Problem] = {}
"""By the form of a call."""


@dataclass(slots=True)
class Product:
    """`left · rightᵀ`. Both sources have k last: they are A, and the transpose of B."""

    problem: Problem
    left: Source
    right: Source
    sink: Sink
    form: Hashable = None
    """Equal for products that differ only in their data, so that one's thinking serves all."""
    fresh: np.ndarray | None = None
    """The result, if it is newly allocated and so has no pages yet."""
    turn: Lock | None = None
    """Held while a store is sliced."""
    signature: Hashable = None
    """Set if its arguments are plain matrices, for which a direct call may be prepared."""


class Call:
    """C = alpha·A·B + beta·C, checked before anything is written."""

    def __init__(
        self,
        a: Any,
        b: Any,
        c: Any,
        scalars: tuple[Any, Any] | None = None,
        empty: Callable[..., np.ndarray] = np.empty,
        scratch_bytes: int = BLAS_SCRATCH_BYTES,
        dtype: np.dtype | None = None,
    ) -> None:
        """With alpha and beta the rules are `gemm`'s. Otherwise `c` is `out`, and may be None."""
        probe = not (scalars and _is_zero(scalars[0]))
        read = scalars is not None and not _is_zero(scalars[1])
        left = Argument(a, probe)
        right = left if b is a else Argument(b, probe)
        self._alpha, self._beta, self._fresh = 1, 0, c is None and not scalars
        if not self._fresh:
            c = arguments.taken_output(c, "c" if scalars else "out", read)
        if scalars:
            self._dtype = arguments.widest_dtype(left.dtype, right.dtype, np.dtype(c.dtype))
        elif self._fresh:
            self._dtype = arguments.result_dtype(left.dtype, right.dtype, None, dtype)
        else:
            if len(c.shape) < max(len(left.shape), len(right.shape)):
                c = arguments.padded_output(c, left.shape, right.shape)
            self._dtype = arguments.result_dtype(left.dtype, right.dtype, np.dtype(c.dtype), dtype)
        self.shapes = arguments.check_shapes(
            left.shape, right.shape, None if self._fresh else tuple(c.shape)
        )
        if scalars:
            self._alpha = arguments.check_scalar(scalars[0], "alpha", summed_in(self._dtype))
            self._beta = arguments.check_scalar(scalars[1], "beta", summed_in(self._dtype))
        self.result: Any = empty(self.shapes.result, self._dtype) if self._fresh else c
        self._operands = left.data, right.data
        self.overwrote = False
        """Whether it has begun to change an operand, and so cannot be done again."""

        result = Argument.of(self.result)
        if left.array is None or right.array is None or result.array is None:
            chunked = _chunked(left, scratch_bytes)
            if left.array is None is right.array and right.data.given is left.data.given:
                right = Argument.of(chunked.data, right.transposed, right.lease)
            else:
                right = _chunked(right, scratch_bytes)
            left, result = chunked, _chunked(result, scratch_bytes)

        axes: tuple[int, ...] = ()  # those that C lacks because A or B is a vector
        if len(left.shape) == 1:
            left, axes = Argument.of(stores.with_axes(left.data, (-2,))), (-2,)
        if len(right.shape) == 1:
            right, axes = Argument.of(stores.with_axes(right.data, (-1,))), (*axes, -1)
        self._a, self._b = left, right
        self._c = Argument.of(stores.with_axes(result.data, axes)) if axes else result
        # Stores are sliced by one thread at a time. Two writes to one Zarr chunk would lose one.
        self._turn = Lock()

    def perform(self, multiply: Callable[[Product], None], precision: str) -> None:
        """Fill C. `multiply` is given a product with no empty dimension, if there is one to do."""
        c, dtype = self._c, summed_in(self._dtype)
        if 0 in c.shape:
            return
        if not self._fresh:
            leases.will_write(self.result)
        if self.shapes.k == 0 or self._alpha == 0:
            self._pour(np.broadcast_to(np.zeros((), dtype), c.shape), 1)
        elif not self._fresh and any(overlap.may_overlap(self.result, x) for x in self._operands):
            apart = temporary(c.shape, dtype, on_disk=not _in_memory(c.data))
            multiply(self._product(Argument(apart), dtype, 1, 0, precision))
            self.overwrote = True
            self._pour(apart, self._alpha)
        else:
            multiply(self._product(c, self._dtype, self._alpha, self._beta, precision))

    def _pour(self, product: np.ndarray, alpha: Any) -> None:
        batch, m, n, k, _ = self.shapes
        c = source_of(self._c, batch, self._turn, "c")
        sink = Sink(c, product.dtype, self._dtype, alpha, self._beta)
        sink.pour(Problem(m, n, k, count=math.prod(batch)).whole, ArrayStack(product, batch))

    def _product(
        self, c: Argument, rounded: np.dtype, alpha: Any, beta: Any, precision: str
    ) -> Product:
        left, right, batch, turn = self._a, self._b.T, self.shapes.batch, self._turn
        fresh = c.array if self._fresh else None
        if math.prod(batch) > 1 and (flat := _flattened(left, right, c)):
            (left, right, c), batch = flat, ()
        if c.array is not None and _by_columns(c.array):  # tiles come back by rows
            left, right, c = right, left, c.T
        sink = Sink(source_of(c, batch, turn, "c"), summed_in(rounded), rounded, alpha, beta)
        symmetric = arguments.same_matrices(left, right)
        first = source_of(left, batch, turn, "left")
        second = first if symmetric else source_of(right, batch, turn, "right")
        kept = left.lease or right.lease  # what is on the devices already changes the thinking
        squared = not (symmetric or kept) and left.shape == right.shape
        squared = squared and arguments.same_matrices(left, right.T)
        pinning = pinning_for(c.array, left.array, right.array) if sink.plain else None

        form: list[Hashable] = [symmetric, squared, pinning, sink.plain, rounded, precision]
        for each in left, right, c:
            layout = None if (x := each.array) is None else (x.strides, x.flags.aligned)
            form += each.shape, each.dtype, layout, each.lease is None
        if (problem := _problems.get(key := tuple(form))) is None:
            if len(_problems) >= _MOST_FORMS:
                _problems.clear()
            count, dtype = math.prod(batch), sink.dtype
            apart = (first.repeats and second.repeats) or any(
                _recurs(x, count) for x in (left, right)
            )
            as_they_lie = all(suits_blas(x.array, dtype) for x in (left, right, c))
            problem = _problems[key] = Problem(
                m=c.shape[-2],
                n=c.shape[-1],
                k=self.shapes.k,
                dtype=dtype.name,
                itemsize=dtype.itemsize,
                count=count,
                precision=precision,
                symmetric=symmetric,
                squared=squared,
                suits_blas=as_they_lie and sink.plain,
                blended=as_they_lie and not sink.plain,
                pinning=None if symmetric else pinning,
                stackable=count == 1 or not apart,
                left=_side(left, dtype),
                right=_side(right, dtype),
                narrow_result=narrow_name(rounded, dtype) if sink.plain else None,
            )
        return Product(problem, first, second, sink, None if kept else key, fresh, turn)


def _is_zero(scalar: Any) -> bool:
    """False for what is no number, which is refused later."""
    number = isinstance(scalar, (numbers.Number, np.bool_, np.ndarray))
    return bool(number and np.ndim(scalar) == 0 and scalar == 0)


def _chunked(argument: Argument, limit_bytes: int) -> Argument:
    if argument.array is not None:
        return argument
    return Argument.of(Chunked(argument.data, limit_bytes), argument.transposed, argument.lease)


def _flattened(
    left: Argument, right: Argument, c: Argument
) -> tuple[Argument, Argument, Argument] | None:
    """A stack times one matrix as a single product, if the stack's rows and C's line up."""
    for stack, single, result in (left, right, c), (right, left, c.T):
        lone = len(single.shape) == 2 or (single.array is not None and not _is_stack(single))
        if lone and stack.shape[:-1] == result.shape[:-1]:
            rows, target = _all_rows(stack), _all_rows(result)
            if rows and target and (matrix := _all_rows(single)):
                return rows, matrix, target
    return None


def _all_rows(stack: Argument) -> Argument | None:
    """The rows of all its matrices as one matrix, if that needs no copy."""
    if len(stack.shape) == 2:
        return stack
    if (array := stack.array) is None:
        return None
    axes = [axis for axis in zip(array.shape[:-1], array.strides, strict=False) if axis[0] > 1]
    if any(outer != n * inner for (_, outer), (n, inner) in itertools.pairwise(axes)):
        return None
    return Argument(array.reshape(-1, array.shape[-1]))


def _is_stack(operand: Argument) -> bool:
    return math.prod(operand.shape[:-2]) > 1


def _side(operand: Argument, summed: np.dtype) -> Side:
    narrow = narrow_name(operand.dtype, summed)
    return Side(_is_stack(operand), kept=operand.lease is not None, narrow=narrow)


def _recurs(operand: Argument, count: int) -> bool:
    """Whether a tile of several products would gather many copies of the same large matrices."""
    *stack, rows, columns = operand.shape
    return 1 < math.prod(stack) < count and rows * columns >= _WORTH_A_TILE


def _by_columns(array: np.ndarray) -> bool:
    return min(array.shape[-2:]) > 1 and abs(array.strides[-2]) < abs(array.strides[-1])


def _in_memory(c: Any) -> bool:
    return isinstance(c, np.ndarray) and mapping_of(c) is None
