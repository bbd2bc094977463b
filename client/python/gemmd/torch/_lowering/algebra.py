"""Constructors of nodes. Each gives the cheapest form that it knows of what is asked for."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gemmd.torch._lowering import idioms
from gemmd.torch._lowering.idioms import holds
from gemmd.torch._lowering.nodes import Node, folded, known, make, number_in
from gemmd.torch._lowering.views import (
    Expand,
    Permute,
    Reshape,
    Shape,
    Slice,
    View,
    padded,
    with_length,
)

# By function, the second operand that leaves the first as it is.
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1, "power": 1, "or": 0}
_COMMUTATIVE = ("add", "multiply", "and", "or")
_POWERS = {0.5: "sqrt", -0.5: "rsqrt"}
# What the rules do to indices, which are often constants.
_FOLDED = ("add", "multiply", "floor_divide")


def filled(number: Any, dtype: torch.dtype, shape: Shape = ()) -> Node:
    scalar = folded(f"{number!r} {dtype}", lambda: torch.full((), number, dtype=dtype))
    return expand(scalar, shape)


def counting(positions: range) -> Node:
    return folded(repr(positions), lambda: torch.tensor(positions, dtype=torch.int64))


def viewed(x: Node, view: View) -> Node:
    shape = view.shape_from(x.shape)
    if isinstance(view, Permute):
        if isinstance(x.view, Permute):
            return viewed(x.args[0], Permute(tuple(x.view.axes[axis] for axis in view.axes)))
        long = [axis for axis in view.axes if x.shape[axis] != 1]
        if long == sorted(long):
            return reshape(x, shape)
    elif shape == x.shape:
        return x
    if isinstance(view, Reshape) and isinstance(x.view, Reshape):
        return reshape(x.args[0], shape)
    if x.tensor is None:
        return make("view", [x], shape, x.dtype, view=view)
    if isinstance(view, Reshape) and not can_view(x.tensor, shape):
        return folded(repr(view), view.of_tensor, x)
    return make("view", [x], shape, x.dtype, view.of_tensor(x.tensor), view=view)


def can_view(tensor: torch.Tensor, shape: Shape) -> bool:
    try:
        tensor.view(shape)
    except RuntimeError:
        return False
    return True


def reshape(x: Node, shape: Sequence[int]) -> Node:
    return viewed(x, Reshape(tuple(shape)))


def permute(x: Node, axes: Sequence[int]) -> Node:
    return viewed(x, Permute(tuple(axes)))


def transpose(x: Node) -> Node:
    return viewed(x, Permute.swapping(x.rank))


def narrow(x: Node, axis: int, start: int, stop: int) -> Node:
    return viewed(x, Slice(axis, range(start, stop)))


def expand(x: Node, shape: Sequence[int]) -> Node:
    x = x.without(Expand)
    return viewed(reshape(x, padded(x.shape, len(shape))), Expand(tuple(shape)))


def convert(x: Node, dtype: torch.dtype) -> Node:
    if x.dtype == dtype:
        return x
    if isinstance(x.view, Expand):
        return expand(convert(x.args[0], dtype), x.shape)
    if known(x):
        return folded(str(dtype), lambda tensor: tensor.to(dtype), x)
    if x.op == "convert" and holds(x.dtype, x.args[0].dtype):
        return convert(x.args[0], dtype)
    if x.op == "rms_norm" and x.dtype == torch.float32 and dtype in idioms.NORM_TYPES:
        return make(x.op, x.args, x.shape, dtype, **x.settings)
    return make("convert", [x], x.shape, dtype)


def apply(function: str, *operands: Node, dtype: torch.dtype | None = None) -> Node:
    """One of the server's functions of elements. The default type is the first operand's."""
    dtype = dtype or operands[0].dtype
    shape = np.broadcast_shapes(*(one.shape for one in operands))
    return expand(_apply(function, [one.without(Expand) for one in operands], dtype), shape)


def _apply(function: str, operands: list[Node], dtype: torch.dtype) -> Node:
    if function in _FOLDED and known(*operands):
        return convert(folded(function, getattr(torch, function), *operands), dtype)
    if len(operands) == 2:
        if function in _COMMUTATIVE and known(operands[0]):
            operands.reverse()
        if simpler := _with_number(function, operands[0], number_in(operands[1]), dtype):
            return simpler
    shape = np.broadcast_shapes(*(one.shape for one in operands))
    node = make("apply", operands, shape, dtype, function=function)
    return idioms.recognized(node) or node


def _with_number(function: str, x: Node, number: Any, dtype: torch.dtype) -> Node | None:
    if number is None:
        return None
    if number == _NEUTRAL.get(function) or (function == "and" and number is True):
        return convert(x, dtype)
    if function == "power" and number == 2:
        return apply("multiply", x, x, dtype=dtype)
    if function == "power" and number in _POWERS:
        return apply(_POWERS[number], x, dtype=dtype)
    if function == "greater_equal" and idioms.is_index_below(x, number):
        return filled(False, dtype)
    return None


def where(condition: Node, x: Node, y: Node) -> Node:
    shape = np.broadcast_shapes(condition.shape, x.shape, y.shape)
    if (always := number_in(condition)) is not None:
        return expand(x if always else y, shape)
    operands = [one.without(Expand) for one in (condition, x, y)]
    computed = np.broadcast_shapes(*(one.shape for one in operands))
    return expand(make("where", operands, computed, x.dtype), shape)


def reduce(reduction: str, x: Node, axes: Sequence[int], dtype: torch.dtype) -> Node:
    """Over sorted axes, which keep a length of 1."""
    shape = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    lines, axis = merged(x, axes)
    reduced = with_length(lines.shape, axis, 1)
    return reshape(make("reduce", [lines], reduced, dtype, reduction=reduction, axis=axis), shape)


def merged(x: Node, axes: Sequence[int]) -> tuple[Node, int]:
    """`x` with sorted axes as one, and where: in their place, or first if they are apart."""
    if not axes:
        return reshape(x, (1, *x.shape)), 0
    first = axes[0]
    if axes[-1] - first >= len(axes):
        x, first = permute(x, [*axes, *(one for one in range(x.rank) if one not in axes)]), 0
    end = first + len(axes)
    return reshape(x, (*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:])), first


def take(x: Node, indices: Node, axis: int, wrap_negative: bool = False) -> Node:
    shape = with_length(x.shape, axis, *indices.shape)
    if indices.tensor is not None and indices.size <= x.shape[axis]:
        first = int(indices.tensor.flatten()[0])
        stop = first + indices.size
        run = torch.arange(first, stop, dtype=indices.dtype)
        if first >= 0 and stop <= x.shape[axis] and torch.equal(indices.tensor.flatten(), run):
            return reshape(narrow(x, axis, first, stop), shape)
    if known(x, indices) and wrap_negative:
        return folded(f"take {axis}", lambda x, at: x[(*[slice(None)] * axis, at)], x, indices)
    return make("take", [x, indices], shape, x.dtype, axis=axis, wrap_negative=wrap_negative)


def scatter(x: Node, indices: Node, updates: Node, axis: int, wrap_negative: bool = False) -> Node:
    """`indices` is a vector, and `updates` has the shape that `take` would give."""
    if known(x, indices, updates) and not wrap_negative:
        sources = x, indices, updates
        return folded(f"scatter {axis}", lambda x, at, new: x.index_copy(axis, at, new), *sources)
    settings: dict[str, Any] = {"axis": axis, "wrap_negative": wrap_negative}
    return make("scatter", [x, indices, updates], x.shape, x.dtype, **settings)


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    if len(parts) == 1:
        return parts[0]
    shape = with_length(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return make("concatenate", parts, shape, parts[0].dtype, axis=axis)


def product(a: Node, b: Node) -> Node:
    """Of matrices or batches. Its other arguments, which `fusion` fills, are C and the bias."""
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if (single := b.without(Expand)).shape == padded(b.shape[-2:], b.rank):
        b = reshape(single, b.shape[-2:])
    if b.rank == 2:  # One product for the whole batch.
        rows = math.prod(shape[:-1])
        a = reshape(expand(a, (*shape[:-1], a.shape[-1])), (rows, a.shape[-1]))
        return reshape(make("gemm", [a, b, None, None], (rows, shape[-1]), a.dtype), shape)
    return make("gemm", [a, b, None, None], shape, a.dtype)


def result(node: Node, index: int, shape: Sequence[int], dtype: torch.dtype) -> Node:
    return make("result", [node], shape, dtype, index=index)


def with_args(node: Node, args: Sequence[Node | None], **settings: Any) -> Node:
    """A node of its own that is otherwise like `node`."""
    return dataclasses.replace(node, args=tuple(args), settings=node.settings | settings)
