"""Copies, fills and functions of elements, with PyTorch's promotion of types."""

import functools
from typing import Any

import torch
from torch import Tensor

from gemmd.torch._lowering.algebra import apply, convert, expand, filled, where
from gemmd.torch._lowering.idioms import holds
from gemmd.torch._lowering.nodes import Node
from gemmd.torch._lowering.rules.table import aten, lowers, require

_Operand = Node | float

_SAME_NAME = (
    *("abs", "ceil", "cos", "erf", "exp", "expm1", "floor", "floor_divide", "log", "log1p"),
    *("maximum", "minimum", "relu", "remainder", "rsqrt", "sigmoid", "silu", "sin", "sqrt"),
    "tanh",
)
_FUNCTIONS = {
    **{getattr(aten, name): name for name in _SAME_NAME},
    aten.bitwise_and: "and",
    aten.bitwise_or: "or",
    aten.bitwise_xor: "xor",
    aten.mul: "multiply",
    aten.neg: "negate",
    aten.pow: "power",
    aten.round.default: "round",
}
_COMPARISONS = {
    aten.eq: "equal",
    aten.ne: "not_equal",
    aten.lt: "less",
    aten.le: "less_equal",
    aten.gt: "greater",
    aten.ge: "greater_equal",
}
_LOGIC = {
    aten.logical_and: "and",
    aten.logical_not: "not",
    aten.logical_or: "or",
    aten.logical_xor: "xor",
}
_OF_BOOLEANS = {"add": "or", "multiply": "and"}


def typed(x: _Operand, dtype: torch.dtype) -> Node:
    return convert(x, dtype) if isinstance(x, Node) else filled(x, dtype)


def compute(function: str, dtype: torch.dtype, *operands: _Operand) -> Node:
    """A function in the arithmetic that PyTorch uses for a result of this type."""

    def operand(x: _Operand) -> Node:
        if not dtype.is_floating_point:
            return typed(x, dtype)
        if isinstance(x, Node) and x.dtype.is_floating_point and holds(dtype, x.dtype):
            return x
        is_scalar = not isinstance(x, Node) or not x.rank
        return typed(x, torch.promote_types(dtype, torch.float32) if is_scalar else dtype)

    if dtype == torch.bool:
        function = _OF_BOOLEANS.get(function, function)
    return apply(function, *map(operand, operands), dtype=dtype)


def _function(function: str, out: Tensor, *operands: _Operand) -> Node:
    return compute(function, out.dtype, *operands)


def _comparison(function: str, out: Tensor, *operands: _Operand) -> Node:
    x, y = (
        torch.empty(one.shape, dtype=one.dtype, device="meta") if isinstance(one, Node) else one
        for one in operands
    )
    dtype = torch.result_type(x, y)
    return apply(function, *(typed(one, dtype) for one in operands), dtype=torch.bool)


def _logic(function: str, out: Tensor, *operands: Node) -> Node:
    return apply(function, *(convert(one, torch.bool) for one in operands))


for _table, _rule in ((_FUNCTIONS, _function), (_COMPARISONS, _comparison), (_LOGIC, _logic)):
    for _operator, _name in _table.items():
        lowers(_operator)(functools.partial(_rule, _name))


@lowers(aten.clone, aten.lift_fresh_copy, aten._to_copy, reads=False)
def _copy(out: Tensor, x: Node, **_: Any) -> Node:
    return convert(x, out.dtype)


@lowers(aten.copy, aten.fill, aten.full, aten.full_like, reads=False)
def _fill(out: Tensor, like: object, value: _Operand, *_: Any, **__: Any) -> Node:
    return expand(typed(value, out.dtype), out.shape)


@lowers(aten.new_full, reads=False)
def _new_full(out: Tensor, like: Node, size: object, value: float, **_: Any) -> Node:
    return _fill(out, like, value)


@lowers(aten.ones, aten.ones_like, aten.new_ones, reads=False)
def _ones(out: Tensor, *_: Any, **__: Any) -> Node:
    return _fill(out, None, 1)


@lowers(aten.zero, aten.zeros, aten.zeros_like, aten.new_zeros, reads=False)
@lowers(aten.empty, aten.empty_like, aten.empty_permuted, aten.empty_strided, reads=False)
@lowers(aten.new_empty, aten.new_empty_strided, reads=False)
def _zeros(out: Tensor, *_: Any, **__: Any) -> Node:
    return _fill(out, None, 0)


@lowers(aten.add)
def _add(out: Tensor, x: _Operand, y: _Operand, alpha: float = 1) -> Node:
    return compute("add", out.dtype, x, scaled(y, alpha, out.dtype))


@lowers(aten.sub)
def _subtract(out: Tensor, x: _Operand, y: _Operand, alpha: float = 1) -> Node:
    return compute("subtract", out.dtype, x, scaled(y, alpha, out.dtype))


@lowers(aten.rsub)
def _subtract_from(out: Tensor, x: _Operand, y: _Operand, alpha: float = 1) -> Node:
    return _subtract(out, y, x, alpha)


def scaled(x: _Operand, factor: float, dtype: torch.dtype) -> _Operand:
    return x if factor == 1 else compute("multiply", dtype, x, factor)


@lowers(aten.div)
def _divide(out: Tensor, x: _Operand, y: _Operand, rounding_mode: str | None = None) -> Node:
    require(rounding_mode != "trunc" or out.is_floating_point() or out.dtype.is_signed)
    if rounding_mode != "trunc":
        return compute("floor_divide" if rounding_mode else "divide", out.dtype, x, y)
    if out.is_floating_point():
        return _truncate(out, compute("divide", out.dtype, x, y))
    sizes, signs = ([compute(name, out.dtype, one) for one in (x, y)] for name in ("abs", "sign"))
    return apply("multiply", apply("floor_divide", *sizes), apply("multiply", *signs))


@lowers(aten.sign)
def _sign(out: Tensor, x: Node) -> Node:
    """PyTorch's sign of NaN is 0, and the server's is NaN."""
    if x.dtype == torch.bool:
        return x
    sign = apply("sign", x)
    return _where(out, _is_nan(out, x), 0, sign) if x.dtype.is_floating_point else sign


@lowers(aten.trunc)
def _truncate(out: Tensor, x: Node) -> Node:
    return apply("multiply", apply("floor", apply("abs", x)), apply("sign", x))


@lowers(aten.reciprocal)
def _reciprocal(out: Tensor, x: Node) -> Node:
    return compute("divide", out.dtype, 1, x)


@lowers(aten.gelu)
def _gelu(out: Tensor, x: Node, approximate: str = "none") -> Node:
    return apply("gelu_tanh" if approximate == "tanh" else "gelu_erf", x)


@lowers(aten.bitwise_not)
def _invert(out: Tensor, x: Node) -> Node:
    if x.dtype == torch.bool:
        return apply("not", x)
    return compute("xor", x.dtype, x, -1 if x.dtype.is_signed else torch.iinfo(x.dtype).max)


@lowers(aten.isnan)
def _is_nan(out: Tensor, x: Node) -> Node:
    return apply("not_equal", x, x, dtype=torch.bool)


@lowers(aten.clamp, aten.clamp_min)
def _clamp(out: Tensor, x: Node, low: _Operand | None = None, high: _Operand | None = None) -> Node:
    x = x if low is None else compute("maximum", out.dtype, x, low)
    return x if high is None else compute("minimum", out.dtype, x, high)


@lowers(aten.clamp_max)
def _clamp_max(out: Tensor, x: Node, high: _Operand) -> Node:
    return _clamp(out, x, None, high)


@lowers(aten.where.self)
def _where(out: Tensor, condition: Node, x: _Operand, y: _Operand) -> Node:
    return where(convert(condition, torch.bool), typed(x, out.dtype), typed(y, out.dtype))


@lowers(aten.masked_fill)
def _masked_fill(out: Tensor, x: Node, mask: Node, value: _Operand) -> Node:
    return _where(out, mask, value, x)
