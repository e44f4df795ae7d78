"""Integer and Boolean products through floating-point BLAS, equal to NumPy's bit for bit.

Whole numbers up to 2**24 are exact in float32, and up to 2**53 in float64. So BLAS rounds nothing,
in whatever order it sums, while `depth * largest_left * largest_right` is no more than that. Past
it, k is cut into spans and entries into limbs, and the exact parts are added up as integers. Those
wrap as NumPy's own sums do, since both are right modulo the range of the result's type.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

_EXACT = {4: 2**24, 8: 2**53}  # by a float's bytes
_MOST_LIMBS = 3  # of 22 bits, for 64, which leaves spans of 2048

# Rough nanoseconds, which choose a method and never change an answer. From one core of an AMD EPYC,
# but with BLAS twice as fast, since it alone has threads.
_LOOP_NS, _LOOP_ENTRY_NS = 0.45, 1.0  # NumPy's loop, for a term and for an entry of the result
_STRIDED_LOOP_NS = 1.5  # for a term that is a cache line or more from the last, in a large block
_CACHED_BYTES = 1 << 20
_BLAS_NS_PER_BYTE = 0.002  # for a term, by a float's bytes
_PASS_NS_PER_BYTE = 0.12  # to convert an entry, likewise
_CALL_NS, _ITEM_NS = 15_000, 40  # for a part, and for each matrix of its stack
_SCAN_NS_PER_BYTE = 0.05
_SAMPLE_EDGE, _SAMPLE_DEPTH, _SAMPLE_NS = 12, 256, 50_000


@dataclass(frozen=True)
class _Limbs:
    """An entry is the sum of `count` signed limbs, each worth `2**bits` of the one before."""

    count: int
    bits: int
    largest: int
    """No limb's magnitude is greater."""

    @classmethod
    def cutting(cls, largest: int, count: int) -> _Limbs:
        if count == 1:
            return cls(1, 0, largest)
        bits = -(-(largest.bit_length() + 1) // count)
        return cls(count, bits, max(1 << bits - 1, (largest >> bits * (count - 1)) + 1))

    def of(self, block: np.ndarray, index: int, float_bytes: int) -> np.ndarray:
        if self.count == 1:
            return _as_floats(block, float_bytes)
        # Adding half of each lower limb's range, and taking it off after the cut, centres them.
        half = 1 << self.bits - 1
        limb = block.astype(np.int64)
        limb += sum(half << self.bits * lower for lower in range(self.count - 1))
        limb >>= self.bits * index
        if index < self.count - 1:
            limb &= 2 * half - 1
            limb -= half
        return _as_floats(limb, float_bytes)


@dataclass(frozen=True)
class _Method:
    """A product as a sum of exact parts: one for each span of k and each pair of limbs."""

    float_bytes: int
    left: _Limbs
    right: _Limbs
    result_bits: int

    @property
    def longest_span(self) -> int:
        return _EXACT[self.float_bytes] // (self.left.largest * self.right.largest)

    def pairs(self) -> list[tuple[int, int, int]]:
        """Two limbs' indices and their product's shift, for those that do not wrap away."""
        return [
            (i, j, shift)
            for i, j in itertools.product(range(self.left.count), range(self.right.count))
            if (shift := i * self.left.bits + j * self.right.bits) < self.result_bits
        ]

    def nanoseconds(self, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> float:
        depth = left.shape[2]
        spans = -(-depth // self.longest_span)
        passes = out.size * (2 * spans - 1)
        for block, limbs in ((left, self.left), (right, self.right)):
            passes += block.size * (1 if limbs.count == 1 else 3)
        work = passes * _PASS_NS_PER_BYTE + out.size * depth * _BLAS_NS_PER_BYTE
        calls = spans * (_CALL_NS + len(out) * _ITEM_NS)
        return len(self.pairs()) * (work * self.float_bytes + calls)


def multiply(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """`np.matmul(left.astype(out.dtype), right.astype(out.dtype), out)`, for 3-D blocks.

    `out` overlaps neither, and is Boolean only if both are.
    """
    if method := _quickest(left, right, out):
        if out.dtype == bool:
            np.greater(_part(method, left, right, 0, 0), 0, out=out)
        else:
            _sum_parts(method, _signed(left, out), _signed(right, out), _signed(out, out))
    else:
        np.matmul(left, right, out=out, dtype=out.dtype.type, casting="unsafe")


def _quickest(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> _Method | None:
    """None if NumPy's own loop is. The blocks are read only if they could change the choice."""
    depth, bits = left.shape[2], 8 * out.itemsize
    loop_ns = _loop_nanoseconds(left, right, out, depth)
    if loop_ns < 2 * _CALL_NS or not depth:
        return None
    best = _Method(4, _Limbs.cutting(1, 1), _Limbs.cutting(1, 1), bits)
    least_ns = best.nanoseconds(left, right, out)
    if out.dtype == bool:  # rounding never brings a sum of ones to zero, so k needs no spans
        if _SAMPLE_NS < least_ns < loop_ns:
            loop_ns = _loop_nanoseconds(left, right, out, _terms_until_true(left, right))
        return best if least_ns < loop_ns else None
    if least_ns + (left.nbytes + right.nbytes) * _SCAN_NS_PER_BYTE > loop_ns:
        return None

    a = _largest(_signed(left, out))
    b = a if _is_transpose(left, right) else _largest(_signed(right, out))
    methods = [_Method(size, _Limbs.cutting(a, 1), _Limbs.cutting(b, 1), bits) for size in _EXACT]
    if methods[-1].longest_span < depth:
        # Limbs cut for all 64 bits may be wider than needed, but more pairs wrap away.
        widest = _Limbs.cutting(2**63 - 1, _MOST_LIMBS)
        methods.append(_Method(8, widest, widest, bits))
        methods += [
            _Method(8, _Limbs.cutting(a, i), _Limbs.cutting(b, j), bits)
            for i, j in itertools.product(range(1, _MOST_LIMBS + 1), repeat=2)
        ]
    times = {each: each.nanoseconds(left, right, out) for each in methods if each.longest_span}
    best = min(times, key=times.__getitem__)
    return best if times[best] < loop_ns else None


def _loop_nanoseconds(left: np.ndarray, right: np.ndarray, out: np.ndarray, terms: float) -> float:
    """NumPy's loop sums one entry at a time, along k."""
    strided = any(
        abs(block.strides[axis]) >= 64 and block.nbytes > _CACHED_BYTES * len(block)
        for block, axis in ((left, 2), (right, 1))
    )
    return out.size * (_LOOP_ENTRY_NS + terms * (_STRIDED_LOOP_NS if strided else _LOOP_NS))


def _terms_until_true(left: np.ndarray, right: np.ndarray) -> float:
    """NumPy's Boolean loop stops at an entry's first true term. The mean, over a sample."""

    def sample(block: np.ndarray) -> np.ndarray:
        """Some rows, from all over the stack."""
        items, rows, _ = block.shape
        picks = np.arange(_SAMPLE_EDGE) * (items * rows - 1) // (_SAMPLE_EDGE - 1)
        return block[picks // rows, picks % rows, :_SAMPLE_DEPTH]

    terms = sample(left)[:, None] & sample(right.swapaxes(1, 2))
    return float(np.where(terms.any(axis=2), terms.argmax(axis=2) + 1, left.shape[2]).mean())


def _sum_parts(method: _Method, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    depth, whole = left.shape[2], np.dtype(f"i{method.float_bytes}")
    span = -(-depth // -(-depth // method.longest_span))
    for start, (i, j, shift) in itertools.product(range(0, depth, span), method.pairs()):
        step, first = slice(start, start + span), start == i == j == 0
        part = _part(method, left[:, :, step], right[:, step], i, j)
        if not first or out.itemsize < whole.itemsize:  # only a cast from integers wraps
            part = part.astype(whole)
        if shift:
            part <<= shift
        if first:
            np.copyto(out, part, casting="unsafe")
        else:
            np.add(out, part, out=out, casting="unsafe")
        del part  # before the next is made


def _part(method: _Method, left: np.ndarray, right: np.ndarray, i: int, j: int) -> np.ndarray:
    """The product of two limbs. NumPy calls syrk for an array times its own transpose."""
    a = method.left.of(left, i, method.float_bytes)
    if (method.left, i) == (method.right, j) and _is_transpose(left, right):
        b = a.swapaxes(1, 2)
    else:
        b = method.right.of(right, j, method.float_bytes)
    with np.errstate(all="ignore"):  # some BLAS leave flags raised by lanes that they discard
        return np.matmul(a, b)


def _as_floats(block: np.ndarray, float_bytes: int) -> np.ndarray:
    """Dense matrices, which lie by rows or by columns as the block does."""
    if abs(block.strides[1]) < abs(block.strides[2]):
        return block.swapaxes(1, 2).astype(f"f{float_bytes}", order="C").swapaxes(1, 2)
    return block.astype(f"f{float_bytes}", order="C")


def _signed(block: np.ndarray, out: np.ndarray) -> np.ndarray:
    """At the result's width, the same bits give the same product, and signed ones are smaller."""
    if block.dtype.kind == "u" and block.itemsize == out.itemsize:
        return block.view(block.dtype.str.replace("u", "i"))
    return block


def _largest(block: np.ndarray) -> int:
    """The greatest magnitude, or 1 if that is more."""
    return 1 if block.dtype == bool else max(1, int(block.max()), -int(block.min()))


def _is_transpose(left: np.ndarray, right: np.ndarray) -> bool:
    return (
        left.dtype == right.dtype
        and left.shape[1] == right.shape[2]
        and len(left) == len(right)
        and left.strides[1:] == right.strides[:0:-1]
        and (len(left) == 1 or left.strides[0] == right.strides[0])
        and left.ctypes.data == right.ctypes.data
    )
