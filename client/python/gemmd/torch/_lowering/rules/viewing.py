"""The ops whose results share their argument's memory.

A rule takes the op's result on the meta device, the argument's shape and the other arguments. It
returns the views that lead to the result, or a list of such for a list of results.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gemmd.torch._lowering.rules.table import aten
from gemmd.torch._lowering.views import Expand, Permute, Reshape, Shape, Slice, View, padded

_Views = tuple[View, ...]


def _reshape(out: Tensor, *_: Any, **__: Any) -> _Views:
    return (Reshape(tuple(out.shape)),)


def _permute(out: Tensor, shape: Shape, dims: Sequence[int]) -> _Views:
    return (Permute(tuple(dim % len(shape) for dim in dims)),)


def _transpose(out: Tensor, shape: Shape, first: int = 0, second: int = -1) -> _Views:
    return (Permute.swapping(len(shape), first, second),)


def _expand(out: Tensor, shape: Shape, *_: Any, **__: Any) -> _Views:
    return Reshape(padded(shape, out.dim())), Expand(tuple(out.shape))


def _slice(
    out: Tensor,
    shape: Shape,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> _Views:
    return (Slice(dim % len(shape), range(shape[dim])[start:end:step]),)


def _select(out: Tensor, shape: Shape, dim: int, index: int) -> _Views:
    start = index % shape[dim]
    return *_slice(out, shape, dim, start, start + 1), *_reshape(out)


def _split(outs: Sequence[Tensor], shape: Shape, sizes: object, dim: int = 0) -> list[_Views]:
    edges = itertools.accumulate((out.shape[dim] for out in outs), initial=0)
    return [_slice(outs[0], shape, dim, *pair) for pair in itertools.pairwise(edges)]


def _unbind(outs: Sequence[Tensor], shape: Shape, dim: int = 0) -> list[_Views]:
    return [_select(out, shape, dim, index) for index, out in enumerate(outs)]


VIEW_RULES: dict[object, Callable[..., Any]] = {
    **dict.fromkeys(
        (
            aten.alias.default,
            aten.detach.default,
            aten.lift_fresh.default,
            aten.squeeze.default,
            aten.squeeze.dim,
            aten.squeeze.dims,
            aten.unsqueeze.default,
            aten.view.default,
            aten._reshape_alias.default,
            aten._unsafe_view.default,
        ),
        _reshape,
    ),
    aten.expand.default: _expand,
    aten.permute.default: _permute,
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.unbind.int: _unbind,
}
