"""Formulas that models spell out in several ops, and that the server has as one."""

import itertools
import math

import torch
from numpy.polynomial import Polynomial

from gemmd.torch._lowering.nodes import Node, make, number_in
from gemmd.torch._lowering.views import Expand, Permute, Reshape, Slice, padded

NORM_TYPES = (torch.float32, torch.float16, torch.bfloat16)

_DEPTH = 5  # No formula here is nested more deeply.
_ROOT = math.sqrt(2 / math.pi)
# x * scale * (offset + gate(polynomial of x)), by (scale, offset, gate).
_GATED: dict[tuple[float, float, str], tuple[str, tuple[float, ...]]] = {
    (0.5, 1, "tanh"): ("gelu_tanh", (0, _ROOT, 0, 0.044715 * _ROOT)),
    (0.5, 1, "erf"): ("gelu_erf", (0, math.sqrt(0.5))),
    (1, 0, "sigmoid"): ("silu", (0, 1)),
}


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether converting to `wide` is sure to change no value."""
    alike = wide.is_floating_point == narrow.is_floating_point
    return narrow == torch.bool or (alike and torch.promote_types(wide, narrow) == wide)


def is_index_below(node: Node, limit: float) -> bool:
    """Whether its elements are sure to be from 0 up to, but not including, `limit`."""
    picked = node.without(Reshape, Permute, Slice, Expand)
    if picked.applies("minimum", "maximum"):
        bound = number_in(picked.args[1])
        return bound is not None and 0 <= bound < limit and is_index_below(picked.args[0], limit)
    if picked.op == "concatenate":
        return all(is_index_below(one, limit) for one in picked.args)
    if picked.settings.get("reduction") in ("argmax", "argmin"):
        return bool(picked.args[0].shape[picked.settings["axis"]] <= limit)
    if picked.op != "result" or picked.args[0].op != "top_k" or picked.settings["index"] != 1:
        return False
    return bool(picked.args[0].args[0].shape[-1] <= limit)


def recognized(node: Node) -> Node | None:
    """The one step that an elementwise node and its operands amount to."""
    if not node.applies("multiply", "divide") or not node.dtype.is_floating_point:
        return None
    found = _activation(node) or _rms_norm(node) or _weighted_norm(node)
    return found if found and found.shape == node.shape else None


def _activation(node: Node) -> Node | None:
    scale, factors = _factors(node, _DEPTH)
    if len(factors) != 2:
        return None
    for x, other in itertools.permutations(factors):
        gate, offset = _plus_number(other)
        if gate.op == "apply" and (found := _GATED.get((scale, offset, gate.settings["function"]))):
            function, expected = found
            inner = _polynomial(gate.args[0], x, _DEPTH)
            if inner is not None and len(inner.coef) == len(expected):
                pairs = zip(inner.coef, expected, strict=True)
                if all(math.isclose(*pair, rel_tol=1e-7) for pair in pairs):
                    return make("apply", [x], x.shape, node.dtype, function=function)
    return None


def _factors(node: Node, depth: int) -> tuple[float, list[Node]]:
    if (number := number_in(node)) is not None:
        return number, []
    if not depth or not node.applies("multiply"):
        return 1, [node]
    (a, first), (b, second) = (_factors(one, depth - 1) for one in node.args)
    return a * b, first + second


def _plus_number(node: Node) -> tuple[Node, float]:
    if node.applies("add") and (number := number_in(node.args[1])) is not None:
        return node.args[0], number
    return node, 0


def _polynomial(node: Node, x: Node, depth: int) -> Polynomial | None:
    if node is x:
        return Polynomial([0, 1])
    if (number := number_in(node)) is not None:
        return Polynomial([float(number)])
    if not depth or not node.applies("add", "multiply", "divide", "power"):
        return None
    a, b = (_polynomial(one, x, depth - 1) for one in node.args)
    if a is None or b is None:
        return None
    if node.applies("add", "multiply"):
        return a + b if node.applies("add") else a * b
    number = number_in(node.args[1])
    if node.applies("power"):
        return a**3 if number == 3 else None
    return Polynomial(a.coef / number) if number else None


def _rms_norm(node: Node) -> Node | None:
    root = "rsqrt" if node.applies("multiply") else "sqrt"
    for x, factor in itertools.permutations(node.args) if root == "rsqrt" else [node.args]:
        if not factor.applies(root):
            continue
        mean, epsilon = _plus_number(factor.args[0])
        if mean.op != "reduce" or mean.settings != {"reduction": "mean", "axis": x.rank - 1}:
            continue
        square, source = mean.args[0], _before_widening(x)
        if (
            square.applies("multiply")
            and all(_before_widening(one) is source for one in square.args)
            and {source.dtype, node.dtype} <= set(NORM_TYPES)
            and 0 <= epsilon < math.inf
        ):
            return make("rms_norm", [source, None], x.shape, node.dtype, epsilon=epsilon)
    return None


def _weighted_norm(node: Node) -> Node | None:
    if not node.applies("multiply") or node.dtype not in NORM_TYPES:
        return None
    for norm, weight in itertools.permutations(node.args):
        if (
            norm.op == "rms_norm"
            and norm.args[1] is None
            and weight.shape == padded(norm.shape[-1:], weight.rank)
            and weight.dtype in NORM_TYPES
        ):
            return make(norm.op, [norm.args[0], weight], norm.shape, node.dtype, **norm.settings)
    return None


def _before_widening(node: Node) -> Node:
    source = node.args[0] if node.op == "convert" else node
    return source if source.dtype.is_floating_point and holds(node.dtype, source.dtype) else node
