"""The operations between products, against NumPy."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import gemmd
from gemmd._ops.elementwise import FUNCTIONS

SHAPE = (2, 3, 4, 5)


@pytest.fixture(params=["local", "resident", "permuted"])
def place(request, gpu):
    """Puts an array where an operand can be."""
    return {
        "local": np.asarray,
        "resident": gpu.put,
        "permuted": lambda x: gpu.put(x.T.copy()).T,
    }[request.param]


def each_destination(gpu, operation, *arguments, **settings):
    """The result as it is fetched, as it is kept, and as it is written through a view."""
    call = getattr(gpu, operation)
    yield (fetched := call(*arguments, **settings))
    kept = call(*arguments, **settings, keep=True)
    assert kept._view.is_whole
    yield kept.numpy()
    out = gpu.zeros((*fetched.shape, 2), fetched.dtype)
    call(*arguments, **settings, out=out[..., 1])
    assert not out.numpy()[..., 0].any()
    yield out.numpy()[..., 1]


def test_every_function_by_its_name(gpu):
    x, y = np.array([0.25, 1.5, 2.5]), np.array([[1.5], [-2]])
    special_cases = {
        "sigmoid": special.expit,
        "erf": special.erf,
        "rsqrt": lambda x: x**-0.5,
        "negate": np.negative,
        "round": np.rint,
        "not": np.logical_not,
    }
    for name in FUNCTIONS.keys() - {"where", "relu", "silu", "gelu_tanh", "gelu_erf"}:
        if name in ("and", "or", "xor"):
            reference, arguments = getattr(np, f"bitwise_{name}"), (np.int8([12, -1]), 10)
        else:
            reference = special_cases.get(name) or getattr(np, name)
            arguments = (x, y)[: getattr(reference, "nin", 1)]
        assert_allclose(gpu.apply(name, *arguments), reference(*arguments), 1e-12, strict=True)


def test_elementwise_operands_broadcast_on_any_axes(gpu, place, ints):
    c, x, y = ints(3, 1, 1), ints(2, 1, 4, 1), ints(3, 1, 5)
    for result in each_destination(gpu, "where", place(c), place(x), place(y)):
        assert_array_equal(result, np.where(c, x, y), strict=True)
    assert_array_equal(gpu.apply("less", x, 0, out_dtype="f2"), (x < 0).astype("f2"), strict=True)


@pytest.mark.parametrize("axis", [None, (), 0, 1, 2, -1, (1, 2), (0, 2), (3, 0)])
def test_reductions(gpu, place, ints, axis):
    x = ints(*SHAPE, dtype=np.int16)
    references = {"sum": np.sum, "mean": np.mean, "maximum": np.max, "any": np.any}
    references["sum_of_squares"] = lambda x, *rest, **more: np.sum(x * x, *rest, **more)
    if not isinstance(axis, tuple):
        references["argmin"] = np.argmin
        for result in each_destination(gpu, "reduce", "running_sum", place(x), axis):
            assert_array_equal(result, np.cumsum(x, axis), strict=True)
    for (name, reference), keepdims in zip(references.items(), itertools.cycle((False, True))):
        for result in each_destination(gpu, "reduce", name, place(x), axis, keepdims):
            assert_allclose(result, reference(x, axis, keepdims=keepdims), 1e-12, strict=True)


@pytest.mark.parametrize("axis", range(4))
def test_softmax(gpu, place, normal, axis):
    x = normal(*SHAPE)
    for name in ("softmax", "log_softmax"):
        for result in each_destination(gpu, name, place(x), axis):
            assert_allclose(result, getattr(special, name)(x, axis), atol=1e-5, strict=True)


def test_layer_norm(gpu, place, normal):
    x, weight, bias = normal(*SHAPE), normal(5), normal(3, 1, 5)
    expected = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.5)
    assert_allclose(gpu.layer_norm(place(x), epsilon=0.5), expected, atol=1e-5)
    result = gpu.layer_norm(place(x), place(weight), place(bias), 0.5)
    assert_allclose(result, expected * weight + bias, atol=1e-5, strict=True)


@pytest.mark.parametrize("axis", range(4))
def test_take_and_scatter(gpu, place, normal, axis):
    x = normal(*SHAPE)
    for indices in (np.array(1), np.int8([[1, -1, 0], [0, 0, -2]]), np.zeros(0, int)):
        for result in each_destination(gpu, "take", place(x), place(indices), axis):
            assert_array_equal(result, np.take(x, indices, axis), strict=True)

    key = (*[slice(None)] * axis, [-1, 0])
    for updates in (normal(*x[key].shape), normal(*x[key].shape[-1:]).astype(float), np.array(7)):
        expected, remote = x.copy(), place(x.copy())
        expected[key] = updates
        for result in each_destination(gpu, "scatter", remote, [-1, 0], place(updates), axis):
            assert_array_equal(result, expected, strict=True)
        assert gpu.scatter(remote, [-1, 0], place(updates), axis, out=remote) is remote
        assert_array_equal(remote, expected)


@pytest.mark.parametrize("axis", range(4))
def test_take_and_scatter_along_an_axis(gpu, place, normal, axis):
    x = normal(*SHAPE)
    order = np.argsort(x, axis).take([0, 1], axis)
    for indices in (order, order.take([0], axis - 1)):
        picked = np.take_along_axis(x, indices, axis)
        for result in each_destination(gpu, "take_along_axis", place(x), place(indices), axis):
            assert_array_equal(result, picked, strict=True)
        expected, remote = x.copy(), place(x.copy())
        np.put_along_axis(expected, indices, -picked, axis)
        gpu.scatter_along_axis(remote, place(indices), place(-picked), axis, out=remote)
        assert_array_equal(remote, expected)


def test_an_index_out_of_range_fails_the_call_and_replaces_nothing(gpu, ints):
    values = ints(3, 3, 2)
    x = gpu.put(values)
    for indices in ([0, 3], gpu.put([0, 3]), [0, -1]):
        for view in (x, x[::-1], x[..., 0].T, x[:, ::2]):
            with pytest.raises(gemmd.OutOfRangeError):
                gpu.scatter(view, indices, 9, wrap_negative=False, out=view)
        with pytest.raises(gemmd.OutOfRangeError):
            gpu.take(x, indices, wrap_negative=False)
    with pytest.raises(IndexError):
        x[gpu.put([0, 1]), gpu.put([0, 3])] = 9
    assert_array_equal(x, values)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[::-1]])
def test_an_index_out_of_range_leaves_out_as_it_was(gpu, place, ints, view, dtype):
    x, old = ints(3, 3, dtype=np.float32), ints(3, 3, dtype=dtype) + 7
    shared = gpu.shared_zeros((3, 3), dtype)
    shared[...] = old
    for out in (view(gpu.put(old)), view(shared), view(old.copy())):
        for take, shape in ((gpu.take, 3), (gpu.take_along_axis, (3, 1))):
            for bad, wrap in (([0, 3, 1], True), ([0, -1, 1], False)):
                with pytest.raises(gemmd.OutOfRangeError):
                    take(x, place(np.reshape(bad, shape)), 0, wrap, out_dtype=dtype, out=out)
                assert_array_equal(out, view(old))
        assert gpu.take(x, place(np.array([0, -1, 1])), out_dtype=dtype, out=out) is out
        assert_array_equal(out, x[[0, -1, 1]])
        with pytest.raises(ValueError, match="shape"):
            gpu.take(x, [0], out_dtype=dtype, out=out)


@pytest.mark.parametrize("recipe", ["per_line", "mxfp8", "nvfp4"])
def test_a_transposed_quantized_array_counts_as_its_values(gpu, ints, recipe):
    q = gpu.quantize(ints(32, 32), recipe, keep=True)
    values = q.numpy().T
    for axis in (0, -1):
        assert_allclose(gpu.reduce("sum", q.T, axis), values.sum(axis), atol=1e-4)
        assert_array_equal(gpu.take(q.T, [2, 1], axis), values.take([2, 1], axis))
    with pytest.raises(gemmd.InvalidArgumentError, match="dequantize it first"):
        gpu.gemm_array([q, q.T], [q.T, q.T])


def test_rows_of_a_quantized_table(gpu, ints):
    values, rows = ints(6, 32), ints(2, 32)
    table = gpu.quantize(values, "mxfp8", keep=True)
    program = gpu.program()
    program.scatter(table, [4, 1], rows, out=table)
    taken = program.run(program.take(table, [[1, 2], [4, 4]]))
    values[[4, 1]] = rows
    assert_array_equal(taken, values[[[1, 2], [4, 4]]], strict=True)
    assert_array_equal(table[::-2, 3].numpy(), values[::-2, 3])
    assert_array_equal(gpu.reduce("sum_of_squares", table, 1), (values**2).sum(1), strict=True)
    for function in (np.mean, np.std, lambda x: x.T.sum(0), lambda x: x.T[[1]], lambda x: x == 1):
        assert_allclose(function(table), function(values), 1e-6, strict=True)
    assert gpu.reduce("maximum", gpu.fetch(table)) == values.max()
    with pytest.raises(ValueError, match="its rows"):
        gpu.scatter(table, [0], 1, axis=1, out=table)
    with pytest.raises(ValueError, match="only in place"):
        gpu.scatter(table, [0], rows[:1])
    with pytest.raises(ValueError, match="dequantize it first"):
        gpu.matmul(rows, table[::2].T)


@pytest.mark.parametrize("axis", range(4))
def test_concatenate(gpu, place, ints, axis):
    x = ints(*SHAPE, dtype=np.int8)
    parts = [x, x.take([1], axis) / np.float32(2), x.take([], axis)]
    for result in each_destination(gpu, "concatenate", list(map(place, parts)), axis):
        assert_array_equal(result, np.concatenate(parts, axis), strict=True)


@pytest.mark.parametrize(
    ("query", "key", "mask"),
    [
        ((), (), (5,)),
        ((4,), (2,), (4, 3, 5)),
        ((2, 4), (2, 4), (2, 1, 1, 5)),
        ((2, 4), (2, 1), (4, 3, 1)),
        ((2, 4), (2,), (3, 5)),
        ((1,), (2, 4), (2, 4, 3, 5)),
    ],
)
def test_attention(gpu, place, normal, query, key, mask):
    q, k, v, bias = normal(*query, 3, 8), normal(*key, 5, 8), normal(*key, 5, 6), normal(*mask)
    group = max(query[-1] // key[-1], 1) if query else 1
    keys, values = (np.repeat(one, group, -3) if query else one for one in (k, v))
    operands = place(q), place(k), place(v)

    expected = special.softmax(q @ keys.mT / 8**0.5 + bias, -1) @ values
    for result in each_destination(gpu, "attention", *operands, place(bias)):
        assert_allclose(result, expected, atol=1e-5, strict=True)
    weights = np.exp(q @ keys.mT / 4) * (bias > -0.5) * np.tri(3, 5, 2)
    expected = weights / np.maximum(weights.sum(-1, keepdims=True), 1e-30) @ values
    assert_allclose(gpu.attention(*operands, place(bias > -0.5), 2, 0.25), expected, atol=1e-5)


def test_views_cost_no_step(gpu, ints):
    x, w = ints(2, 3, 32), ints(8, 32)
    weights = gpu.quantize(w, "mxfp8", keep=True)
    program = gpu.program()
    heads = program.matmul(x, weights.T).reshape(2, 3, 4, 2).transpose(0, 2, 1, 3)[:, ::2]
    scores = heads @ heads.mT[:1]
    product, second = program._recording.steps
    assert not product.b.HasField("view")
    assert [list(one.view.shape) for one in (second.a, second.b)] == [[2, 2, 3, 2], [2, 2, 2, 3]]
    expected = (x @ w.T).reshape(2, 3, 4, 2).transpose(0, 2, 1, 3)[:, ::2]
    assert_array_equal(program.run(scores), expected @ expected.mT[:1], strict=True)


def test_only_the_part_of_a_value_that_is_asked_for_comes_back(gpu):
    program = gpu.program()
    last = program.add(np.arange(2000.0)[:, None], np.arange(2000.0))[-1, ::500]
    for _ in range(2):
        assert program.run(last).tolist() == program.prepare(last)().tolist()
        assert program.run(last).tolist() == [1999, 2499, 2999, 3499]
    whole, part = program._recording.steps
    assert (whole.output.WhichOneof("destination"), part.output.HasField("reply")) == (None, True)


def test_a_broadcast_array_is_sent_without_its_repeats(gpu):
    program = gpu.program()
    total = program.reduce("sum", np.broadcast_to(np.arange(3.0), (100, 100, 3)), (0, 1))
    assert program._recording.steps[0].ByteSize() < 200
    assert program.run(total).tolist() == [0, 10_000, 20_000]


X = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda gpu: gpu.apply("arctan", X), ValueError, "'arctan'.*'exp'"),
        (lambda gpu: gpu.apply("exp", X, X), ValueError, "one argument"),
        (lambda gpu: gpu.reduce("median", X), ValueError, "'median'.*'sum'"),
        (lambda gpu: gpu.reduce("sum", X, 2), ValueError, "axis 2"),
        (lambda gpu: gpu.reduce("running_sum", X, (0, 1)), ValueError, "one axis"),
        (lambda gpu: gpu.layer_norm(X, np.ones((4, 2, 3))), ValueError, r"weight has shape \(4,"),
        (lambda gpu: gpu.take(X, [0.5]), TypeError, "integers"),
        (lambda gpu: gpu.take(X, [True, False]), TypeError, "integers"),
        (lambda gpu: gpu.take(X, np.uint64([2**64 - 1])), IndexError, "out of bounds"),
        (lambda gpu: gpu.take_along_axis(X, [0], 0), ValueError, "as many axes"),
        (lambda gpu: gpu.scatter(X, [0], X), ValueError, r"pick \(1, 3\)"),
        (lambda gpu: gpu.concatenate([X, X.T]), ValueError, "only along axis 0"),
        (lambda gpu: gpu.attention([X] * 3, [X] * 2, [X] * 2), ValueError, "must divide"),
        (lambda gpu: gpu.attention(X, X, X, np.ones((2, 2, 2))), ValueError, "mask has shape"),
    ],
)
def test_bad_arguments_are_named(gpu, call, error, text):
    with pytest.raises(error, match=text):
        call(gpu)
