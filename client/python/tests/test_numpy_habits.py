"""A `RemoteArray` does what a NumPy array would, or refuses."""

import collections
import copy
import operator
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import linalg

import gemmd
from gemmd._graph import downloads


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    assert_array_equal(actual, expected, strict=True)


def test_a_comparison_stays_on_the_server_and_has_numpys_truth(gpu):
    x = gpu.put([1, 3])
    assert_same((x == 3).numpy(), np.array([False, True]))
    assert (bool(x[1] == 3), bool((x == 3).all()), operator.eq(x, None)) == (True, False, False)
    assert (gpu.put(np.uint8([0, 255])) > -1).all()
    assert gpu.put(np.float16(0.1)) == 0.1
    with pytest.raises(ValueError, match="ambiguous"):
        bool(x == 3)


def test_one_element_is_a_number(gpu):
    x = gpu.put([[1, 5], [2, 3]])
    assert (x.item(1), x.item(1, 0), x.max().item(), int(x.sum())) == (5, 2, 5, 11)
    assert ("abc"[x.argmax()], f"{x.mean():.1f}", x.tolist()) == ("b", "2.8", [[1, 5], [2, 3]])
    with pytest.raises(ValueError, match="not one number"):
        x.item()


def test_membership_and_hashing(gpu):
    x = gpu.put([[1, 2], [3, 4]])
    assert (3 in x, 5 in x) == (True, False)
    assert {x: "kept"}[x] == "kept"
    with pytest.raises(TypeError, match="no elements yet"):
        bool(gpu.program().add(x, 1)[0, 0] == 3)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, gemmd.RemoteArray.copy])
def test_a_copy_has_its_own_elements(gpu, ints, duplicate):
    local = ints(2, 32)
    x, quantized = gpu.put(local), gpu.quantize(local, "mxfp8", keep=True)
    y = duplicate(x.T)
    assert_array_equal(y, local.T)
    y *= 0
    assert_array_equal(x, local)
    z = duplicate(quantized)
    gpu.delete(quantized)
    assert z.quantized
    assert_array_equal(z, local)


def multiply_a_view(x, put):
    view = x[1:3]
    view @= put(np.arange(16.0).reshape(4, 4))


def shift_and_add(x, put):
    x[1:] = x[:-1]
    x[:, 1:] += x[:, :-1]
    x -= x[0]


@pytest.mark.parametrize("update", [multiply_a_view, shift_and_add])
def test_updates_in_place_reach_the_parent(gpu, update):
    local = np.arange(16.0).reshape(4, 4)
    remote = gpu.put(local)
    update(local, np.asarray)
    update(remote, gpu.put)
    assert_array_equal(remote, local)


def test_a_product_in_place_must_fit(gpu):
    x = gpu.zeros((2, 2), np.int32)
    with pytest.raises(ValueError, match=r"shape \(2, 1\)"):
        x @= np.ones((2, 1), np.int32)
    with pytest.raises(TypeError, match="float64"):
        x @= np.ones((2, 2))


@pytest.mark.parametrize(
    ("target", "source"),
    [((3, 4), (4,)), ((3, 4), (3, 1)), ((3, 4), ()), ((4,), (1, 4)), ((2, 3, 4), (4,)), ((4,), ())],
)
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_assignment_broadcasts(gpu, normal, target, source, dtype):
    local, values = np.zeros(target, dtype), np.asarray(normal(*source) * 100)
    values.flat[0] = -0.0
    local[...] = values
    for form in (gpu.put, np.asarray):
        remote = gpu.put(np.ones(target, dtype))
        remote[...] = form(values)
        assert remote.numpy().tobytes() == local.tobytes()
        with pytest.raises(ValueError, match=r"\(2, 5\)"):
            remote[...] = form(np.ones((2, 5)))


class WithUnits(np.ndarray):
    def __array_ufunc__(self, *arguments, **settings):
        return NotImplemented


class Sparse:
    def toarray(self):
        return np.ones((3, 3))


@pytest.mark.parametrize(
    ("operand", "name"),
    [
        (np.ma.array([1, 9999, 3], mask=[0, 1, 0]), "MaskedArray"),
        ([[np.ma.array([1, 9999, 3], mask=[0, 1, 0])]], "MaskedArray"),
        (np.ones(3).view(WithUnits), "WithUnits"),
        (Sparse(), "Sparse.*toarray"),
    ],
)
def test_an_array_that_is_more_than_its_elements_is_refused_by_name(gpu, operand, name):
    x = gpu.zeros(3)
    for use in (gpu.put, x.__rmatmul__, x.__iadd__, lambda one: x.__setitem__(..., one)):
        with pytest.raises(TypeError, match=name):
            use(operand)


def test_a_mask_is_not_dropped_by_an_operator_or_a_destination(gpu):
    masked = np.ma.array([1.0, 2.0], mask=[0, 1])
    assert (masked * gpu.zeros(2)).tolist() == [0, None]
    with pytest.raises(TypeError, match="MaskedArray"):
        gpu.add([1.0, 1.0], 1, out=masked)


def test_a_memory_map_is_a_plain_array(gpu, tmp_path):
    mapped = np.memmap(tmp_path / "file", np.float32, "w+", shape=2)
    mapped[:] = 2
    assert gpu.matmul(mapped, mapped) == 8


@pytest.mark.parametrize(
    ("function", "left", "right"),
    [
        (np.dot, (3, 4), (4, 5)),
        (np.dot, (4,), (4,)),
        (np.dot, (2, 3, 4), (4, 5)),
        (np.inner, (3, 4), (5, 4)),
        (np.vdot, (4,), (4,)),
        (np.outer, (3,), (4,)),
        (np.linalg.matmul, (2, 3, 4), (2, 4, 5)),
        (lambda a, b: np.tensordot(a, b, 1), (3, 4), (4,)),
        (lambda a, b: np.tensordot(a, b, 0), (3,), (4,)),
        (lambda a, b: np.tensordot(a, b, axes=([0], [-1])), (4, 3), (5, 4)),
        (lambda a, b: np.einsum("ij,kj->ki", a, b), (3, 4), (5, 4)),
        (lambda a, b: np.einsum("ki, ij", a, b, optimize=True), (3, 4), (4, 5)),
        (lambda a, b: np.einsum("i,ij->j", a, b), (3,), (3, 4)),
        (lambda a, b: np.einsum("j,i", a, b), (3,), (4,)),
    ],
)
def test_numpys_products_run_on_the_server(proxy, ints, function, left, right):
    a, b = ints(*left) + 1j * ints(*left), ints(*right)
    with gemmd.connect(proxy.address) as gpu:
        x, y = gpu.put(a), gpu.put(b)
        for operands in ((x, y), (a, y), (x, b)):
            proxy.calls.clear()
            assert_array_equal(function(*operands), function(a, b), strict=True)
            assert set(proxy.calls) <= {"Gemm", "GemmStridedBatched"}
        assert isinstance(function(x, y), np.ndarray | np.generic)
        program = gpu.program()
        assert_array_equal(program.run(function(x, program.convert(y))), function(a, b))


@pytest.mark.parametrize(
    "function",
    [
        np.sort,
        np.diagonal,
        np.arctan,
        lambda x: x.max(initial=9),
        lambda x: np.concatenate(collections.deque([x, x])),
        lambda x: np.dot(x, x, out=np.empty((3, 3), np.float32)),
        lambda x: np.einsum("ii,ij->j", x, x),
        lambda x: np.linalg.norm(x, 2),
        lambda x: np.median(x) + np.shape(x)[0] + np.zeros_like(x),
    ],
)
def test_other_functions_download_an_array_once(proxy, ints, function):
    local = ints(3, 3)
    with gemmd.connect(proxy.address) as gpu:
        assert_same(function(gpu.put(local)), function(local))
        assert proxy.calls["Execute"] == 1


def test_a_mask_on_the_server_can_be_a_ufuncs_where(gpu):
    assert np.sum([1, 2, 4], where=gpu.put([True, False, True])) == 5


def test_a_write_reaches_the_server_or_is_refused(gpu, ints):
    a = ints(3, 3)
    result = np.subtract(a, np.matmul(gpu.put(a), a))
    assert_same(result.numpy(), a - a @ a)
    for ufunc in (np.add, np.hypot):
        assert ufunc(a, a[0], out=result) is result
        assert_same(result.numpy(), ufunc(a, a[0]))
    for writes_a_copy in (
        lambda: np.copyto(result, a),
        lambda: np.fill_diagonal(result, 0),
        lambda: np.dot(a, a, out=result),
        lambda: np.add.at(result, 0, 1),
    ):
        with pytest.raises(TypeError, match="on the server"):
            writes_a_copy()
    with pytest.raises(OverflowError):
        gpu.zeros(1, np.int8)[0] = 300
    with pytest.raises(ValueError, match="broadcast view"):
        result[0].broadcast_to((3, 3))[...] = a
    with pytest.raises(TypeError, match="cannot be changed"):
        gpu.program().convert(result)[0] = 1


def test_an_older_server_gets_no_view_and_numpy_still_works(gpu, ints):
    a = ints(4, 4)
    x = gpu.put(a)
    gpu._session.fleet.limits.max_tenant_programs = 0  # As release 0.1.0 leaves it.
    for needs_more in (lambda: gpu.add(x[::2], 1), lambda: gpu.add(a[:2], 1, out=x[::2])):
        with pytest.raises(gemmd.Error, match=r"0\.2\.0"):
            needs_more()
    assert_same(np.mean(x), np.mean(a))
    assert_same((-x.T).numpy(), -a.T)
    assert_same((gpu.put(a.reshape(2, 2, 4)) @ x[0]).numpy(), a.reshape(2, 2, 4) @ a[0])


def test_scipys_solvers_take_an_array_as_it_is(gpu, normal, monkeypatch):
    tall = normal(30, 12).astype(float)
    square, b = tall.T @ tall, np.arange(12.0)
    remote = gpu.put(square)
    monkeypatch.delattr(gemmd.RemoteArray, "numpy")
    assert_allclose(linalg.cg(remote, b, rtol=1e-10)[0], np.linalg.solve(square, b), atol=1e-7)
    assert_allclose(linalg.eigsh(remote, 2)[0], np.linalg.eigvalsh(square)[-2:])
    for matrix in (tall, tall.T, tall + 1j * tall[::-1]):
        u, s, vh = linalg.svds(gpu.put(matrix), 2)
        assert_allclose(np.sort(s), np.linalg.svd(matrix)[1][1::-1])
        assert_allclose(matrix @ vh.conj().T, u * s, atol=1e-7)


def test_a_large_download_warns_once_and_names_its_cause(gpu, monkeypatch):
    monkeypatch.setattr(downloads, "_warned_of", set())
    large = gpu.zeros(1 << 19)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            np.asarray(large), np.mean(large), np.allclose(large, 0), large == 0, np.flip(large)
    assert [str(one.message).split()[0] for one in caught] == ["numpy.allclose", "numpy.flip"]
    assert {(one.category, one.filename) for one in caught} == {(gemmd.DownloadWarning, __file__)}
