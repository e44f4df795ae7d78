"""Test matrices, their layouts in memory, and the error bounds of docs/accuracy.md."""

import numpy as np

LAYOUTS = ("C", "F", "sliced", "strided", "reversed", "swapped", "unaligned")


def gaussian(shape, dtype="float32", seed=0):
    random = np.random.default_rng(seed)
    values = random.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * random.standard_normal(shape)
    return values.astype(dtype)


def laid_out(array, layout):
    """A copy with the same values, stored in one of `LAYOUTS`."""
    shape, dtype = array.shape, array.dtype
    if layout in ("C", "F"):
        copy = np.empty(shape, dtype, layout)
    elif layout == "sliced":
        copy = np.empty([n + 3 for n in shape], dtype)[(*(slice(1, -2) for _ in shape), ...)]
    elif layout == "strided":
        copy = np.empty((*shape, 2), dtype)[..., 0]
    elif layout == "reversed":
        copy = np.empty(shape, dtype)[(*(slice(None, None, -1) for _ in shape), ...)]
    elif layout == "swapped":
        copy = np.empty(shape, dtype.newbyteorder())
    else:
        copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(dtype).reshape(shape)
    copy[...] = array
    return copy


def widened(array):
    """In a type whose own rounding errors are negligible beside the array's."""
    wider = np.longdouble if np.finfo(array.dtype).bits == 64 else np.float64
    return array.astype(np.result_type(array.dtype, wider))


def assert_within(factor, result, a, b, c=0, alpha=1, beta=0):
    """Each entry's error is at most `factor`·S. Complex types get twice that."""
    summed = np.result_type(result.dtype, np.float32)
    a, b = widened(a), widened(b)
    alpha, beta = summed.type(alpha), summed.type(beta)
    exact, magnitude = alpha * (a @ b), abs(alpha) * (abs(a) @ abs(b))
    if beta != 0:
        exact, magnitude = exact + beta * widened(c), magnitude + abs(beta * widened(c))
    bound = factor * (2 if summed.kind == "c" else 1) * np.finfo(summed).eps * magnitude
    if result.dtype == np.float16:
        bound += np.spacing(abs(result)).astype(np.float64) / 2
    error = abs(result - exact)
    assert (error <= bound).all(), f"{np.count_nonzero(~(error <= bound))} entries pass the bound"


def assert_identical(result, expected):
    """The same type, shape and values."""
    assert type(result) is type(expected)
    np.testing.assert_array_equal(result, expected, strict=True)
