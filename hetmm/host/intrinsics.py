"""Machine operations that numba has no words for: atomics, raw memory and streaming stores.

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

VECTOR_BYTES = 64
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_WORDS = ir.VectorType(_I32, VECTOR_BYTES // 4)
_BYTE_POINTER = ir.IntType(8).as_pointer()

# The hardware's prefetcher stops at each 4 KiB page; this one runs half a page ahead of the loads.
_PREFETCH_BYTES = 2048


def _typed(result: Any, arguments: int, emit: Callable[..., Any]) -> tuple[Any, Any]:
    """What `intrinsic` expects, for `emit(builder, *values)` over int64 arguments."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        value = emit(builder, *values)
        if result is types.void:
            return context.get_dummy_value()
        return context.make_tuple(builder, result, value) if isinstance(value, list) else value

    return result(*[types.int64] * arguments), generate


def _at(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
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
        return builder.atomic_rmw(operation, _at(builder, address, _I64), value, "seq_cst")

    return update


# Each of these updates an int64 and returns what it held before.
atomic_add = _atomic("add")
atomic_swap = _atomic("xchg")
atomic_min = _atomic("min")
atomic_max = _atomic("max")


@_operation(types.int64)
def atomic_load(builder: Any, address: Any) -> Any:
    return builder.load_atomic(_at(builder, address, _I64), "seq_cst", 8)


@_operation(types.CPointer(types.int64))
def int64_pointer(builder: Any, address: Any) -> Any:
    return _at(builder, address, _I64)


@_operation(types.int64)
def load_word(builder: Any, address: Any) -> Any:
    return builder.zext(builder.load(_at(builder, address, _I32)), _I64)


@_operation(types.void)
def store_word(builder: Any, address: Any, word: Any) -> None:
    builder.store(builder.trunc(word, _I32), _at(builder, address, _I32))


@_operation(types.void)
def touch(builder: Any, address: Any) -> None:
    """Write to a word without changing it, even while another thread stores to it."""
    builder.cmpxchg(_at(builder, address, _I32), _I32(0), _I32(0), "monotonic")


@_operation(types.void)
def finish_stores(builder: Any) -> None:
    """Make this thread's streaming stores visible to other cores and to devices."""
    if _is_x86():
        _call(builder, "llvm.x86.sse.sfence", ir.VoidType())
    else:
        builder.fence("seq_cst")


@_operation(types.void)
def pause(builder: Any) -> None:
    """Wait a fraction of a microsecond, and keep the core."""
    for _ in range(8 if _is_x86() else 0):
        _call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@_operation(types.void)
def give_way(builder: Any, yield_function: Any) -> None:
    """Let any thread that shares this core run.

    That thread may hold the very piece being waited for, and a time slice lasts milliseconds.
    """
    builder.call(_at(builder, yield_function, ir.FunctionType(_I32, [])), [])


@_operation(types.int64)
def cycles(builder: Any) -> Any:
    """A clock of about 2 GHz. Only x86 lets every program read one: elsewhere it stands at 0."""
    return _call(builder, "llvm.readcyclecounter", _I64) if _is_x86() else _I64(0)


@_operation(types.void)
def call_with_lock(builder: Any, function: Any, lock: Any) -> None:
    """Call `PyThread_acquire_lock` (waiting) or `PyThread_release_lock`. Neither needs the GIL."""
    kind = ir.FunctionType(ir.VoidType(), [_I64, _I32])
    builder.call(_at(builder, function, kind), [lock, _I32(1)])


def _vector_loop(*, store: bool) -> Any:
    """A pass over whole vectors that returns the least `(word & mask) - 1`, unsigned, and the
    greatest `word & mask`. With `store` it also streams them to an aligned target, past the cache.
    The source's next line starts `gap` bytes after this one ends.
    """

    def emit(builder: Any, source: Any, target: Any, count: Any, mask: Any, gap: Any) -> list[Any]:
        size = builder.mul(count, _I64(VECTOR_BYTES))
        pairs = ir.VectorType(_I64, VECTOR_BYTES // 8)(None)
        for lane in range(VECTOR_BYTES // 8):
            pairs = builder.insert_element(pairs, mask, _I32(lane))
        masks, ones = builder.bitcast(pairs, _WORDS), _WORDS([1] * _WORDS.count)
        least = cgutils.alloca_once_value(builder, _WORDS([-1] * _WORDS.count))
        greatest = cgutils.alloca_once_value(builder, _WORDS([0] * _WORDS.count))
        with cgutils.for_range(builder, count) as loop:
            offset = builder.mul(loop.index, _I64(VECTOR_BYTES))
            address = builder.add(source, offset)
            ahead = builder.add(offset, _I64(_PREFETCH_BYTES))
            skip = builder.select(builder.icmp_signed("<", ahead, size), _I64(0), gap)
            ahead = builder.inttoptr(builder.add(source, builder.add(ahead, skip)), _BYTE_POINTER)
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), ahead, _I32(0), _I32(2), _I32(1))
            words = builder.load(_at(builder, address, _WORDS), align=4)
            if store:
                place = _at(builder, builder.add(target, offset), _WORDS)
                stored = builder.store(words, place, align=VECTOR_BYTES)
                stored.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))
            words = builder.and_(words, masks)
            for name, kept, new in (
                ("umin", least, builder.sub(words, ones)),
                ("umax", greatest, words),
            ):
                best = _call(builder, f"llvm.{name}.v16i32", _WORDS, builder.load(kept), new)
                builder.store(best, kept)
        return [
            builder.zext(
                _call(builder, f"llvm.vector.reduce.{name}.v16i32", _I32, builder.load(kept)), _I64
            )
            for name, kept in (("umin", least), ("umax", greatest))
        ]

    @intrinsic
    def loop(_context: Any, source: Any, target: Any, count: Any, mask: Any, gap: Any) -> Any:
        return _typed(types.UniTuple(types.int64, 2), 5, emit)

    return loop


stream_vectors = _vector_loop(store=True)
scan_vectors = _vector_loop(store=False)


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")
