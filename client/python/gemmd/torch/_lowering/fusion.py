"""Joins steps whose results nothing else needs."""

from collections.abc import Sequence
from typing import get_args

from gemmd._ops.products import Activation
from gemmd.torch._lowering import algebra
from gemmd.torch._lowering.nodes import LEAVES, Node, in_order, number_in, users_of
from gemmd.torch._lowering.views import Reshape, padded


def fused(roots: Sequence[Node]) -> list[Node]:
    """Nodes with the values of `roots`. Leaves stay as they are."""
    order = in_order(roots)
    fusion = _Fusion(users_of(order, roots))
    for node in order:
        fusion.visit(node)
    return [fusion.new[root] for root in roots]


class _Fusion:
    def __init__(self, users: dict[Node, list[Node | None]]) -> None:
        self._users = users
        self.new: dict[Node, Node] = {}

    def visit(self, node: Node) -> None:
        if node in self.new:
            return
        joined = None
        if node.op == "apply" and node.dtype.is_floating_point:
            joined = self._into_product(node) or self._into_norm(node)
        if not joined:
            args = tuple(one and self.new[one] for one in node.args)
            joined = node if args == node.args else algebra.with_args(node, args)
        self.new[node] = joined

    def _into_product(self, node: Node) -> Node | None:
        """A product computes `activation(alpha * a @ b + c + bias)`."""
        for position, operand in enumerate(node.args):
            product = self._own_product(operand)
            if not product or (operand.shape, operand.dtype) != (node.shape, node.dtype):
                continue
            joined: Node | None = None
            if node.applies(*get_args(Activation)):
                joined = algebra.with_args(
                    product, product.args, activation=node.settings["function"]
                )
            elif node.applies("add"):
                joined = _with_addend(product, self.new[node.args[1 - position]], node)
            elif node.applies("multiply", "divide") and position == 0:
                joined = _with_factor(product, node)
            if joined:
                return algebra.reshape(joined, node.shape)
        return None

    def _own_product(self, operand: Node) -> Node | None:
        """The product without an activation that it is, if it has no other use."""
        inner = operand.without(Reshape)
        product = self.new[inner].without(Reshape)
        alone = len(self._users[operand]) == len(self._users[inner]) == 1
        is_open = product.op == "gemm" and "activation" not in product.settings
        return product if alone and is_open else None

    def _into_norm(self, total: Node) -> Node | None:
        if not total.applies("add"):
            return None
        if any((one.shape, one.dtype) != (total.shape, total.dtype) for one in total.args):
            return None
        for norm in self._users[total]:
            if norm and norm.op == "rms_norm" and norm.args[0] is total:
                weight = norm.args[1]
                if weight is None or weight.base.op in LEAVES:
                    args = (*(self.new[one] for one in total.args), weight)
                    both = Node("add_rms_norm", args, norm.shape, norm.dtype, norm.settings)
                    self.new[norm] = algebra.result(both, 0, norm.shape, norm.dtype)
                    return algebra.result(both, 1, total.shape, total.dtype)
        return None


def _with_addend(product: Node, addend: Node, total: Node) -> Node | None:
    a, b, c, bias = product.args
    columns = product.shape[-1:]
    if addend.dtype != product.dtype:
        return None
    if not bias and total.shape[-1:] == columns and addend.shape == padded(columns, addend.rank):
        return algebra.with_args(product, [a, b, c, algebra.reshape(addend, columns)])
    if not c and addend.size == product.size:
        return algebra.with_args(product, [a, b, algebra.reshape(addend, product.shape), bias])
    return None


def _with_factor(product: Node, scaled: Node) -> Node | None:
    number = number_in(scaled.args[1])
    # With an alpha of 0 the operands are not read, so their NaNs would be lost.
    if any(product.args[2:]) or "alpha" in product.settings or not 1e-30 < abs(number or 0) < 1e30:
        return None
    alpha = number if scaled.applies("multiply") else 1 / number
    return algebra.with_args(product, product.args, alpha=alpha)
