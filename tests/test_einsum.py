"""`numpy.einsum` without `optimize`, and the products inside SciPy's `expm` and `sqrtm`."""

import re

import numpy as np
import pytest
import scipy.linalg as sl
from factors import forced
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import whole_numbers

import hetmm
from hetmm.accel import einsum_calls

LENGTHS = dict(zip("abcdij", (28, 19, 5, 4, 30, 27), strict=True))


@pytest.fixture(scope="module")
def s(device):
    with forced(device) as scheduler:
        yield scheduler


def kernels(acceleration):
    return int(re.search(r"Devices ran (\d+)", acceleration.summary())[1])


def operands(subscripts, dtype="float64", stack=(3,)):
    terms = subscripts.partition("->")[0].split(",")
    shapes = [(*stack * ("..." in term), *(LENGTHS[x] for x in term.strip("."))) for term in terms]
    return [whole_numbers(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def compare(s, *arguments, on_device=True, **keywords):
    expected = np.einsum(*arguments, **keywords)
    with hetmm.accelerate(s) as acceleration:
        found = np.einsum(*arguments, **keywords)
    assert on_device is None or bool(kernels(acceleration)) == on_device
    assert (type(found), found.dtype) == (type(expected), expected.dtype)
    assert found.strides == expected.strides
    assert_array_equal(found, expected)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize(
    "subscripts",
    ["ijab,abcd->ijcd", "ia,aj", "ia,ja->ji", "cia,caj->cij", "...ia,aj", "ia,ab,bj->ij"],
)
def test_a_contraction_runs_on_the_device(s, subscripts, dtype):
    compare(s, subscripts, *operands(subscripts, dtype))


@settings(max_examples=30)
@given(st.data())
def test_any_order_of_axes_gives_numpys_layout(s, data):
    left, right, result = ("".join(data.draw(st.permutations(x))) for x in ("icab", "abjc", "ijc"))
    arrays = operands(subscripts := f"{left},{right}->{result}")
    arrays = [np.asarray(x, order=data.draw(st.sampled_from("CF"))) for x in arrays]
    compare(s, subscripts, *arrays, order=data.draw(st.sampled_from("KCFA")))


@pytest.mark.parametrize("orders", ["FF", "FC"])
def test_order_a_is_fortrans_if_every_operand_is(s, orders):
    arrays = map(np.asarray, operands("cia,caj->cij"), [None] * 2, orders)
    compare(s, "cia,caj->cij", *arrays, order="A")


@pytest.mark.parametrize("subscripts", ["ijab,abcd->ijcd", "ijab,cdab->cdij", "cia,caj->cij"])
def test_the_product_itself_is_the_result(s, subscripts, monkeypatch):
    products, by_products = [], einsum_calls._by_products
    monkeypatch.setattr(
        einsum_calls, "_by_products", lambda *x: products.append(by_products(*x)) or products[-1]
    )
    with hetmm.accelerate(s):
        result = np.einsum(subscripts, *operands(subscripts))
    assert np.shares_memory(result, *products)


@settings(max_examples=150)
@given(st.data())
def test_any_subscripts_give_numpys_result(data):
    texts = [data.draw(st.text("abcD", max_size=4)) for _ in range(data.draw(st.integers(2, 3)))]
    arrays, lengths = [], {"a": 9, "b": 8, "c": 7, "D": 10}
    for i, text in enumerate(texts):
        stack = data.draw(st.sampled_from([None, (), (1,), (3,), (2, 3)]))
        narrow = data.draw(st.sampled_from("a____"))
        shape = *(stack or ()), *(1 if x == narrow else lengths[x] for x in text)
        arrays.append(np.asarray(whole_numbers(shape, "float64", i)))
        texts[i] = "..." * (stack is not None) + text
    if data.draw(st.booleans()):
        arrays[0].flat[0] = np.inf
    kept = data.draw(
        st.lists(st.sampled_from(sorted(set("".join(texts)) - {"."}) or "a"), unique=True)
    )
    subscripts = ",".join(texts) + data.draw(st.sampled_from(["", "->..." + "".join(kept)]))
    assume(contraction := einsum_calls.read((subscripts, *arrays)))
    found = einsum_calls.contracted(
        contraction._replace(is_product=True), (subscripts, *arrays), {}
    )
    if found is not None or np.isfinite(arrays[0]).all():
        expected = np.einsum(subscripts, *arrays)
        assert type(found) is type(expected)
        assert_array_equal(found, expected, strict=True)


def test_lists_of_axes(s):
    a, b = operands("ia,aj")
    compare(s, a, [0, 1], b, [1, 2])
    compare(s, a, [0, 1], b, [1, 2], [2, 0])


def test_types_are_numpys(s):
    a, b = operands("ia,aj")
    compare(s, "ia,aj", a.astype("float32"), b.astype("int32"))
    compare(s, "ia,aj", a, b, dtype="float32", casting="same_kind")
    compare(s, "ia,aj", 40 * a.astype("int8"), b.astype("int8"), on_device=None)
    compare(s, "ia,aj", a > 2, b > 2, on_device=None)


def test_out_is_filled_and_returned(s):
    a, b = operands("ia,aj", "float32")
    out = np.empty((LENGTHS["j"], LENGTHS["i"]), "float64").T
    with hetmm.accelerate(s) as acceleration:
        assert np.einsum("ia,aj", a, b, out=out) is out
    assert kernels(acceleration)
    assert_array_equal(out, a @ b)


@pytest.mark.parametrize("subscripts", ["ia,ia->i", "ia,ia->ia", "i,j", "aa->a", "ia->"])
def test_what_is_bound_by_memory_stays_with_numpy(s, subscripts):
    compare(s, subscripts, *operands(subscripts), on_device=False)


def test_infinities_come_out_where_numpy_puts_them(s):
    a, b, c = operands("ia,ab,bj")
    a[0, 0] = np.inf
    compare(s, "ia,ab,bj", a, b, c, on_device=None)


@pytest.mark.parametrize(
    ("subscripts", "keywords"),
    [
        ("ia,ja", {}),
        ("ia,aj->ik", {}),
        ("ia,ajk", {}),
        ("ia,aj", {"dtype": "float32"}),
        ("ia,aj", {"out": np.empty((3, 3))}),
        ("ia,aj", {"order": "Z"}),
        ("ia,aj", {"colour": 1}),
    ],
)
def test_errors_are_numpys(s, subscripts, keywords):
    arguments = subscripts, *operands("ia,aj")
    with pytest.raises((ValueError, TypeError)) as theirs:
        np.einsum(*arguments, **keywords)
    with hetmm.accelerate(s), pytest.raises(theirs.type, match=re.escape(str(theirs.value))):
        np.einsum(*arguments, **keywords)


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
@pytest.mark.parametrize("function", [sl.expm, sl.sqrtm])
def test_the_products_inside_scipys_matrix_functions(s, function, dtype):
    a = whole_numbers((50, 50), dtype) / 8 + 5 * np.eye(50, dtype=dtype)
    expected = function(a)
    with hetmm.accelerate(s) as acceleration:
        found = function(a)
    assert kernels(acceleration) >= 2
    assert_allclose(found, expected, rtol=0, atol=200 * np.finfo(dtype).eps * abs(expected).max())
