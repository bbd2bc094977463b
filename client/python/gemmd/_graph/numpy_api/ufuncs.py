"""Ufuncs, with NumPy's result types."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gemmd import _dtypes
from gemmd._graph.host import as_numpy, unwrapped
from gemmd._graph.numpy_api.base import NUMBERS, Steps, is_remote, require, stretched
from gemmd._graph.view import broadcast

_SAME_NAME = """add subtract multiply divide sqrt exp expm1 log log1p tanh sin cos sign floor ceil
    power floor_divide remainder minimum maximum equal not_equal less less_equal greater
    greater_equal"""
_FUNCTIONS: dict[np.ufunc, str] = {
    **{getattr(np, name): name for name in _SAME_NAME.split()},
    np.negative: "negate",
    np.absolute: "abs",
    np.fabs: "abs",
    np.rint: "round",
    np.logical_not: "not",
    np.bitwise_and: "and",
    np.bitwise_or: "or",
    np.bitwise_xor: "xor",
}
_ON_BOOLEANS: dict[np.ufunc, str] = {
    np.add: "or",
    np.multiply: "and",
    np.invert: "not",
    np.logical_and: "and",
    np.logical_or: "or",
    np.logical_xor: "xor",
}
_ON_COMPLEX = {np.add, np.subtract, np.multiply, np.divide, np.negative}
_ON_COMPLEX |= {np.positive, np.conjugate, np.square, np.reciprocal}


def _logical(function: str) -> Callable[..., Any]:
    return lambda steps, x, y: steps.apply(
        function, steps.apply("not_equal", x, 0), steps.apply("not_equal", y, 0)
    )


def _logarithm(base: int) -> Callable[..., Any]:
    return lambda steps, x: steps.apply("log", x, out_dtype=np.float64) / math.log(base)


def _reciprocal(steps: Steps, x: Any) -> Any:
    require(not _dtypes.is_integer(x.dtype))
    return steps.divide(1, x)


def _magnitude_is(comparison: str) -> Callable[..., Any]:
    return lambda steps, x: steps.apply(comparison, steps.apply("abs", x), math.inf)


# Those that the server has no function for. Each gives values that convert to the result's.
_COMPOSED: dict[np.ufunc, Callable[..., Any]] = {
    np.positive: lambda steps, x: steps.convert(x),
    np.conjugate: lambda steps, x: steps.convert(x.conj()),
    np.square: lambda steps, x: steps.multiply(x, x),
    np.reciprocal: _reciprocal,
    np.log2: _logarithm(2),
    np.log10: _logarithm(10),
    np.invert: lambda steps, x: steps.apply("xor", x, ~np.zeros((), x.dtype)),
    np.logical_and: _logical("and"),
    np.logical_or: _logical("or"),
    np.logical_xor: _logical("xor"),
    np.isnan: lambda steps, x: steps.apply("not_equal", x, x),
    np.isinf: _magnitude_is("equal"),
    np.isfinite: _magnitude_is("less"),
}


class Translation(NamedTuple):
    """A call of a ufunc.

    Attributes:
        function: The server's function for it, or "" if it takes several.
        dtype: The type of the result; None for the server's default.
    """

    ufunc: np.ufunc
    function: str
    arguments: list[Any]
    dtype: _dtypes.DType | None

    @staticmethod
    def of(ufunc: np.ufunc, inputs: Sequence[Any]) -> "Translation":
        if ufunc is np.power and type(inputs[1]) is int and inputs[1] == 2:
            ufunc = np.square if inputs[0].dtype.kind == "c" else ufunc
        require(ufunc in _FUNCTIONS or ufunc in _COMPOSED)
        arguments = [_argument(one) for one in inputs[: ufunc.nin]]
        types: list[Any] = [type(one) if type(one) in NUMBERS else one.dtype for one in arguments]
        function = _FUNCTIONS.get(ufunc, "")
        if any(isinstance(one, np.dtype) and one.isbuiltin == 2 for one in types):
            # The types of ml_dtypes follow the server's rules.
            own = _dtypes.promote(types[0], types[0]) if ufunc in (np.log2, np.log10) else None
            return Translation(ufunc, function, arguments, own)
        types = [_dtypes.BOOL if one is bool else one for one in types]
        *loop, dtype = ufunc.resolve_dtypes((*types, None))
        require(all(one in _dtypes.TO_WIRE for one in (*loop, dtype)))
        require(ufunc in _ON_COMPLEX or all(one.kind != "c" for one in loop))
        for index, one in enumerate(arguments):
            if isinstance(one, np.ndarray) and one.dtype in _dtypes.WIDENED:
                arguments[index] = one.astype(loop[index])
        exponent = arguments[-1]
        known = ufunc is np.power and dtype.kind == "i" and not is_remote(exponent)
        if known and np.min(exponent, initial=0) < 0:
            raise ValueError("integers cannot be raised to negative integer powers")
        if all(isinstance(one, np.dtype) and one == _dtypes.BOOL for one in types):
            function = _ON_BOOLEANS.get(ufunc, function)
            if dtype == _dtypes.BOOL and function in ("abs", "floor", "ceil"):
                ufunc, function = np.positive, ""
        return Translation(ufunc, function, arguments, dtype)

    def is_one_step(self, out: Any) -> bool:
        """Whether `apply` can give the result, or put it in `out`."""
        if not self.function or out is None:
            return bool(self.function)
        shape = broadcast(*(getattr(one, "shape", ()) for one in self.arguments))
        wraps = (
            self.dtype is not None and _dtypes.is_integer(self.dtype) and self.dtype != out.dtype
        )
        return bool(shape == out.shape and not wraps)

    def record(self, steps: Steps, out: Any = None) -> Any:
        if self.function:
            result = steps.apply(self.function, *self.arguments, out_dtype=self.dtype)
        else:
            result = _COMPOSED[self.ufunc](steps, *self.arguments)
        if self.dtype is not None and result.dtype != self.dtype:
            result = steps.convert(result, self.dtype)
        if out is None:
            return result
        if not _dtypes.holds_kind(out.dtype, result.dtype):
            raise TypeError(f"out is {out.dtype}, which cannot hold a {result.dtype} result")
        if broadcast(result.shape, out.shape) != out.shape:
            raise ValueError(f"out has shape {out.shape}, but the result has {result.shape}")
        return steps.convert(stretched(result, out.shape), out=out)


def record(steps: Steps, ufunc: np.ufunc, *inputs: Any) -> Any:
    return Translation.of(ufunc, inputs).record(steps)


def _argument(value: Any) -> Any:
    value = unwrapped(value)
    return value if type(value) in NUMBERS or is_remote(value) else as_numpy(value)
