"""Mixtures of experts, without their sorting.

For PyTorch's grouped product a model sorts its rows by expert, and afterwards puts them back. The
server's grouped product takes an expert for each row, in any order. So when a result is put back,
all that lies between is rebuilt on the rows as they were, and the sort is no longer needed.
"""

import torch

from gemmd.torch._lowering import algebra
from gemmd.torch._lowering.idioms import is_index_below
from gemmd.torch._lowering.nodes import Node, make
from gemmd.torch._lowering.views import Permute, Reshape, Slice, padded

aten = torch.ops.aten
_DEPTH = 64


class _NotByRowError(Exception):
    """A value's rows depend on their order."""


def by_offsets(rows: Node, matrices: Node, offsets: Node) -> Node:
    """`offsets` has the end of each matrix's rows."""
    if offsets.op == "reduce" and offsets.settings["reduction"] == "running_sum":
        sizes = offsets.args[0]
    else:
        earlier = [algebra.narrow(offsets, 0, 0, offsets.size - 1)] if offsets.size > 1 else []
        starts = algebra.concatenate([algebra.filled(0, offsets.dtype, (1,)), *earlier], 0)
        sizes = algebra.apply("subtract", offsets, starts)
    shape = rows.shape[0], matrices.shape[-1]
    return make("gemm_grouped", [rows, matrices, sizes, None, None], shape, rows.dtype)


def by_picks(a: Node, b: Node) -> Node | None:
    """`a @ b`, if it multiplies vectors by matrices that are picked out of a stack for each."""
    if a.rank != 3 or b.rank != 3 or a.shape[0] != b.shape[0]:
        return None
    for vectors, picked in ((a, b), (algebra.transpose(b), algebra.transpose(a))):
        swapped = picked.view == Permute.swapping(3)
        taken = picked.args[0] if swapped else picked
        if vectors.shape[1] != 1 or taken.op != "take" or taken.settings["axis"] != 0:
            continue
        stack, ids = taken.args
        if ids.rank == 1 and is_index_below(ids, stack.shape[0]):
            rows = algebra.reshape(vectors, (ids.size, vectors.shape[2]))
            return _routed(rows, algebra.transpose(stack) if swapped else stack, ids)
    return None


def put_back(rows: Node, indices: Node) -> Node | None:
    """`rows[indices]`, if that undoes a sort which can be left out."""
    if indices.op != "scatter" or indices.shape != rows.shape[:1]:
        return None
    _, order, places = indices.args
    sort = _call_behind(order, aten.sort)
    if sort is None or order.settings["index"] != 1 or sort.args[0].shape != indices.shape:
        return None
    if any(one is True for one in sort.settings["call"].values()):  # It may be descending.
        return None
    if places.tensor is None or not torch.equal(places.tensor, torch.arange(indices.size)):
        return None
    try:
        return _Unsorting(sort).of(rows, _DEPTH)
    except _NotByRowError:
        return None


def weighted_sum(picks: Node) -> Node | None:
    """The sum of tokens x picks x columns over its picks, as part of the product before it."""
    weighted = picks.without(Reshape)
    if picks.rank != 3 or not weighted.applies("multiply"):
        return None
    tokens, count, columns = picks.shape
    for product, weights in (weighted.args, weighted.args[::-1]):
        if (
            product.op == "gemm_grouped"
            and product.args[3] is not None
            and product.args[4] is None
            and (product.shape, weights.shape) == ((tokens * count, columns), (tokens * count, 1))
            and product.args[0].shape[0] == tokens * count
            and weights.dtype.is_floating_point
        ):
            routing = [algebra.reshape(one, (tokens, count)) for one in (product.args[3], weights)]
            return make(product.op, [*product.args[:3], *routing], (tokens, columns), picks.dtype)
    return None


class _Unsorting:
    """For a node that is `x[order]`, finds x."""

    def __init__(self, sort: Node) -> None:
        self._sort = sort
        self._keys: Node = sort.args[0]
        self._found: dict[Node, Node] = {}

    def of(self, node: Node, depth: int) -> Node:
        if not depth or node.shape[:1] != self._keys.shape:
            raise _NotByRowError
        if node not in self._found:
            self._found[node] = self._rebuilt(node, depth - 1)
        return self._found[node]

    def _rebuilt(self, node: Node, depth: int) -> Node:
        view, count = node.view, self._keys.size
        if node.op == "result" and node.args[0] is self._sort:
            return algebra.counting(range(count)) if node.settings["index"] else self._keys
        if node.op == "take" and node.settings["axis"] == 0 and node.args[1].rank:
            return algebra.take(node.args[0], self.of(node.args[1], depth), **node.settings)
        if node.op == "convert":
            return algebra.convert(self.of(node.args[0], depth), node.dtype)
        if node.op in ("apply", "where"):
            operands = [
                one if padded(one.shape, node.rank)[0] == 1 else self._aligned(one, node, depth)
                for one in node.args
            ]
            if node.op == "where":
                return algebra.where(*operands)
            return algebra.apply(node.settings["function"], *operands, dtype=node.dtype)
        if view and not (
            (isinstance(view, Slice) and view.axis == 0)
            or (isinstance(view, Permute) and view.axes[0] != 0)
        ):
            return algebra.viewed(self.of(node.args[0], depth), view)
        if node.op == "gemm_grouped" and self._counts_keys(node.args[2], node.args[1].shape[0]):
            return _routed(self.of(node.args[0], depth), node.args[1], self._keys)
        raise _NotByRowError

    def _aligned(self, operand: Node, node: Node, depth: int) -> Node:
        if operand.rank != node.rank:
            raise _NotByRowError
        return self.of(operand, depth)

    def _counts_keys(self, sizes: Node | None, experts: int) -> bool:
        """Whether `sizes` says how many of the keys name each expert."""
        histogram = sizes and _call_behind(_before_converting(sizes), aten.histc)
        if not histogram or histogram.settings["call"].values() != [experts, 0, experts - 1]:
            return False
        counted = _before_converting(histogram.args[0])
        keys = self._keys, algebra.result(self._sort, 0, self._keys.shape, self._keys.dtype)
        return counted in keys and is_index_below(self._keys, experts)


def _routed(rows: Node, matrices: Node, ids: Node) -> Node:
    tokens, picks = _by_token(rows)
    operands = [tokens, matrices, None, algebra.reshape(ids, (ids.size // picks, picks)), None]
    return make("gemm_grouped", operands, (ids.size, matrices.shape[-1]), rows.dtype)


def _by_token(rows: Node) -> tuple[Node, int]:
    """The rows without their repetition, and how many times each was there."""
    if rows.op == "take" and rows.settings["axis"] == 0:
        tokens, indices = rows.args
        picks = rows.shape[0] // tokens.shape[0]
        repeated = torch.arange(tokens.shape[0]).repeat_interleave(picks)
        if indices.tensor is not None and torch.equal(indices.tensor, repeated):
            return tokens, picks
    return rows, 1


def _before_converting(node: Node) -> Node:
    """Counts and indices are the same in any type of 32 bits or more."""
    while node.op == "convert" and node.dtype.itemsize >= 4:
        node = node.args[0]
    return node


def _call_behind(node: Node, operator: object) -> Node | None:
    call: Node = node.args[0] if node.op == "result" else node
    found = call.op == "local" and call.settings["call"].operator.overloadpacket is operator
    return call if found else None
