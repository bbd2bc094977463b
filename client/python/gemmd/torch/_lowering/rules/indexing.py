"""Ops that pick, replace and join elements."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmd.torch._lowering import experts
from gemmd.torch._lowering.algebra import (
    apply,
    concatenate,
    convert,
    counting,
    expand,
    filled,
    merged,
    narrow,
    permute,
    reshape,
    scatter,
    take,
    where,
)
from gemmd.torch._lowering.nodes import Node, make
from gemmd.torch._lowering.rules.elements import typed
from gemmd.torch._lowering.rules.table import aten, lowers, require
from gemmd.torch._lowering.views import Permute, padded, with_length

_MASKS = (torch.bool, torch.uint8)


@lowers(aten.embedding)
def _embedding(out: Tensor, table: Node, indices: Node, *_: Any) -> Node:
    return take(table, indices, 0)


@lowers(aten.index_select)
def _index_select(out: Tensor, x: Node, dim: int, indices: Node) -> Node:
    require(x.rank)
    return take(x, indices, dim % x.rank)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(out: Tensor, x: Node, indices: Sequence[Node | None]) -> Node:
    lines, axis, places = _flat_index(x, indices)
    put_back = experts.put_back(lines, places) if axis == 0 else None
    return put_back or take(lines, places, axis, wrap_negative=True)


@lowers(aten.index_put)
def _index_put(
    out: Tensor, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False
) -> Node:
    require(not accumulate)
    values, first = convert(values, x.dtype), indices[0]
    if len(indices) == 1 and first and first.dtype in _MASKS and values.size == 1:
        mask = reshape(convert(first, torch.bool), first.shape + (1,) * (x.rank - first.rank))
        return where(mask, reshape(values, ()), x)
    lines, axis, places = _flat_index(x, indices)
    picked = with_length(lines.shape, axis, *places.shape)
    values = expand(reshape(values, values.shape[-len(picked) :] if picked else ()), picked)
    updates = reshape(values, with_length(lines.shape, axis, places.size))
    replaced = scatter(lines, reshape(places, (places.size,)), updates, axis, wrap_negative=True)
    axes = _indexed_axes(indices)
    if axes[-1] - axes[0] < len(axes):
        return replaced
    moved = Permute((*axes, *(one for one in range(x.rank) if one not in axes)))
    return permute(reshape(replaced, moved.shape_from(x.shape)), moved.inverse().axes)


def _indexed_axes(indices: Sequence[Node | None]) -> list[int]:
    return [axis for axis, one in enumerate(indices) if one]


def _flat_index(x: Node, indices: Sequence[Node | None]) -> tuple[Node, int, Node]:
    """`x` with its indexed axes as one, where that is, and the indices along it."""
    axes, given = _indexed_axes(indices), [one for one in indices if one]
    require(all(one.dtype not in _MASKS for one in given))
    lines, axis = merged(x, axes)
    if len(given) == 1:
        return lines, axis, given[0]
    terms = []
    for position, one in enumerate(given):
        length, *later = (x.shape[each] for each in axes[position:])
        stride = math.prod(later)
        # Looking the offsets up checks each index against its own axis.
        terms.append(take(counting(range(0, length * stride, stride)), one, 0, wrap_negative=True))
    return lines, axis, functools.reduce(functools.partial(apply, "add"), terms)


@lowers(aten.index_copy)
def _index_copy(out: Tensor, x: Node, dim: int, indices: Node, source: Node) -> Node:
    require(x.rank and source.rank)
    return scatter(x, reshape(indices, (indices.size,)), source, dim % x.rank)


@lowers(aten.slice_scatter)
def _slice_scatter(
    out: Tensor,
    x: Node,
    source: Node,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Node:
    places = counting(range(x.shape[dim])[start:end:step])
    return scatter(x, places, convert(source, x.dtype), dim % x.rank)


@lowers(aten.select_scatter)
def _select_scatter(out: Tensor, x: Node, source: Node, dim: int, index: int) -> Node:
    start, line = index % x.shape[dim], reshape(source, with_length(x.shape, dim % x.rank, 1))
    return _slice_scatter(out, x, line, dim, start, start + 1)


@lowers(aten.gather)
def _gather(out: Tensor, x: Node, dim: int, indices: Node, **_: Any) -> Node:
    require(x.rank and x.rank == indices.rank)
    axis = dim % x.rank
    x = _corner(x, with_length(indices.shape, axis, x.shape[axis]))
    return make("take_along_axis", [x, indices], indices.shape, x.dtype, axis=axis)


@lowers(aten.scatter.src, aten.scatter.value)
def _scatter(out: Tensor, x: Node, dim: int, indices: Node, source: Node | float) -> Node:
    require(x.rank and x.rank == indices.rank)
    axis = dim % x.rank
    require(with_length(indices.shape, axis) == with_length(x.shape, axis))
    updates = typed(source, x.dtype)
    updates = _corner(updates, indices.shape) if updates.rank else expand(updates, indices.shape)
    return make("scatter_along_axis", [x, indices, updates], x.shape, x.dtype, axis=axis)


def _corner(x: Node, shape: Sequence[int]) -> Node:
    for axis, length in enumerate(shape):
        x = narrow(x, axis, 0, length)
    return x


@lowers(aten.flip)
def _flip(out: Tensor, x: Node, dims: Sequence[int]) -> Node:
    for dim in dims if x.rank else ():
        x = take(x, counting(range(x.shape[dim])[::-1]), dim % x.rank)
    return x


@lowers(aten.cat)
def _concatenate(out: Tensor, parts: Sequence[Node], dim: int = 0) -> Node:
    return concatenate([convert(one, out.dtype) for one in parts if one.size], dim % out.dim())


@lowers(aten.repeat)
def _repeat(out: Tensor, x: Node, repeats: Sequence[int]) -> Node:
    once, whole = [], []
    for count, length in zip(repeats, padded(x.shape, len(repeats)), strict=True):
        once += [1, length] if count > 1 else [length]
        whole += [count, length] if count > 1 else [length]
    return expand(reshape(x, once), whole)


@lowers(aten.constant_pad_nd)
def _pad(out: Tensor, x: Node, widths: Sequence[int], value: float = 0) -> Node:
    for index, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        x = pad_axis(x, x.rank - 1 - index, before, after, value)
    return x


def pad_axis(x: Node, axis: int, before: int, after: int, value: float = 0) -> Node:
    """A negative width cuts."""
    x = narrow(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
    first, last = (
        filled(value, x.dtype, with_length(x.shape, axis, max(width, 0)))
        for width in (before, after)
    )
    return concatenate([part for part in (first, x, last) if part.size], axis)
