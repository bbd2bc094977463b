"""ATen ops, through the lowering that `backend` and `load` share, against PyTorch."""

import math

import pytest
import torch
from torch.nn import functional as nnf
from torch.testing import assert_close

import gemmd.torch
from gemmd.torch._lowering.function import Lowered
from gemmd.torch._lowering.nodes import constant
from gemmd.torch._lowering.store import Store

torch.manual_seed(0)
X, Y, W = torch.randn(2, 3, 4), torch.randn(2, 3, 4), torch.randn(5, 4)
Q, K, V = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
N, M = torch.randint(-9, 10, (2, 3, 4)), torch.tensor([-3, 2, 5, -1])
AT, SEEN = torch.tensor([2, 0]), torch.rand(2, 1, 3, 5) < 0.7
IMAGE, KERNEL = torch.randn(2, 3, 7, 6), torch.randn(4, 3, 3, 2)
attention = nnf.scaled_dot_product_attention


def check(gpu, function, *arguments, weights=()):
    """Compares the results and the arguments afterwards, and returns the report."""

    def listed(*given):
        results = function(*given)
        return list(results) if isinstance(results, tuple | list) else [results]

    ours, theirs = ([one.clone() for one in arguments] for _ in range(2))
    lowered = Lowered(listed, ours, {i: constant(ours[i], weight=True) for i in weights})
    lowered.plan.prepare(Store(gpu, None, "full"))
    with gemmd.torch.report() as report:
        results = lowered(ours)
    expected = listed(*theirs)
    for got, wanted in zip([*results, *ours], [*expected, *theirs], strict=True):
        loose = {"atol": 0.03, "rtol": 0.03} if wanted.dtype == torch.bfloat16 else {}
        assert_close(got, wanted, equal_nan=True, **loose)
    return report


def each(*names):
    return lambda *given: [getattr(torch, name)(*given) for name in names]


def assigned(x, index, values):
    x = x * 1
    x[index] = values
    return x


ON_THE_SERVER = {
    "unary": (each("abs", "ceil", "cos", "erf", "exp", "expm1", "floor", "log", "log1p"), X),
    "more unary": (each("neg", "reciprocal", "relu", "round", "rsqrt", "sigmoid", "sign"), X * 3),
    "yet more": (each("sin", "sqrt", "square", "tanh", "trunc", "isnan", "isinf"), X * 3),
    "signs": (lambda x: [x.log().sign(), x.sgn(), (x > 0).sign()], X),
    "unary of integers": (each("abs", "neg", "exp", "sign", "bitwise_not", "logical_not"), N),
    "binary": (each("add", "sub", "mul", "div", "maximum", "minimum", "remainder", "pow"), X, Y[0]),
    "binary of integers": (each("floor_divide", "remainder", "div", "bitwise_xor", "mul"), N, M),
    "mixed types": (each("add", "mul", "maximum", "lt"), N, X.bfloat16()),
    "comparisons": (each("eq", "ne", "lt", "le", "gt", "ge"), N, M.float()),
    "booleans": (each("add", "mul", "logical_and", "logical_or", "bitwise_xor"), X > 0, Y > 0),
    "numbers": (lambda x, n: [2 - x, 2**x, x**3, 1 / x, n + 0.5, n * 1.0, n > 0.5, x * 1], X, N),
    "a number is rounded to compare": (lambda x: x == 0.1, torch.tensor([0.1, 1]).bfloat16()),
    "alpha": (lambda x, y: [torch.add(x, y, alpha=2), torch.rsub(x, y, alpha=3)], X, Y),
    "truncation": (
        lambda n, m: [torch.div(x, m, rounding_mode="trunc") for x in (n, n * 1.0)],
        N,
        M,
    ),
    "conversions": (lambda x: [x.int(), x.bool(), x.half().float(), x.double().half()], X * 3),
    "choices": (lambda x, y: [x.where(y > 0, 2), x.masked_fill(y[0] < 0, -math.inf)], X, Y),
    "clamps": (lambda x, n: [x.clamp(-0.5, 0.5), x.clamp(max=n), n.clamp(min=0.5)], X, N),
    "activations": (lambda x: [f(x) for f in (nnf.gelu, nnf.silu, nnf.elu, nnf.mish)], X),
    "more activations": (lambda x: [f(x) for f in (nnf.softplus, nnf.leaky_relu, nnf.glu)], X),
    "fills": (lambda x: [x + x.new_ones(4), torch.full_like(x, 2), x.new_zeros(2), x + 0], X),
    "reductions": (each("sum", "mean", "prod", "max", "min", "argmax", "argmin", "var", "std"), X),
    "along an axis": (lambda x: each("sum", "mean", "amax", "argmin", "cumsum", "var")(x, 1), X),
    "axes apart": (lambda x: [x.sum((0, 2)), x.amin((-1, 0), True), x.logsumexp((0, 1))], X),
    "extremes": (lambda x: [*x.max(1), *x.min(-1, True), *x.topk(2), *x.topk(2, 1, False)], X),
    "counts": (lambda b: [b.sum(), b.any(1), b.all(), b.cumsum(0), b.sum(0, dtype=float)], X > 0),
    "truths": (lambda b: [b.sum(1, dtype=bool), b.prod(1, dtype=bool), b.amax(1)], X > 0),
    "norms": (lambda x: [nnf.normalize(x), x.norm(1), x.norm(math.inf, -1)], X),
    "softmax": (lambda x: [x.softmax(1), x.log_softmax(-1), x.softmax(0, torch.float64)], X),
    "layer norm": (lambda x, y: [nnf.layer_norm(x, (3, 4), *y), nnf.layer_norm(x, (4,))], X, Y),
    "its moments": (lambda x: torch.native_layer_norm(x, (4,), None, None, 1e-3), X),
    "rms norm": (lambda x, w: [nnf.rms_norm(x, (4,), w[0], 0.1), nnf.rms_norm(x, (3, 4))], X, W),
    "negative epsilon": (
        lambda x: [norm(x, (4,), eps=-0.01) for norm in (nnf.layer_norm, nnf.rms_norm)],
        X,
    ),
    "group norm": (lambda x: nnf.group_norm(x, 3), IMAGE),
    "batch norm": (lambda x, w: nnf.batch_norm(x, w[0, :3], w[1, :3].abs(), w[2, :3]), IMAGE, W),
    "views": (lambda x: [x.mT.reshape(-1)[1::5] * 2, x[1, :, None].expand(3, 2, 4) * 2], X),
    "parts": (lambda x: [*(x * 2).unbind(1), *(x * 3).split([1, 3], -1), x[:, 3:] * 2], X),
    "scalars": (lambda x: [x[0, 0, 0] * 2, x.sum().sum(), x.sum().view(1, 1) + x], X),
    "joins": (lambda x, n: [torch.cat([x, n, x[:, :0]], 1), torch.stack([x, x], -1)], X, N),
    "shifts": (
        lambda x: [x.flip(0, 2), x.roll((1, -1), (1, 2)), x.tril(), x.repeat(2, 1, 2, 3)],
        X,
    ),
    "padding": (lambda x: [nnf.pad(x, (1, 2, -1, 0), value=3), x.repeat_interleave(2, 1)], X),
    "lookups": (lambda x, at: [nnf.embedding(at[None], x[0]), x.index_select(2, at)], X, AT),
    "indices": (lambda x, at: [x[:, at - 1], x[:, at[:, None], at], x[at // 2, :, -at]], X, AT),
    "gather": (lambda x, n: [x.gather(1, n % 3), x.gather(2, n[:1, :2] % 4)], X, N),
    "scatter": (lambda x, y: [x.scatter(2, y.argmax(2, True), v) for v in (y, 7)], X, Y),
    "index copy": (lambda x, at: x.index_copy(1, at, x[:, :2] * 2), X, AT),
    "put": (lambda x, at: assigned(x, (slice(None), at - 1), x[0, 0]), X, AT),
    "put apart": (lambda x, at: assigned(x, (at // 2, slice(None), at), x[:, :, 0] * 2), X, AT),
    "put by mask": (lambda x: assigned(x, x[..., 0] > 0, 5), X),
    "products": (lambda x, w: [x @ w.T, x @ w[0], w[0] @ x.mT, w[0] @ w[1], w @ x.mT], X, W),
    "batches": (lambda x, y: [x[:, None] @ y.mT, torch.einsum("bik,bjk->bji", x, y)], X, Y),
    "a bias of rows": (lambda x, w: nnf.linear(x[0].view(3, 1, 4), w, x[1, :, :1] * 2), X, W),
    "addends": (lambda x, w: torch.addmm(w[:, 0], x[0], w.T, beta=2, alpha=3), X, W),
    "convolution": (lambda x, k: nnf.conv2d(x, k, k[:, 0, 0, 0], (2, 1), 1, (1, 2)), IMAGE, KERNEL),
    "patches": (lambda x, k: nnf.conv2d(x, k, stride=(3, 2)), IMAGE, KERNEL),
    "in one dimension": (lambda x, k: nnf.conv1d(x[..., 0], k[..., 0], padding=1), IMAGE, KERNEL),
    "max pooling": (lambda x: [nnf.max_pool2d(x, 2), nnf.max_pool2d(x, (3, 2), 2, 1)], IMAGE),
    "global pooling": (lambda x: nnf.adaptive_avg_pool2d(x.permute(0, 3, 1, 2) * 2, 1), IMAGE),
    "attention": (lambda *a: attention(*a, enable_gqa=True, scale=0.3), Q, K, V, SEEN),
    "causal": (lambda q, k, v: attention(q[:, :2], k, v, is_causal=True), Q, K, V),
    "added mask": (lambda q, k, v: attention(q[:, :2], k, v, k[0, :, :3, :5]), Q, K, V),
    "shared keys": (lambda q, k, v: attention(q, k[:1, :1], v[:1, :1]), Q, K, V),
}


@pytest.mark.parametrize("name", ON_THE_SERVER)
def test_an_op_runs_on_the_server(gpu, name):
    report = check(gpu, *ON_THE_SERVER[name])
    assert (report.calls, report.local) == (1, {})


def gelu_by_tanh(x, cube=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cube * x**3)))


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 0.1)).to(x.dtype)


def repeated(x):
    return x[:, :, None].expand(2, 2, 2, 5, 8).reshape(2, 4, 5, 8)


def triangle(offset):
    return torch.ones(3, 5, dtype=torch.bool).tril(offset)


# The second argument is a weight.
STEPS = {
    "bias and activation": (lambda x, w: gelu_by_tanh(nnf.linear(x, w, w[:, 0])), "gemm"),
    "residual": (lambda x, w: (x + (x @ w[:4] + w[4]).float()).relu(), "gemm"),
    "factor": (lambda x, w: x @ w.T / 8 + w[:, 1], "gemm"),
    "a factor comes before a bias": (lambda x, w: (x @ w.T + w[:, 1]) * 2, "gemm multiply"),
    "an activation comes last": (lambda x, w: (x @ w[:4]).relu() + x, "gemm add"),
    "a product with two uses": (lambda x, w: [y := x @ w.T, y.relu()], "gemm relu"),
    "work on weights": (lambda x, w: x @ (w * 2).T.contiguous()[:, :3].exp(), "gemm"),
    "dead work": (lambda x, w: [x.exp(), x.to(torch.float32).clone() + w[0]][1], "add"),
    "equal work": (lambda x, w: x.exp() + x.exp(), "exp add"),
    "gelu": (lambda x, w: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), "gelu_erf"),
    "silu": (lambda x, w: torch.sigmoid(x) * x, "silu"),
    "not silu": (lambda x, w: x * torch.sigmoid(1.702 * x), "multiply sigmoid multiply"),
    "rms norm": (lambda x, w: rms_norm(x.bfloat16(), w[0].bfloat16()), "convert rms_norm"),
    "add and norm": (lambda x, w: [y := x + x.exp(), rms_norm(y, w[0])], "exp add_rms_norm"),
    "a mean of rows": (
        lambda x, w: x * torch.rsqrt((x * x).mean(1, keepdim=True)),
        "multiply mean rsqrt multiply",
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_the_steps_are_few(gpu, name):
    function, steps = STEPS[name]
    assert sorted(check(gpu, function, X, W, weights=[1]).steps.elements()) == sorted(steps.split())


def test_a_formula_with_other_numbers_is_not_gelu(gpu):
    assert "gelu_tanh" not in check(gpu, lambda x: gelu_by_tanh(x, 0.0447), X).steps


@pytest.mark.parametrize(
    "mask", [triangle(2), triangle(0), triangle(9), triangle(-1), triangle(0).flip(0), SEEN]
)
@pytest.mark.parametrize("added", [False, True])
def test_attention_is_one_step(gpu, mask, added):
    mask = torch.where(mask, 0, -math.inf) if added else mask
    report = check(gpu, lambda q, k, v: attention(q, repeated(k), repeated(v), mask), Q, K, V)
    assert report.steps == {"attention": 1}


def writes_through_views(x, y):
    z = x * 2
    column = z.mT[:, 1]
    z[0].add_(y[1])
    column.mul_(3)
    z.view(-1)[::5] = 1
    y[:, 1:].copy_(column[:, :2, None])
    constants = torch.zeros(3, 4)
    constants[1] = 2
    constants[:, 0] += x[0, :, 0]
    return z, column, constants, torch.exp(x, out=x), x.erfinv_(), y.pow_(2)


def test_writes_reach_all_that_shares_the_memory(gpu):
    check(gpu, writes_through_views, X, Y)


@pytest.mark.parametrize(
    ("function", "calls", "local"),
    [
        (lambda x: (x * 2).sort().values + x, 2, "aten.sort.default"),
        (lambda x: x.sort().values * 2, 1, "aten.sort.default"),
        (lambda x: [(x * 2).cummax(1).values.exp(), x.sin()], 2, "aten.cummax.default"),
        (lambda x: (x * 2).diagonal(0, 1, 2).exp(), 2, "aten.diagonal.default"),
        (lambda x: x.mT.atan(), 0, "aten.atan.default"),
    ],
)
def test_what_the_server_lacks_runs_locally(gpu, function, calls, local):
    report = check(gpu, function, X)
    assert (report.calls, report.local) == (calls, {local: 1})


@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: nnf.multilabel_margin_loss(x[0, 0], torch.tensor([2, 0, -1, 3])),
        lambda x, at: nnf.multi_margin_loss(x[0, 0], at[0], reduction="none"),
        lambda x, at: torch.linspace(at[0] - 4.5, at[0], 50, dtype=torch.int64),
    ],
)
def test_a_decomposition_that_differs_from_its_op_is_not_used(gpu, function):
    check(gpu, function, X, AT)


def test_a_copy_of_a_local_view_has_memory_of_its_own(gpu):
    check(gpu, lambda x: [x.diagonal().clone(), x.view(torch.int32).clone(), x.add_(1)], W[:1])


def test_complex_and_empty_tensors_are_right(gpu):
    check(gpu, lambda x: (torch.fft.rfft(x * 2).conj() * 1j).imag + x[:, :0].sum(), X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: x[:, at + 1],
        lambda x, at: x[:, at * 0, at + 2],
        lambda x, at: nnf.embedding(at - 1, x[0]),
        lambda x, at: x.index_copy(1, at + 1, x[:, :2]),
    ],
)
def test_an_index_out_of_range_is_an_error(gpu, function):
    with pytest.raises(gemmd.Error, match="index"):
        check(gpu, function, X, AT)


def test_a_grouped_product_needs_no_pattern(gpu):
    a, b = torch.randn(6, 8).bfloat16(), torch.randn(3, 8, 8).bfloat16()
    ends = torch.tensor([1, 1, 6], dtype=torch.int32)
    report = check(gpu, lambda a, b, ends: torch._grouped_mm(a, b.mT, ends), a, b, ends)
    assert report.steps["gemm_grouped"] == 1
