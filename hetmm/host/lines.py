"""The loops that copy, convert and scan one line of a block, as LLVM's code.

Each is a C function of five int64: `(operation, source, target, size, gap)`. `size` is in the
target's bytes, and the source's next line starts `gap` bytes after this one ends. Both addresses
are aligned to their entries. The result describes the entries as the target holds them:

    floating point   high half: the greatest magnitude's bits. Low: the least `bits - 1`, unsigned.
                     Of a float64, only the upper word is seen
    integers         high half: the least b for which all lie from -2**b to 2**b - 1

They call nothing, not even the compiler's runtime, which the process may lack.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from hetmm.host import table
from hetmm.host.intrinsics import call, pointer

_VECTOR_BYTES = 64
# The hardware's prefetcher stops at each 4 KiB page; this one runs half a page ahead of the loads.
_PREFETCH_BYTES = 2048
_I1, _I8, _I16, _I32, _I64 = map(ir.IntType, (1, 8, 16, 32, 64))


def module(triple: str, features: str) -> str:
    """All of `table.LOOPS`, for a processor with these features."""
    has_halves = "+f16c" in features.split(",") or triple.startswith(("aarch64", "arm64"))
    code = ir.Module()
    code.triple = triple
    for (source, target), name in table.LOOPS.items():
        function = ir.Function(code, ir.FunctionType(_I64, [_I64] * 5), name)
        function.attributes.add("nounwind")
        _Line(ir.IRBuilder(function.append_basic_block()), source, target, has_halves).emit()
    return str(code)


class _Line:
    """Writes one loop. Entries are handled as integers, whatever their type."""

    def __init__(self, builder: Any, source: str, target: str, has_halves: bool) -> None:
        self._builder, self._names, self._has_halves = builder, (source, target), has_halves
        self._operation, self._source, self._target, self._size, self._gap = builder.function.args
        self._source_bytes, self._target_bytes = _width(source), _width(target)
        self._lanes = _VECTOR_BYTES // self._target_bytes
        self._scan = (_Magnitudes if "float" in target else _Bits)(builder, target)

    def emit(self) -> None:
        """Whole vectors fill the target's cache lines. The entries before and after follow them."""
        b, width, lanes = self._builder, _I64(self._target_bytes), _I64(self._lanes)
        count = b.udiv(self._size, width)
        head = b.udiv(b.urem(b.neg(self._target), _I64(_VECTOR_BYTES)), width)
        head = call(b, "llvm.umin.i64", _I64, head, count)
        tail = b.sub(count, b.urem(b.sub(count, head), lanes))

        with b.if_else(b.icmp_signed("==", self._operation, _I64(table.COPY))) as (copy, other):
            with copy:
                self._vectors(head, tail, table.COPY)
            with other:
                converts = self._names[0] != self._names[1]
                self._vectors(head, tail, table.CONVERT if converts else table.SCAN)
        with cgutils.for_range(b, _I64(2)) as end:
            last = b.trunc(end.index, _I1)
            self._few(b.select(last, tail, _I64(0)), b.select(last, b.sub(count, tail), head))
        b.ret(self._scan.result())

    def _vectors(self, start: Any, stop: Any, operation: int) -> None:
        b, width = self._builder, _I64(self._source_bytes)
        end = b.mul(stop, width)
        with cgutils.for_range(b, b.udiv(b.sub(stop, start), _I64(self._lanes))) as loop:
            index = b.add(start, b.mul(loop.index, _I64(self._lanes)))
            ahead = b.add(b.mul(index, width), _I64(_PREFETCH_BYTES))
            skip = b.select(b.icmp_signed("<", ahead, end), _I64(0), self._gap)
            ahead = b.add(self._source, b.add(ahead, skip))
            for offset in range(0, self._lanes * self._source_bytes, _VECTOR_BYTES):
                place = pointer(b, b.add(ahead, _I64(offset)), _I8)
                call(b, "llvm.prefetch.p0", ir.VoidType(), place, _I32(0), _I32(2), _I32(1))
            entries = self._read(index, self._lanes)
            if operation != table.SCAN:
                stored = self._write(index, entries, _VECTOR_BYTES)
                if operation == table.COPY:
                    stored.set_metadata("nontemporal", b.module.add_metadata([_I32(1)]))

    def _few(self, start: Any, count: Any) -> None:
        """Less than a vector, by powers of two."""
        b, lanes = self._builder, self._lanes
        writes = b.icmp_signed("!=", self._operation, _I64(table.SCAN))
        with b.if_then(b.icmp_signed("!=", count, _I64(0))):
            while lanes := lanes // 2:
                with b.if_then(b.icmp_signed("!=", b.and_(count, _I64(lanes)), _I64(0))):
                    index = b.add(start, b.and_(count, _I64(-2 * lanes)))
                    entries = self._read(index, lanes)
                    with b.if_then(writes):
                        self._write(index, _resized(b, entries, lanes), self._target_bytes)

    def _read(self, index: Any, lanes: int) -> Any:
        """A whole vector, converted and scanned. Past `lanes` are zeros, which no scan counts."""
        b, width = self._builder, self._source_bytes
        address = b.add(self._source, b.mul(index, _I64(width)))
        kind = ir.VectorType(ir.IntType(8 * width), lanes)
        entries = _resized(b, b.load(pointer(b, address, kind), align=width), self._lanes)
        entries = self._converted(entries)
        self._scan.add(entries)
        return entries

    def _write(self, index: Any, entries: Any, alignment: int) -> Any:
        b = self._builder
        address = b.add(self._target, b.mul(index, _I64(self._target_bytes)))
        return b.store(entries, pointer(b, address, entries.type), align=alignment)

    def _converted(self, x: Any) -> Any:
        b = self._builder
        shorts, words = _like(x, _I16), _like(x, _I32)
        halves, singles = _like(x, ir.HalfType()), _like(x, ir.FloatType())
        match self._names:
            case "bool", "bool":  # NumPy takes any byte but 0 as true
                return _lanewise(b, "umin", x, _all(x, 1))
            case "bfloat16", "float32":
                return b.shl(wide := b.zext(x, words), _all(wide, 16))
            case "float16", "float32" if self._has_halves:
                return b.bitcast(b.fpext(b.bitcast(x, halves), singles), words)
            case "float16", "float32":
                return _widened(b, b.zext(x, words))
            case "float32", "float16" if self._has_halves:
                return b.bitcast(b.fptrunc(b.bitcast(x, singles), halves), shorts)
            case "float32", "float16":
                return b.trunc(_narrowed(b, x), shorts)
        return x


class _Magnitudes:
    """Without its sign, a floating-point number sorts as its bits do."""

    def __init__(self, builder: Any, name: str) -> None:
        bits = 16 if name == "float16" else 32
        kind, mask = ir.VectorType(ir.IntType(bits), 8 * _VECTOR_BYTES // bits), 2 ** (bits - 1) - 1
        self._builder = builder
        self._mask = kind([0 if name == "float64" else mask, mask] * (kind.count // 2))
        self._least = cgutils.alloca_once_value(builder, _all(self._mask, -1))
        self._greatest = cgutils.alloca_once_value(builder, _all(self._mask, 0))

    def add(self, entries: Any) -> None:
        b = self._builder
        bits = b.and_(b.bitcast(entries, self._mask.type), self._mask)
        b.store(_lanewise(b, "umin", b.load(self._least), b.sub(bits, _all(bits, 1))), self._least)
        b.store(_lanewise(b, "umax", b.load(self._greatest), bits), self._greatest)

    def result(self) -> Any:
        b = self._builder
        least = b.zext(_reduced(b, "umin", b.load(self._least)), _I64)
        greatest = b.zext(_reduced(b, "umax", b.load(self._greatest)), _I64)
        return b.or_(b.shl(greatest, _I64(32)), least)


class _Bits:
    """The highest bit of `x ^ 2x` is where the copies of x's sign begin."""

    def __init__(self, builder: Any, name: str) -> None:
        kind = ir.VectorType(ir.IntType(8 * _width(name)), _VECTOR_BYTES // _width(name))
        self._builder, self._signed = builder, name.startswith("int")
        self._seen = cgutils.alloca_once_value(builder, kind(None))

    def add(self, entries: Any) -> None:
        b = self._builder
        bits = b.xor(entries, b.add(entries, entries)) if self._signed else entries
        b.store(b.or_(b.load(self._seen), bits), self._seen)

    def result(self) -> Any:
        b = self._builder
        seen = b.zext(_reduced(b, "or", b.load(self._seen)), _I64)
        zeros = b.ctlz(b.lshr(seen, _I64(int(self._signed))), _I1(0))
        return b.shl(b.sub(_I64(64), zeros), _I64(32))


def _widened(b: Any, x: Any) -> Any:
    """float16 to float32, both in words, as F16C does it."""
    singles = _like(x, ir.FloatType())
    size = b.and_(x, _all(x, 0x7FFF))
    moved = b.shl(size, _all(x, 13))
    tiny = b.sitofp(size, singles)
    wide = b.bitcast(b.fmul(tiny, _all(tiny, 2.0**-24)), x.type)
    for start, value in (
        (0x0400, b.add(moved, _all(x, (127 - 15) << 23))),  # normal
        (0x7C00, _all(x, 0x7F80_0000)),  # inf
        (0x7C01, b.or_(moved, _all(x, 0x7FC0_0000))),  # NaN
    ):
        wide = b.select(b.icmp_signed(">=", size, _all(x, start)), value, wide)
    return b.or_(wide, b.shl(b.xor(x, size), _all(x, 16)))


def _narrowed(b: Any, x: Any) -> Any:
    """float32 to the nearest float16, or the even one of two, both in words, as F16C does it."""
    size = b.and_(x, _all(x, 0x7FFF_FFFF))
    moved = b.lshr(size, _all(x, 13))
    # The last place of 0.5 is the least subnormal float16, so adding it rounds to those.
    tiny = b.bitcast(size, _like(x, ir.FloatType()))
    narrow = b.sub(b.bitcast(b.fadd(tiny, _all(tiny, 0.5)), x.type), _all(x, 0x3F00_0000))
    rounding = b.add(b.and_(moved, _all(x, 1)), _all(x, 0xFFF - ((127 - 15) << 23)))
    for start, value in (
        (0x3880_0000, b.lshr(b.add(size, rounding), _all(x, 13))),  # normal, from 2**-14
        (0x4780_0000, _all(x, 0x7C00)),  # inf, from 2**16
        (0x7F80_0001, b.or_(b.and_(moved, _all(x, 0x3FF)), _all(x, 0x7E00))),  # NaN
    ):
        narrow = b.select(b.icmp_signed(">=", size, _all(x, start)), value, narrow)
    return b.or_(narrow, b.lshr(b.xor(x, size), _all(x, 16)))


def _width(name: str) -> int:
    return 1 if name == "bool" else int("".join(filter(str.isdigit, name))) // 8


def _like(vector: Any, element: Any) -> Any:
    return ir.VectorType(element, vector.type.count)


def _all(vector: Any, value: float) -> Any:
    return vector.type([value] * vector.type.count)


def _resized(b: Any, vector: Any, lanes: int) -> Any:
    """Its first lanes, with zeros after them if it has too few."""
    picks = [min(lane, vector.type.count) for lane in range(lanes)]
    return b.shuffle_vector(vector, vector.type(None), ir.VectorType(_I32, lanes)(picks))


def _lanewise(b: Any, name: str, x: Any, y: Any) -> Any:
    return call(b, f"llvm.{name}.v{x.type.count}{x.type.element}", x.type, x, y)


def _reduced(b: Any, name: str, x: Any) -> Any:
    return call(b, f"llvm.vector.reduce.{name}.v{x.type.count}{x.type.element}", x.type.element, x)
