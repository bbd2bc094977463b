"""Ops that combine the elements along axes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmd.torch._lowering import experts
from gemmd.torch._lowering.algebra import apply, convert, merged, reduce, result, viewed
from gemmd.torch._lowering.idioms import holds
from gemmd.torch._lowering.nodes import Node, make
from gemmd.torch._lowering.rules.elements import compute
from gemmd.torch._lowering.rules.table import aten, lowers, require
from gemmd.torch._lowering.views import Permute

_Dims = int | Sequence[int] | None

_MOST_PICKS = 2048  # Of `TopKOp`.
_REDUCTIONS = {
    aten.amax: "maximum",
    aten.amin: "minimum",
    aten.max.default: "maximum",
    aten.min.default: "minimum",
    aten.argmax: "argmax",
    aten.argmin: "argmin",
    aten.mean: "mean",
    aten.prod: "product",
    aten.sum: "sum",
}
_OF_BOOLEANS = {"sum": "any", "product": "all"}


def axes_of(x: Node, dims: _Dims) -> list[int]:
    """Sorted. None, or none at all, stands for every axis."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(dim % x.rank for dim in listed) if x.rank else []


def _as_type(x: Node, dtype: torch.dtype | None) -> Node:
    """What an op's `dtype` argument does to its operand, where that changes any value."""
    return x if dtype is None or holds(dtype, x.dtype) else convert(x, dtype)


def _reduce(
    reduction: str,
    out: Tensor,
    x: Node,
    dims: _Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Node:
    x, axes = _as_type(x, dtype), axes_of(x, dims)
    if out.dtype == torch.bool:
        reduction = _OF_BOOLEANS.get(reduction, reduction)
    if reduction == "sum" and axes == [1] and (fused := experts.weighted_sum(x)):
        return make(fused.op, fused.args, fused.shape, out.dtype)
    return reduce(reduction, x, axes, out.dtype)


def _test(reduction: str, out: Tensor, x: Node, dims: _Dims = None, keepdim: bool = False) -> Node:
    axes = [] if dims == [] else axes_of(x, dims)
    return convert(reduce(reduction, x, axes, torch.bool), out.dtype)


def _extreme(reductions: Sequence[str], outs: Sequence[Tensor], *arguments: Any) -> list[Node]:
    return [_reduce(*pair, *arguments) for pair in zip(reductions, outs, strict=True)]


for _operator, _name in _REDUCTIONS.items():
    lowers(_operator)(functools.partial(_reduce, _name))
lowers(aten.any)(functools.partial(_test, "any"))
lowers(aten.all)(functools.partial(_test, "all"))
lowers(aten.max.dim)(functools.partial(_extreme, ("maximum", "argmax")))
lowers(aten.min.dim)(functools.partial(_extreme, ("minimum", "argmin")))


@lowers(aten.cumsum)
def _running_sum(out: Tensor, x: Node, dim: int, dtype: torch.dtype | None = None) -> Node:
    lines, axis = merged(_as_type(x, dtype), axes_of(x, dim))
    return make("reduce", [lines], lines.shape, out.dtype, reduction="running_sum", axis=axis)


@lowers(aten.linalg_vector_norm)
def _norm(out: Tensor, x: Node, order: float = 2, dims: _Dims = None, *_: Any, **__: Any) -> Node:
    axes, wide = axes_of(x, dims), torch.promote_types(out.dtype, torch.float32)
    if order == 2:
        return apply("sqrt", reduce("sum_of_squares", x, axes, wide), dtype=out.dtype)
    require(order in (1, math.inf))
    return reduce("sum" if order == 1 else "maximum", apply("abs", x), axes, out.dtype)


def moments(x: Node, axes: Sequence[int], correction: float = 0) -> tuple[Node, Node]:
    """The variance and the mean, in float32 or wider."""
    wide = torch.promote_types(x.dtype, torch.float32)
    mean = reduce("mean", x, axes, wide)
    squares = reduce("sum_of_squares", compute("subtract", wide, x, mean), axes, wide)
    return compute("divide", wide, squares, max(x.size // mean.size - correction, 0)), mean


@lowers(aten.var_mean.correction)
def _variance_and_mean(
    outs: Sequence[Tensor],
    x: Node,
    dims: _Dims = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> list[Node]:
    both = moments(x, axes_of(x, dims), 1 if correction is None else correction)
    return [convert(one, x.dtype) for one in both]


@lowers(aten.var.correction)
def _variance(out: Tensor, *arguments: Any, **settings: Any) -> Node:
    return _variance_and_mean([out], *arguments, **settings)[0]


@lowers(aten.topk)
def _top_k(
    outs: Sequence[Tensor], x: Node, k: int, dim: int = -1, largest: bool = True, *_: Any
) -> list[Node]:
    require(x.rank and k <= _MOST_PICKS and x.dtype != torch.bool)
    require(largest or x.dtype.is_floating_point)
    swap = Permute.swapping(x.rank, dim, -1)
    rows = viewed(x if largest else apply("negate", x), swap)
    shape = (*rows.shape[:-1], k)
    both = make("top_k", [rows], shape, x.dtype, k=k)
    scores, indices = (result(both, index, shape, out.dtype) for index, out in enumerate(outs))
    return [viewed(scores if largest else apply("negate", scores), swap), viewed(indices, swap)]
