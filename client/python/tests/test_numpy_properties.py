"""Seeded random expressions give NumPy's values, shapes and types, and download no operand."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gemmd

CASES = 150
TYPES = ["?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor eq ne lt le gt ge"
BINARY = [getattr(operator, name) for name in OPERATORS.split()]
BINARY += [np.minimum, np.maximum, np.logical_and, np.logical_or, np.logical_xor]
UFUNCS = """sqrt exp expm1 log log1p log2 log10 tanh sin cos sign floor ceil rint fabs square
    conjugate logical_not isnan isinf isfinite"""
UNARY = [abs, operator.neg, operator.pos, operator.invert, *map(vars(np).get, UFUNCS.split())]


class Draw:
    """The random choices of one case."""

    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def int(self, low, high):
        return int(self.generator.integers(low, high + 1))

    def one(self, *choices):
        return choices[self.int(0, len(choices) - 1)]

    def shape(self, least_rank=0, shortest=1):
        lengths = (shortest, 1, 2, 2, 3, 3, 4, 4, 5)
        return tuple(self.one(*lengths) for _ in range(self.int(least_rank, 4)))

    def part_of(self, shape):
        """A shape that broadcasts to it."""
        return tuple(self.one(1, x, x) for x in shape)[self.int(0, len(shape)) :]

    def array(self, shape, dtype=None):
        dtype = np.dtype(dtype or self.one(*TYPES))
        values = self.generator.integers(-3 if dtype.kind in "ifc" else 0, 4, shape)
        if dtype.kind == "c":
            values = values + 1j * self.generator.integers(-3, 4, shape)
        return np.array(values / 2 if dtype.kind == "f" else values, dtype, order=self.one(*"CCF"))

    def axes(self, rank):
        some = tuple(self.generator.permutation(rank)[: self.int(0, rank)].tolist())
        return self.one(None, some, self.int(-rank, rank - 1))

    def slice(self, length):
        start, stop = (self.one(None, None, self.int(-length, length)) for _ in range(2))
        return slice(start, stop, self.one(None, None, 2, -1, -2))

    def index(self, shape, advanced=False):
        keys, axis, picks = [], 0, self.one((2,), (1,), (3, 2), ())
        while axis < len(shape):
            length, kind = shape[axis], self.int(0, 8 if advanced else 5)
            if kind == 0:
                keys.append(None)
            elif kind == 1 and not any(key is ... for key in keys):
                keys.append(...)
                axis += self.int(0, 1)
            elif kind == 8:
                lengths = shape[axis : axis + self.int(0, 2)]
                keys.append(self.array(lengths, "?"))
                axis += len(lengths)
            else:
                if kind < 5 or not length:
                    keys.append(self.slice(length))
                elif kind == 5:
                    keys.append(self.int(-length, length - 1))
                else:
                    keys.append(self.generator.integers(-length, length, self.part_of(picks)))
                axis += 1
        return tuple(keys)

    def view(self, shape):
        """A function that makes some view of an array of that shape, or a reshaped copy."""
        kind = self.int(0, 3)
        if kind == 0:
            order = self.generator.permutation(len(shape)).tolist()
            return lambda x: x.transpose(order)
        if kind == 1:
            size, lengths = int(np.prod(shape)), []
            for _ in range(self.int(0, 3)):
                lengths.append(self.one(*(x for x in range(1, 7) if size % x == 0)))
                size //= lengths[-1]
            return lambda x: x.reshape(*lengths, -1)
        index = self.index(shape)
        return lambda x: x[index if any(key is ... for key in index) else (*index, ...)]

    def views(self, x):
        chain = []
        for _ in range(self.int(1, 3)):
            chain.append(self.view(x.shape))
            x = chain[-1](x)

        def apply(x):
            for step in chain:
                x = step(x)
            return x

        return apply


def views(draw):
    x = draw.array(draw.shape(shortest=0), draw.one("i2", "f4", "c8"))
    view, use = draw.views(x), draw.one(lambda x: x, lambda x: x.conj(), lambda x: x + x)
    return lambda x: use(view(x)), [x]


def unary(draw):
    return draw.one(*UNARY), [draw.array(draw.shape(shortest=0))]


def binary(draw):
    shape, function = draw.shape(shortest=0), draw.one(*BINARY)
    x, y = draw.array(draw.part_of(shape)), draw.array(draw.part_of(shape))
    if function is operator.pow:
        x, y = (np.array(abs(one)) for one in (x, y))
    other = draw.one(y, y, 3, 0.5, True, np.float32(2))
    return draw.one(
        (function, [x, y]), (lambda x: function(x, other), [x]), (lambda x: function(other, x), [x])
    )


def reductions(draw):
    x = draw.array(draw.shape(1))
    name = draw.one(*"sum prod mean max min any all var std argmax argmin cumsum".split())  # noqa: SIM905
    settings = {"axis": draw.axes(x.ndim), "keepdims": draw.one(False, True)}
    if name in ("argmax", "argmin", "cumsum"):
        settings = {"axis": draw.one(None, draw.int(-x.ndim, x.ndim - 1))}
    if name == "prod" and x.dtype.kind == "f":
        x = x.astype(float)  # The server multiplies in float64, so it would overflow less.
    if name in ("var", "std") and x.size > 1 and settings["axis"] is None:
        settings["ddof"] = 1
    order, axis = draw.one(None, 1, 2, np.inf), draw.int(0, x.ndim - 1)
    return draw.one(
        lambda x: getattr(np, name)(x, **settings),
        lambda x: getattr(x, name)(**settings),
        lambda x: getattr(x, name)(**settings),
        draw.one(np.linalg.norm, lambda x: np.linalg.norm(x, order, axis)),
        draw.one(np.add.reduce, np.add.accumulate, lambda x: np.count_nonzero(x, axis)),
    ), [x]


def indexing(draw):
    x = draw.array(draw.shape(1))
    index = draw.index(x.shape, advanced=True)
    sent = [key for key in index if isinstance(key, np.ndarray) and key.dtype != bool]

    def function(x, *arrays):
        given = dict(zip(map(id, sent), arrays, strict=False))
        return x[tuple(given.get(id(key), key) for key in index)]

    return function, draw.one([x], [x, *sent])


def rearranging(draw):
    x = draw.array(draw.shape(1))
    y, axis = draw.array(x.shape), draw.int(-x.ndim, x.ndim - 1)
    picks = draw.generator.integers(0, x.shape[axis], x.shape)
    return draw.one(
        lambda x, y: np.concatenate([x, y, x], axis),
        lambda x, y: np.concatenate((x.T, y), axis=None),
        lambda x, y: np.stack([x, y], axis),
        lambda x, y: np.vstack([x, y]),
        lambda x, y: np.hstack([x, y]),
        lambda x, y: np.where(x, y, 2),
        lambda x, y: np.where(x > 0, x, y[0]),
        lambda x, y: np.clip(x, y, 2),
        lambda x, y: x.clip(max=1),
        lambda x, y: np.moveaxis(x, axis, 0),
        lambda x, y: np.flip(x, axis),
        lambda x, y: np.expand_dims(x, (0, -1)).squeeze(),
        lambda x, y: np.broadcast_to(x[..., :1], (2, *x.shape)),
        lambda x, y: np.reshape(x.swapaxes(0, axis), -1),
        lambda x, y: np.take(x, picks, axis),
        lambda x, y: np.take_along_axis(x, picks, axis),
        lambda x, y: abs(x).astype(y.dtype).T.flatten(),
    ), [x, y]


def products(draw):
    lengths = dict(zip("abcde", (draw.int(1, 4) for _ in range(5)), strict=True))
    left, right = ("".join(draw.generator.permutation([*lengths])[: draw.int(1, 4)]) for _ in "ab")
    used = sorted(set(left + right))
    result = "".join(draw.generator.permutation(used)[: draw.int(0, len(used))])
    types = [draw.one("i2", "i8", "f4", "f8", "c8") for _ in "ab"]
    a, b = (
        draw.array([lengths[x] for x in t], d) for t, d in zip((left, right), types, strict=True)
    )
    shared = [x for x in left if x in right]
    axes = [left.index(x) for x in shared], [right.index(x) for x in shared]
    fitting = draw.array((*draw.part_of(a.shape[:-2]), a.shape[-1], 3), types[1])
    return draw.one(
        (lambda a, b: np.einsum(f"{left},{right}->{result}", a, b, optimize=False), [a, b]),
        (lambda a, b: np.einsum(f"{left},{right}", a, b), [a, b]),
        (lambda a, b: np.einsum("...j,...jk", a[..., None, :], b[..., None, :, :]), [a, fitting]),
        (lambda a, b: np.tensordot(a, b, axes), [a, b]),
        (lambda a, b: np.inner(a, b.mT), [a, fitting]),
        (draw.one(np.dot, np.matmul, lambda a, b: a.dot(b)), [a, fitting]),
        (draw.one(np.outer, lambda a, b: np.vdot(a.T, a)), [a, b]),
    )


def assert_close(actual, expected, seed):
    actual, expected = np.asarray(actual), np.asarray(expected)
    if (actual.dtype, expected.dtype) == (np.int64, np.uint64):  # The server has no uint64.
        actual = actual.astype(np.uint64)
    if expected.dtype.kind in "biu":
        assert_array_equal(actual, expected, f"seed {seed}", strict=True)
    else:
        error = 30 * float(np.finfo(expected.dtype).eps)
        assert_allclose(actual, expected, error, error, err_msg=f"seed {seed}", strict=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "family", [views, unary, binary, reductions, indexing, rearranging, products]
)
def test_expressions(gpu, family):
    checked = 0
    for seed in range(CASES):
        function, arrays = family(Draw(seed))
        remote = [gpu.put(one) for one in arrays]
        try:
            expected = function(*arrays)
        except (TypeError, IndexError, ValueError) as error:
            kind = next(x for x in (TypeError, IndexError, ValueError) if isinstance(error, x))
            with pytest.raises(kind):
                function(*remote)
            continue
        assert_close(function(*remote), expected, seed)
        program = gpu.program()  # A value cannot be downloaded, so all of this runs on the server.
        assert_close(program.run(function(*map(program.convert, remote))), expected, seed)
        checked += 1
    assert checked > 0.7 * CASES


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i8"])
def test_the_extremes_of_a_type(gpu, dtype):
    if dtype[0] == "f":
        x = np.array([np.nan, np.inf, -np.inf, -0.0, 2.5, -2.5, 1], dtype)
    else:
        x = np.array(
            [np.iinfo(dtype).min, np.iinfo(dtype).max - 1, np.iinfo(dtype).max, -1, 0], dtype
        )
    remote = gpu.put(x)
    skipped = {operator.and_, operator.or_, operator.xor, operator.invert, operator.pow}
    for function in (one for one in BINARY if one not in skipped):
        assert_close(function(remote[:, None], remote), function(x[:, None], x), function)
    for function in (one for one in (*UNARY, np.max, np.argmin, np.sum) if one not in skipped):
        assert_close(function(remote), function(x), function)


def test_assignments(gpu):
    checked = 0
    for seed in range(2 * CASES):
        draw = Draw(seed)
        local = draw.array(draw.shape(1), draw.one("i4", "f4"))
        remote = gpu.put(local)
        order = draw.generator.permutation(local.ndim).tolist()
        target = local.transpose(order)
        index = draw.one(draw.index(target.shape, advanced=seed % 2), (target > 0,))
        try:
            shape = target[index].shape
        except IndexError:
            continue
        values = draw.array(draw.part_of(shape), draw.one("i1", "i4"))
        sent = draw.one(np.asarray, gpu.put)
        keys = tuple(sent(key) if isinstance(key, np.ndarray) else key for key in index)
        if draw.one(False, True):
            target[index] = values
            remote.transpose(order)[keys] = draw.one(np.asarray, gpu.put)(values)
        else:
            update = draw.one(operator.iadd, operator.imul, operator.isub)
            target[index] = update(target[index], values)
            view = remote.transpose(order)
            view[keys] = update(view[keys], gpu.put(values))
        assert_array_equal(remote, local, f"seed {seed}")
        checked += 1
    assert checked > CASES


def test_overlapping_views_are_read_before_they_are_written(gpu):
    for seed in range(CASES):
        draw = Draw(seed)
        local = np.arange(64.0).reshape(4, 4, 4)
        remote = gpu.put(local)
        cuts = [slice(0, 2), slice(1, 3), slice(0, 4, 2), slice(3, 1, -1)]
        a, b = (tuple(draw.one(*cuts) for _ in range(3)) for _ in "ab")
        for x in (local, remote):
            x[a] = x[b].T
            x[b] += x[a]
        assert_array_equal(remote, local, f"seed {seed}")


def test_functions_give_numpy_arrays_and_methods_stay_on_the_server(gpu):
    x = gpu.put(np.uint8([[1, 2], [3, 4]]))
    for function in (np.sum, np.mean, np.transpose, np.cumsum, lambda x: np.concatenate([x, x])):
        result, expected = function(x), function(x.numpy())
        assert (type(result), result.dtype) == (type(expected), expected.dtype)
    for result in (x.sum(), x.mean(0), x.reshape(4), np.sqrt(x), x**2, x[x > 1], x.dot(x)):
        assert type(result) is gemmd.RemoteArray
