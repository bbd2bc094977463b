"""Products, pooling, norms and attention."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmd.torch._lowering import experts
from gemmd.torch._lowering.algebra import (
    apply,
    convert,
    expand,
    narrow,
    permute,
    product,
    reduce,
    reshape,
    take,
    transpose,
)
from gemmd.torch._lowering.idioms import NORM_TYPES
from gemmd.torch._lowering.nodes import Node, folded, make, number_in
from gemmd.torch._lowering.rules.elements import compute, scaled
from gemmd.torch._lowering.rules.indexing import pad_axis
from gemmd.torch._lowering.rules.reductions import moments
from gemmd.torch._lowering.rules.table import aten, lowers, require
from gemmd.torch._lowering.views import Expand, Reshape, padded, with_length


@lowers(aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
def _matmul(out: Tensor, a: Node, b: Node) -> Node:
    require(a.dtype == b.dtype != torch.bool)
    if routed := experts.by_picks(a, b):
        return reshape(routed, out.shape)
    a = reshape(a, padded(a.shape, 2))
    return reshape(product(a, b if b.rank > 1 else reshape(b, (b.size, 1))), out.shape)


@lowers(aten.linear)
def _linear(out: Tensor, x: Node, weight: Node, bias: Node | None = None) -> Node:
    require(not bias or bias.rank <= 1)  # PyTorch may broadcast another against flattened rows.
    y = _matmul(out, x, transpose(weight) if weight.rank == 2 else weight)
    return compute("add", out.dtype, y, bias) if bias else y


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def _add_product(out: Tensor, c: Node, a: Node, b: Node, beta: float = 1, alpha: float = 1) -> Any:
    y = scaled(_matmul(out, a, b), alpha, out.dtype)
    return compute("add", out.dtype, y, scaled(c, beta, out.dtype)) if beta else y


@lowers(aten._grouped_mm, "transformers::grouped_mm_fallback")
def _grouped(
    out: Tensor, a: Node, b: Node, offs: Node | None = None, bias: Node | None = None, *_: Any
) -> Node:
    require(offs and not bias and (a.rank, b.rank) == (2, 3))
    assert offs
    return convert(experts.by_offsets(a, b, offs), out.dtype)


@lowers(aten.convolution)
def _convolution(
    out: Tensor,
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Node:
    """A product of the weights and a row for each place of the kernel."""
    require(not transposed and groups == 1 and x.rank == weight.rank and x.dtype == weight.dtype)
    sides = x.rank - 2
    for side in reversed(range(sides)):
        step, width, gap = (one[side % len(one)] for one in (stride, padding, dilation))
        axis = 2 + side
        x = pad_axis(x, axis, width, width)
        x = _windows(x, axis, out.shape[axis], weight.shape[axis], step, gap)
    patches = permute(x, [0, *range(2, x.rank, 2), *range(1, x.rank, 2)])
    channels, depth = weight.shape[0], weight.size // weight.shape[0]
    rows = reshape(patches, (x.size // depth, depth))
    y = product(rows, transpose(reshape(weight, (channels, depth))))
    y = compute("add", out.dtype, y, bias) if bias else y
    y = reshape(y, (out.shape[0], *out.shape[2:], channels))
    return permute(y, [0, sides + 1, *range(1, sides + 1)])


@lowers(aten.max_pool2d)
def _max_pool(
    out: Tensor,
    x: Node,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Node:
    require(x.dtype.is_floating_point and not ceil_mode)
    for side in (-1, -2):
        settings = (one[side % len(one)] for one in (kernel, stride or kernel, padding, dilation))
        (length, step, width, gap), axis = settings, x.rank + side
        x = pad_axis(x, axis, width, width, -math.inf)
        windows = _windows(x, axis, out.shape[axis], length, step, gap)
        largest = reduce("maximum", windows, [axis + 1], x.dtype)
        x = reshape(largest, with_length(x.shape, axis, out.shape[axis]))
    return x


def _windows(x: Node, axis: int, count: int, length: int, step: int, gap: int) -> Node:
    """Splits an axis into windows and the places within each."""
    if (step, gap) == (length, 1):
        whole = narrow(x, axis, 0, count * length)
        return reshape(whole, with_length(x.shape, axis, count, length))
    places = folded(
        f"windows {count, length, step, gap}",
        lambda: torch.arange(count)[:, None] * step + torch.arange(length) * gap,
    )
    return take(x, places, axis)


def _softmax(op: str, out: Tensor, x: Node, dim: int, half_to_float: bool) -> Node:
    require(x.rank)
    return make(op, [x], x.shape, out.dtype, axis=dim % x.rank)


lowers(aten._softmax)(functools.partial(_softmax, "softmax"))
lowers(aten._log_softmax)(functools.partial(_softmax, "log_softmax"))


def _lines(x: Node, shape: Sequence[int]) -> Node:
    """With its last axes, which have that shape, as one."""
    return reshape(x, (*x.shape[: x.rank - len(shape)], math.prod(shape)))


@lowers(aten.native_layer_norm)
def _layer_norm(
    outs: Sequence[Tensor],
    x: Node,
    shape: Sequence[int],
    weight: Node | None,
    bias: Node | None,
    epsilon: float,
) -> list[Node]:
    require(0 <= epsilon < math.inf)
    lines = _lines(x, shape)
    operands = [lines, *(one and _lines(one, shape) for one in (weight, bias))]
    variance, mean = moments(lines, [lines.rank - 1])
    factor = apply("rsqrt", compute("add", variance.dtype, variance, epsilon))
    return [
        make("layer_norm", operands, lines.shape, x.dtype, epsilon=epsilon),
        convert(mean, outs[1].dtype),
        convert(factor, outs[2].dtype),
    ]


@lowers(aten.rms_norm)
def _rms_norm(
    out: Tensor,
    x: Node,
    shape: Sequence[int],
    weight: Node | None = None,
    epsilon: float | None = None,
) -> Node:
    require(epsilon is not None and 0 <= epsilon < math.inf)
    require(all(one.dtype in NORM_TYPES for one in (x, weight) if one))
    lines = _lines(x, shape)
    operands = [lines, weight and _lines(weight, shape)]
    return make("rms_norm", operands, lines.shape, out.dtype, epsilon=epsilon)


@lowers(aten.scaled_dot_product_attention)
def _attention(
    out: Tensor,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Node:
    require(not dropout and query.rank == key.rank == value.rank)
    require(query.shape[:-1] == out.shape[:-1] and key.shape[:-1] == value.shape[:-1])
    require(key.shape[:-3] == query.shape[:-3])
    if (heads := _distinct_heads(key)).shape[:-1] == (others := _distinct_heads(value)).shape[:-1]:
        key, value = heads, others
    offset = 0 if is_causal else None
    if mask:
        mask = mask.without(Expand)
        mask = reshape(mask, padded(mask.shape, query.rank))
        if (number := number_in(mask)) is True or (mask.dtype.is_floating_point and number == 0):
            mask = None
        elif offset is None:
            offset = _causal_offset(expand(mask, (*mask.shape[:-2], out.shape[-2], key.shape[-2])))
            mask = mask if offset is None else None
    operands = [query, key, value, mask]
    return make("attention", operands, out.shape, out.dtype, causal_offset=offset, scale=scale)


def _distinct_heads(x: Node) -> Node:
    """Undoes the repetition of each head for a group of queries' heads."""
    if isinstance(x.view, Reshape | Expand) and x.rank >= 3:
        repeated = x.without(Reshape)
        if isinstance(repeated.view, Expand):
            source, batch, matrix = repeated.args[0], x.shape[:-3], x.shape[-2:]
            if repeated.shape[-2:] == matrix and repeated.shape[: len(batch)] == batch:
                heads = repeated.shape[len(batch) : -3]
                if repeated.rank >= x.rank and source.shape == (*batch, *heads, 1, *matrix):
                    return reshape(source, (*batch, math.prod(heads), *matrix))
    return x


def _causal_offset(mask: Node) -> int | None:
    """The offset of the triangle that a constant mask is, if it is one."""
    if mask.tensor is None:
        return None
    seen = mask.tensor
    if seen.is_floating_point():
        seen = mask.tensor == 0
        if not (seen | (mask.tensor == -math.inf)).all():
            return None
    offset = int(seen[(0,) * (mask.rank - 1)].sum()) - 1
    triangle = torch.ones(mask.shape[-2:], dtype=torch.bool).tril(offset)
    return offset if offset >= 0 and (seen == triangle).all() else None
