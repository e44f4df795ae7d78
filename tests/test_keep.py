"""`Scheduler.keep`: an operand whose blocks stay on the devices between calls."""

import numpy as np
import pytest
from numerics import assert_identical, gaussian
from routes import DEVICE_ROUTES, route_fixture, total
from support import Fragile, launches, needed, whole_numbers

import hetmm

route = route_fixture(DEVICE_ROUTES)

A = whole_numbers((300, 200))


def uploaded(scheduler):
    return total(scheduler, "bytes_to_device")


@pytest.mark.parametrize("options", [{}, {"memory_limit": 4 << 20}, {"recursion_point": 160}])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("side", ["left", "right"])
def test_later_calls_upload_only_the_other_operand(route, side, transposed, options):
    scheduler = route.scheduler(**options)
    kept = scheduler.keep(A)
    operand, a = (kept.T, A.T) if transposed else (kept, A)
    assert (operand.shape, operand.dtype) == (a.shape, a.dtype)
    for call, width in enumerate((16, 16, 1, 150)):
        if side == "left":
            b = whole_numbers((a.shape[1], width), seed=call)
            assert_identical(scheduler.matmul(operand, b), a @ b)
        else:
            b = whole_numbers((width, a.shape[0]), seed=call)
            assert_identical(scheduler.matmul(b, operand), b @ a)
        route.assert_ran_fast(scheduler, "float32")
        assert uploaded(scheduler) == b.nbytes + (0 if call else a.nbytes)


def test_it_stays_through_other_kinds_of_call(route):
    scheduler = route.scheduler()
    kept, b = scheduler.keep(A), whole_numbers((200, 9), seed=1)
    scheduler.matmul(kept, b)
    scheduler.matmul(b.T, b)
    c = np.ones((300, 9), "float32", order="F")
    assert np.array_equal(scheduler.gemm(kept, b, c, alpha=2, beta=1), 2 * A @ b + 1)
    assert uploaded(scheduler) == b.nbytes
    for other in b[:, 0], np.stack([b, -b]):
        assert_identical(scheduler.matmul(kept, other), A @ other)
        assert uploaded(scheduler) == other.nbytes


def test_both_operands_may_be_kept(route):
    scheduler, b = route.scheduler(), whole_numbers((200, 50), seed=1)
    left, right = scheduler.keep(A), scheduler.keep(b)
    for expected_bytes in A.nbytes + b.nbytes, 0:
        assert_identical(scheduler.matmul(left, right), A @ b)
        assert uploaded(scheduler) == expected_bytes


def test_its_blocks_are_never_mistaken_for_others(route):
    scheduler = route.scheduler()
    a, b = whole_numbers((2, 40, 40))
    kept, other = scheduler.keep(a), scheduler.keep(b)
    for dtype in "float32", "float64", "complex64", "float16":
        x = whole_numbers((40, 40), dtype, seed=1)
        for operand, values in (kept, a), (kept.T, a.T), (other, b), (kept.T.T, a):
            assert_identical(scheduler.matmul(operand, x), values @ x)
    assert_identical(scheduler.matmul(kept, kept), a @ a)


def test_its_gram_matrix_is_symmetric(route):
    scheduler = route.scheduler()
    kept = scheduler.keep(gaussian((90, 70)))
    for _ in range(2):
        c = scheduler.matmul(kept.T, kept)
        assert np.array_equal(c, c.T)
    assert uploaded(scheduler) == 0


def test_two_engines_each_keep_their_share(route):
    scheduler = route.scheduler(2, memory_limit=4 << 20, deterministic=True)
    a, b = whole_numbers((1000, 200)), whole_numbers((200, 8), seed=1)
    kept = scheduler.keep(a)
    for _ in range(2):
        assert_identical(scheduler.matmul(kept, b), a @ b)
    assert [engine.bytes_to_device for engine in scheduler.report.engines] == [b.nbytes] * 2


def test_as_much_stays_as_the_memory_limit_allows(route):
    limit = 2 << 20
    scheduler = route.scheduler(memory_limit=limit)
    a, b = whole_numbers((1200, 600)), whole_numbers((600, 8), seed=1)
    assert a.nbytes > limit
    kept, uploads = scheduler.keep(a), []
    for _ in range(3):
        assert_identical(scheduler.matmul(kept, b), a @ b)
        assert total(scheduler, "peak_bytes") <= limit
        uploads.append(uploaded(scheduler))
    assert max(uploads[1:]) < uploads[0]


@pytest.mark.parametrize("how", ["release", "with", "drop"])
def test_its_memory_is_given_back(route, how):
    scheduler, a, b = route.scheduler(), A.copy(), whole_numbers((200, 4), seed=1)
    scheduler.matmul(b.T, b)
    peak_bytes = total(scheduler, "peak_bytes")
    kept = scheduler.keep(a)
    scheduler.matmul(kept, b)
    if how == "release":
        kept.release()
    elif how == "with":
        with kept:
            pass
    else:
        del kept
    scheduler.matmul(b.T, b)
    assert total(scheduler, "peak_bytes") == peak_bytes
    a += 1
    assert_identical(scheduler.matmul(scheduler.keep(a), b), a @ b)


def test_it_survives_close_and_suits_any_scheduler(route):
    scheduler, b = route.scheduler(), whole_numbers((200, 4), seed=1)
    kept = scheduler.keep(A)
    scheduler.matmul(kept, b)
    scheduler.close()
    for each in scheduler, route.scheduler(), hetmm.Scheduler([]):
        assert_identical(each.matmul(kept, b), A @ b)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_its_own_products_run_on_the_scheduler_that_kept_it(device, dtype):
    a, x, y = (whole_numbers(shape, dtype, seed=2) for shape in ((30, 20), (20, 5), (30, 5)))
    stack, adjoint = np.stack([x, -x]), a.conj().T
    with hetmm.Scheduler([device], use_cpu=False) as scheduler, scheduler.keep(a) as kept:
        assert kept.ndim == kept.T.ndim == 2
        for product, expected in [
            (lambda: kept @ x, a @ x),
            (lambda: kept.T @ y, a.T @ y),
            (lambda: y.T @ kept, y.T @ a),
            (lambda: y[:, 0] @ kept, y[:, 0] @ a),
            (lambda: x.T.tolist() @ kept.T, x.T.tolist() @ a.T),
            (lambda: kept.T @ kept, a.T @ a),
            (lambda: kept.dot(x), a.dot(x)),
            (lambda: kept.dot(stack), a.dot(stack)),
            (lambda: kept.matvec(x[:, 0]), a @ x[:, 0]),
            (lambda: kept.matvec(x[:, :1]), a @ x[:, :1]),
            (lambda: kept.matmat(x), a @ x),
            (lambda: kept.rmatvec(y[:, 0]), adjoint @ y[:, 0]),
            (lambda: kept.rmatmat(y), adjoint @ y),
            (lambda: kept.T.rmatmat(x), a.conj() @ x),
        ]:
            scheduler.matmul(np.ones((0, 1)), np.ones((1, 1)))
            assert not launches(scheduler)
            assert_identical(product(), expected)
            assert launches(scheduler)


def test_the_modules_keep_uses_the_default_scheduler(device):
    scheduler, b = hetmm.configure(devices=[device], use_cpu=False), whole_numbers((200, 4))
    kept = hetmm.keep(A)
    for expected_bytes in A.nbytes + b.nbytes, b.nbytes:
        assert_identical(kept @ b, A @ b)
        assert uploaded(scheduler) == expected_bytes


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("solver", ["svds", "eigsh", "cg"])
def test_scipys_solvers_upload_it_once_for_each_direction(device, solver, dtype):
    class Counting(hetmm.Scheduler):
        def matmul(self, a, b):
            product = super().matmul(a, b)
            assert launches(self)
            uploads.append(uploaded(self))
            return product

    linalg, uploads = needed("scipy.sparse.linalg"), []
    a = whole_numbers((90, 60), dtype)
    a = a if solver == "svds" else a.conj().T @ a + 100 * np.eye(60)
    with Counting([device], use_cpu=False) as scheduler, scheduler.keep(a) as kept:
        if solver == "svds":
            u, values, vh = linalg.svds(kept, k=2)
            np.testing.assert_allclose(sorted(values), np.linalg.svd(a)[1][1::-1])
            np.testing.assert_allclose(a @ vh.conj().T, u * values, atol=1e-8)
        elif solver == "eigsh":
            values = linalg.eigsh(kept, k=2)[0]
            np.testing.assert_allclose(sorted(values), np.linalg.eigvalsh(a)[-2:])
        else:
            np.testing.assert_allclose(a @ linalg.cg(kept, np.ones(60, dtype))[0], 1, atol=1e-3)
    large = [each for each in uploads if each > a.nbytes / 4]
    assert len(uploads) > 10
    assert len(large) == (2 if solver == "svds" else 1)
    assert max(large) < 1.1 * a.nbytes


@pytest.mark.parametrize("stored", [False, True])
def test_libraries_that_know_only_arrays_see_its_matrix(stored):
    pandas = needed("pandas")
    kept, x = hetmm.Scheduler([]).keep(Fragile(A) if stored else A), whole_numbers((5, 200))
    table = pandas.DataFrame(x, index=list("vwxyz"))
    assert (table @ kept.T).equals(table @ A.T)
    assert_identical(table.loc["v"] @ kept.T, x[0] @ A.T)
    assert_identical(np.dot(x, kept.T), x @ A.T)
    assert_identical(np.asarray(kept, "float64"), A.astype("float64"))


def test_its_matrix_cannot_be_changed_through_it():
    a = A.copy()
    with hetmm.Scheduler([]).keep(a) as kept:
        assert np.shares_memory(np.asarray(kept), a)
        with pytest.raises(ValueError, match="read-only"):
            np.asarray(kept)[0] = 7
        np.array(kept)[0] = 7
        assert_identical(a, A)
    assert a.flags.writeable
    with pytest.raises(ValueError, match="released"):
        np.asarray(kept)


def test_numpys_ufuncs_refuse_it():
    kept, x = hetmm.Scheduler([]).keep(np.eye(3)), np.ones((3, 3))
    with pytest.raises(TypeError):
        np.matmul(kept, x)
    with pytest.raises(TypeError):
        x @= kept


def test_errors():
    scheduler = hetmm.Scheduler([])
    kept = scheduler.keep(A)
    for value in np.ones(3), np.ones((2, 3, 3)), 1.0:
        with pytest.raises(ValueError, match="only a matrix"):
            scheduler.keep(value)
    with pytest.raises(ValueError, match="already kept"):
        scheduler.keep(kept.T)
    with pytest.raises(TypeError, match="MaskedArray has its own product"):
        scheduler.keep(np.ma.array(A))
    with pytest.raises(ValueError, match="inner dimension"):
        scheduler.matmul(kept, kept)
    kept.T.release()
    kept.release()
    for operand in kept, kept.T:
        with pytest.raises(ValueError, match="released"):
            scheduler.matmul(operand, operand.T)
