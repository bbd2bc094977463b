"""NumPy's reductions and statistics."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gemmd import _dtypes
from gemmd._graph.numpy_api.base import Steps, operand, require
from gemmd._graph.view import OPEN, size_of

# Of uint8, these give uint64 in NumPy and int64 on the server.
UNSIGNED = (np.sum, np.prod, np.cumsum)
# What the methods `reduce` and `accumulate` of a ufunc are.
OF_UFUNCS: dict[tuple[np.ufunc, str], Callable[..., Any]] = {
    (np.add, "reduce"): np.sum,
    (np.multiply, "reduce"): np.prod,
    (np.maximum, "reduce"): np.max,
    (np.minimum, "reduce"): np.min,
    (np.logical_or, "reduce"): np.any,
    (np.logical_and, "reduce"): np.all,
    (np.add, "accumulate"): np.cumsum,
}


def _real(a: object) -> Any:
    array = operand(a, quantized=True)
    require(array.dtype.kind != "c")
    return array


def _total(
    reduction: str,
    steps: Steps,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
) -> Any:
    array = _real(a) if reduction == "running_sum" else operand(a, quantized=True)
    require(out is None)
    if dtype is not None:
        dtype = _dtypes.native(dtype)
        require(dtype in _dtypes.TO_WIRE and dtype != _dtypes.BOOL)
        require(reduction != "mean" or not _dtypes.is_integer(dtype))
        require(dtype.kind == "c" or array.dtype.kind != "c")
        if not (_dtypes.holds_kind(dtype, array.dtype) and _dtypes.holds_kind(array.dtype, dtype)):
            array = steps.convert(operand(array), dtype)  # The server adds by the input's kind.
    return steps.reduce(reduction, array, axis, keepdims, out_dtype=dtype)


def _choice(
    reduction: str, steps: Steps, a: Any, axis: Any = None, out: None = None, keepdims: bool = False
) -> Any:
    require(out is None)
    return steps.reduce(reduction, _real(a), axis, keepdims)


def _count_nonzero(steps: Steps, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return steps.reduce("sum", steps.apply("not_equal", operand(_real(a)), 0), axis, keepdims)


def _spread(
    root: bool,
    steps: Steps,
    a: Any,
    axis: Any = None,
    dtype: None = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
) -> Any:
    """The variance, or its `root`."""
    array = operand(_real(a))
    axes = range(array.ndim) if axis is None else normalize_axis_tuple(axis, array.ndim)
    count = size_of([array.shape[one] for one in axes])
    require(dtype is None and out is None and (not ddof if count is OPEN else count > ddof))
    result = _float_type(array)
    mean = steps.reduce("mean", array, axis, True, out_dtype=_dtypes.promote(result, _dtypes.F32))
    deviations = steps.subtract(array, mean)
    if count is OPEN:
        variance = steps.reduce("mean", deviations * deviations, axis, keepdims)
    else:
        squares = steps.reduce("sum_of_squares", deviations, axis, keepdims, out_dtype=np.float64)
        variance = squares / float(count - ddof)
    return (
        steps.apply("sqrt", variance, out_dtype=result) if root else steps.convert(variance, result)
    )


def _norm(
    steps: Steps,
    x: Any,
    ord: Any = None,  # noqa: A002 - NumPy's name.
    axis: Any = None,
    keepdims: bool = False,
) -> Any:
    array = _real(x)
    dtype = _float_type(array)
    rank = array.ndim if axis is None else len(normalize_axis_tuple(axis, array.ndim))
    if _dtypes.is_integer(array.dtype) and not array.quantized:
        array = steps.convert(array, dtype)
    if (ord is None and (axis is None or rank in (1, 2))) or (ord, rank) in ((2, 1), ("fro", 2)):
        squares = steps.reduce("sum_of_squares", array, axis, keepdims, out_dtype=np.float64)
        return steps.apply("sqrt", squares, out_dtype=dtype)
    reduction = {1: "sum", math.inf: "maximum", -math.inf: "minimum"}.get(ord)
    require(reduction and rank == 1 and 0 not in array.shape)
    return steps.reduce(reduction, steps.apply("abs", operand(array)), axis, keepdims)


def _float_type(array: Any) -> _dtypes.DType:
    dtype: _dtypes.DType = array.dtype
    if array.quantized or dtype in _dtypes.NARROW_FLOATS:
        return _dtypes.F32
    return _dtypes.F64 if _dtypes.is_integer(dtype) else dtype


REDUCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.sum: functools.partial(_total, "sum"),
    np.prod: functools.partial(_total, "product"),
    np.mean: functools.partial(_total, "mean"),
    np.cumsum: functools.partial(_total, "running_sum"),
    np.max: functools.partial(_choice, "maximum"),
    np.amax: functools.partial(_choice, "maximum"),
    np.min: functools.partial(_choice, "minimum"),
    np.amin: functools.partial(_choice, "minimum"),
    np.argmax: functools.partial(_choice, "argmax"),
    np.argmin: functools.partial(_choice, "argmin"),
    np.any: functools.partial(_choice, "any"),
    np.all: functools.partial(_choice, "all"),
    np.count_nonzero: _count_nonzero,
    np.var: functools.partial(_spread, False),
    np.std: functools.partial(_spread, True),
    np.linalg.norm: _norm,
}
