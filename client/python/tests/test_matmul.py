import itertools

import ml_dtypes
import numpy as np
import pytest

SHAPES = [
    ((3, 4), (4, 5)),
    ((4,), (4, 5)),
    ((3, 4), (4,)),
    ((4,), (4,)),
    ((1, 1), (1, 1)),
    ((2, 3, 4), (4, 5)),
    ((3, 4), (2, 4, 5)),
    ((2, 3, 4), (2, 4, 5)),
    ((1, 3, 4), (2, 4, 5)),
    ((2, 3, 4), (4,)),
    ((4,), (2, 4, 5)),
    ((2, 6, 3, 4), (2, 6, 4, 5)),
    ((0, 4), (4, 5)),
    ((3, 0), (0, 5)),
    ((0,), (0,)),
    ((0, 3, 4), (4, 5)),
]
PARTLY_BROADCAST = [((2, 1, 3, 4), (6, 4, 5)), ((2, 6, 3, 4), (6, 4, 5))]
NUMPY_TYPES = "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16".split()  # noqa: SIM905


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(("left", "right"), SHAPES + PARTLY_BROADCAST)
def test_shapes_follow_numpy(gpu, ints, left, right):
    a, b = ints(*left), ints(*right)
    assert_same(gpu.matmul(a, b), a @ b)
    assert_same(gpu.futures.matmul(a, b).result(), a @ b)


@pytest.mark.parametrize(("left", "right"), SHAPES + PARTLY_BROADCAST)
def test_shapes_follow_numpy_on_the_server(gpu, ints, left, right):
    a, b = ints(*left), ints(*right)
    product = gpu.put(a) @ gpu.put(b)
    assert product.shape == (a @ b).shape
    assert_same(product.numpy(), np.asarray(a @ b))
    assert_same((product + 1).numpy(), np.asarray(a @ b + 1))
    assert_same((gpu.put(a > 0) @ (b > 1)).numpy(), np.asarray((a > 0) @ (b > 1)))


def test_types_follow_numpy(gpu, ints):
    for left, right in itertools.product(NUMPY_TYPES, repeat=2):
        a, b = abs(ints(3, 5)).astype(left), abs(ints(5, 2)).astype(right)
        assert_same(gpu.matmul(a, b), a @ b)


@pytest.mark.parametrize("dtype", NUMPY_TYPES[1:9])
def test_integers_wrap_as_in_numpy(gpu, dtype):
    a = np.full((2, 3), np.iinfo(dtype).max - 2, dtype)
    assert_same(gpu.matmul(a, a.T), a @ a.T)


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        (ml_dtypes.bfloat16, ml_dtypes.bfloat16, ml_dtypes.bfloat16),
        (ml_dtypes.bfloat16, np.float16, np.float32),
        (ml_dtypes.bfloat16, np.int32, np.float64),
        (np.float16, ml_dtypes.float8_e4m3fn, np.float16),
        (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.float32),
        (ml_dtypes.float4_e2m1fn, ml_dtypes.float4_e2m1fn, np.float32),
    ],
)
def test_narrow_types(gpu, ints, left, right, result):
    a, b = ints(3, 4), ints(4, 5)
    assert_same(gpu.matmul(a.astype(left), b.astype(right)), (a @ b).astype(result))


@pytest.mark.parametrize(
    "view",
    [
        np.asfortranarray,
        lambda x: x.mT,
        lambda x: x[::-1, ::-1, ::-1],
        lambda x: x[:, ::2, 1::2],
        lambda x: x[0].T,
        lambda x: x.transpose(1, 0, 2)[..., :2],
        lambda x: np.broadcast_to(x[0, 0], (6, 6)),
        lambda x: x.astype(">f4"),
        lambda x: x.astype(">u2"),
        lambda x: np.frombuffer(b"-" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    ],
)
def test_any_order_stride_and_byte_order(gpu, ints, view):
    a = view(abs(ints(2, 6, 6)))
    assert_same(gpu.matmul(a, a.mT), a @ a.mT)
    assert_same(gpu.matmul(a, a.mT, out_dtype=np.float64), (a @ a.mT).astype(np.float64))


def test_calls_that_differ_only_in_their_elements_or_views_are_told_apart(gpu, ints):
    b = ints(4, 4)
    remote, other = gpu.put(b), gpu.put(-b)
    for operand, values in [(remote, b), (remote.T, b.T), (other, -b), (b, b), (b.T, b.T)] * 2:
        a = ints(3, 4)
        assert_same(gpu.matmul(a, operand), a @ values)


def test_takes_lists_and_dlpack(gpu):
    class OnlyDLPack:
        def __dlpack__(self, **settings):
            return np.array([5, 6]).__dlpack__(**settings)

    assert gpu.matmul([[1, 2], [3, 4]], OnlyDLPack()).tolist() == [17, 39]


def test_result_is_writable_and_out_is_filled(gpu, ints):
    a = ints(3, 3)
    assert gpu.matmul(a, a).flags.writeable
    out = np.zeros((3, 6))
    view = out[:, ::2]
    assert gpu.matmul(a, a, out=view) is view
    np.testing.assert_array_equal(view, a @ a)
    assert not out[:, 1::2].any()


@pytest.mark.parametrize(
    ("a", "b", "settings", "error", "text"),
    [
        (np.ones((2, 3)), np.ones((4, 2)), {}, ValueError, r"\(2, 3\).*\(4, 2\)"),
        (2.0, np.ones((1, 1)), {}, ValueError, r"shape \(\)"),
        (np.ones((2, 1, 1)), np.ones((3, 1, 1)), {}, ValueError, "broadcast"),
        ([["x"]], [["y"]], {}, TypeError, "no element type"),
        (np.uint16([[1]]), np.uint16([[1]]), {"keep": True}, TypeError, "cannot hold a uint16"),
        ([[1.0]], [[1.0]], {"out": np.ones((2, 2))}, ValueError, r"out is .*\(2, 2\)"),
        ([[0.5]], [[1.0]], {"out": np.ones((1, 1), int)}, TypeError, "cannot hold"),
        ([[1.0]], [[1.0]], {"precision": "fast"}, ValueError, "'full', 'tf32'"),
    ],
)
def test_bad_arguments_are_named(gpu, a, b, settings, error, text):
    with pytest.raises(error, match=text):
        gpu.matmul(a, b, **settings)
