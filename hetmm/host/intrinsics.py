"""Machine operations that numba has no words for: atomics, raw memory and streaming stores.

All of them take plain integer addresses.
"""

from __future__ import annotations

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


def _atomic(operation: str) -> Any:
    @intrinsic
    def update(_context: Any, address: Any, value: Any) -> Any:
        def emit(builder: Any, address: Any, value: Any) -> Any:
            return builder.atomic_rmw(operation, _at(builder, address, _I64), value, "seq_cst")

        return _typed(types.int64, 2, emit)

    return update


# Each of these updates an int64 and returns what it held before.
atomic_add = _atomic("add")
atomic_swap = _atomic("xchg")
atomic_min = _atomic("min")
atomic_max = _atomic("max")


@intrinsic
def atomic_load(_context: Any, address: Any) -> Any:
    def emit(builder: Any, address: Any) -> Any:
        return builder.load_atomic(_at(builder, address, _I64), "seq_cst", 8)

    return _typed(types.int64, 1, emit)


@intrinsic
def int64_pointer(_context: Any, address: Any) -> Any:
    return _typed(types.CPointer(types.int64), 1, lambda builder, value: _at(builder, value, _I64))


@intrinsic
def load_word(_context: Any, address: Any) -> Any:
    def emit(builder: Any, address: Any) -> Any:
        return builder.zext(builder.load(_at(builder, address, _I32)), _I64)

    return _typed(types.int64, 1, emit)


@intrinsic
def store_word(_context: Any, address: Any, word: Any) -> Any:
    def emit(builder: Any, address: Any, word: Any) -> None:
        builder.store(builder.trunc(word, _I32), _at(builder, address, _I32))

    return _typed(types.void, 2, emit)


@intrinsic
def touch(_context: Any, address: Any) -> Any:
    """Write to a word without changing it, even while another thread stores to it."""

    def emit(builder: Any, address: Any) -> None:
        builder.cmpxchg(_at(builder, address, _I32), _I32(0), _I32(0), "monotonic")

    return _typed(types.void, 1, emit)


@intrinsic
def finish_stores(_context: Any) -> Any:
    """Make this thread's streaming stores visible to other cores and to devices."""

    def emit(builder: Any) -> None:
        if _is_x86():
            _call(builder, "llvm.x86.sse.sfence", ir.VoidType())
        else:
            builder.fence("seq_cst")

    return _typed(types.void, 0, emit)


@intrinsic
def pause(_context: Any) -> Any:
    """Wait a fraction of a microsecond, and keep the core."""

    def emit(builder: Any) -> None:
        for _ in range(8 if _is_x86() else 0):
            _call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return _typed(types.void, 0, emit)


@intrinsic
def give_way(_context: Any, yield_function: Any) -> Any:
    """Let any thread that shares this core run.

    That thread may hold the very piece being waited for, and a time slice lasts milliseconds.
    """

    def emit(builder: Any, yield_function: Any) -> None:
        builder.call(_at(builder, yield_function, ir.FunctionType(_I32, [])), [])

    return _typed(types.void, 1, emit)


@intrinsic
def cycles(_context: Any) -> Any:
    """A clock of about 2 GHz. Only x86 lets every program read one: elsewhere it stands at 0."""

    def emit(builder: Any) -> Any:
        return _call(builder, "llvm.readcyclecounter", _I64) if _is_x86() else _I64(0)

    return _typed(types.int64, 0, emit)


@intrinsic
def call_with_lock(_context: Any, function: Any, lock: Any) -> Any:
    """Call `PyThread_acquire_lock` (waiting) or `PyThread_release_lock`. Neither needs the GIL."""

    def emit(builder: Any, function: Any, lock: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_I64, _I32])
        builder.call(_at(builder, function, kind), [lock, _I32(1)])

    return _typed(types.void, 2, emit)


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
