"""Machine operations that numba has no words for: atomics, raw memory and calls by address.

All of them take plain integer addresses.
"""

from __future__ import annotations

import functools
import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hetmm.host import table

_I8, _I32, _I64 = map(ir.IntType, (8, 32, 64))


def _typed(result: Any, arguments: int, emit: Callable[..., Any]) -> tuple[Any, Any]:
    """What `intrinsic` expects, for `emit(builder, *values)` over int64 arguments."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        value = emit(builder, *values)
        return context.get_dummy_value() if result is types.void else value

    return result(*[types.int64] * arguments), generate


def pointer(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _operation(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes an intrinsic of `emit(builder, *values)`. Its callers give only the values."""

    def define(emit: Callable[..., Any]) -> Any:
        @functools.wraps(emit)  # numba reads the signature, less its first parameter
        def typed(_context: Any, *arguments: Any) -> Any:
            return _typed(result, len(arguments), emit)

        return intrinsic(typed)

    return define


def _atomic(operation: str) -> Any:
    @_operation(types.int64)
    def update(builder: Any, address: Any, value: Any) -> Any:
        return builder.atomic_rmw(operation, pointer(builder, address, _I64), value, "seq_cst")

    return update


# Each of these updates an int64 and returns what it held before.
atomic_add = _atomic("add")
atomic_swap = _atomic("xchg")
atomic_min = _atomic("min")
atomic_max = _atomic("max")


@_operation(types.int64)
def atomic_load(builder: Any, address: Any) -> Any:
    return builder.load_atomic(pointer(builder, address, _I64), "seq_cst", 8)


@_operation(types.CPointer(types.int64))
def int64_pointer(builder: Any, address: Any) -> Any:
    return pointer(builder, address, _I64)


@_operation(types.CPointer(types.float32))
def float32_pointer(builder: Any, address: Any) -> Any:
    return pointer(builder, address, ir.FloatType())


@_operation(types.CPointer(types.float64))
def float64_pointer(builder: Any, address: Any) -> Any:
    return pointer(builder, address, ir.DoubleType())


@_operation(types.void)
def touch(builder: Any, address: Any) -> None:
    """Write to a byte without changing it, even while another thread stores to it."""
    builder.cmpxchg(pointer(builder, address, _I8), _I8(0), _I8(0), "monotonic")


@_operation(types.void)
def transpose(builder: Any, target: Any, pitch: Any, source: Any, step: Any, size: Any) -> None:
    """A square of `table.SQUARE` lines, of entries of any of `table.TRANSPOSED_BYTES`."""
    edge, half = table.SQUARE, table.SQUARE // 2
    zipped = [lane // 2 + edge * (lane % 2) for lane in range(2 * edge)]
    masks = [ir.VectorType(_I32, edge)(x) for x in (zipped[:edge], zipped[edge:])]

    def places(first: Any, gap: Any, kind: Any) -> list[Any]:
        offsets = (builder.mul(gap, _I64(line)) for line in range(edge))
        return [pointer(builder, builder.add(first, offset), kind) for offset in offsets]

    for size_bytes in table.TRANSPOSED_BYTES:
        with builder.if_then(builder.icmp_signed("==", size, _I64(size_bytes))):
            kind = ir.VectorType(ir.IntType(8 * size_bytes), edge)
            lines = [builder.load(place, align=1) for place in places(source, step, kind)]
            for _ in range(half.bit_length()):  # so many perfect shuffles make a transposition
                pairs = zip(lines[:half], lines[half:], strict=True)
                lines = [builder.shuffle_vector(x, y, mask) for x, y in pairs for mask in masks]
            for line, place in zip(lines, places(target, pitch, kind), strict=True):
                builder.store(line, place, align=1)


@_operation(types.void)
def finish_stores(builder: Any) -> None:
    """Make this thread's streaming stores visible to other cores and to devices."""
    if _is_x86():
        call(builder, "llvm.x86.sse.sfence", ir.VoidType())
    else:
        builder.fence("seq_cst")


@_operation(types.void)
def pause(builder: Any) -> None:
    """Wait a fraction of a microsecond, and keep the core."""
    for _ in range(8 if _is_x86() else 0):
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@_operation(types.void)
def give_way(builder: Any, yield_function: Any) -> None:
    """Let any thread that shares this core run.

    That thread may hold the very piece being waited for, and a time slice lasts milliseconds.
    """
    builder.call(pointer(builder, yield_function, ir.FunctionType(_I32, [])), [])


@_operation(types.int64)
def cycles(builder: Any) -> Any:
    """A clock of about 2 GHz. Only x86 lets every program read one: elsewhere it stands at 0."""
    return call(builder, "llvm.readcyclecounter", _I64) if _is_x86() else _I64(0)


@_operation(types.void)
def call_with_lock(builder: Any, function: Any, lock: Any) -> None:
    """Call `PyThread_acquire_lock` (waiting) or `PyThread_release_lock`. Neither needs the GIL."""
    kind = ir.FunctionType(ir.VoidType(), [_I64, _I32])
    builder.call(pointer(builder, function, kind), [lock, _I32(1)])


@_operation(types.int64)
def run_line(
    builder: Any, loop: Any, operation: Any, source: Any, target: Any, size: Any, gap: Any
) -> Any:
    """Call one of the loops of `lines`."""
    kind = ir.FunctionType(_I64, [_I64] * 5)
    return builder.call(pointer(builder, loop, kind), [operation, source, target, size, gap])


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")
