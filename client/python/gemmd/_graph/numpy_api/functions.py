"""The table of NumPy's functions that run on the server, and those that rearrange or select."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gemmd import _dtypes
from gemmd._graph.numpy_api import indexing, ufuncs
from gemmd._graph.numpy_api.base import (
    Steps,
    UnsupportedError,
    is_remote,
    operand,
    operand_or_number,
    require,
    reshaped,
)
from gemmd._graph.numpy_api.products import PRODUCTS
from gemmd._graph.numpy_api.reductions import REDUCTIONS

# These look at no element.
OF_THE_FORM = (
    *(np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj),
    *(np.empty_like, np.zeros_like, np.ones_like),
)


def record(
    steps: Steps, function: Callable[..., Any], arguments: tuple[Any, ...], settings: dict[str, Any]
) -> Any:
    require(function in _FUNCTIONS)
    try:
        _signature(function).bind(steps, *arguments, **settings)
    except TypeError:  # It has an argument that only NumPy knows.
        raise UnsupportedError from None
    return _FUNCTIONS[function](steps, *arguments, **settings)


@functools.cache
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(_FUNCTIONS[function])


def _reshape(steps: Steps, a: Any, /, shape: Any) -> Any:
    return reshaped(steps, operand(a), tuple(shape) if np.iterable(shape) else (shape,))


def _expand_dims(steps: Steps, a: Any, axis: Any) -> Any:
    array = operand(a)
    rank = array.ndim + np.size(axis)
    added = normalize_axis_tuple(axis, rank)
    return array[(*(None if one in added else slice(None) for one in range(rank)), ...)]


def _moveaxis(steps: Steps, a: Any, source: Any, destination: Any) -> Any:
    array = operand(a)
    sources, places = (normalize_axis_tuple(one, array.ndim) for one in (source, destination))
    moved = dict(zip(places, sources, strict=True))
    others = (axis for axis in range(array.ndim) if axis not in sources)
    return array.transpose([moved[x] if x in moved else next(others) for x in range(array.ndim)])


def _flip(steps: Steps, m: Any, axis: Any = None) -> Any:
    array = operand(m)
    axes = range(array.ndim) if axis is None else normalize_axis_tuple(axis, array.ndim)
    return array[tuple(slice(None, None, -1 if x in axes else 1) for x in range(array.ndim))]


def _astype(steps: Steps, x: Any, dtype: Any, /) -> Any:
    array, target = operand(x), _dtypes.native(dtype)
    require(target in _dtypes.TO_WIRE and (target.kind == "c" or array.dtype.kind != "c"))
    return steps.convert(array, target)


def _concatenate(steps: Steps, arrays: Any, /, axis: int | None = 0) -> Any:
    parts = [operand(one) for one in arrays]
    if axis is None:
        parts, axis = [reshaped(steps, one, (-1,)) for one in parts], 0
    return steps.concatenate(parts, axis)


def _stack(steps: Steps, arrays: Any, axis: int = 0) -> Any:
    return steps.concatenate([_expand_dims(steps, one, axis) for one in arrays], axis)


def _at_least(rank: int, arrays: Any) -> list[Any]:
    return [one[(*(None,) * (rank - one.ndim), ...)] for one in map(operand, arrays)]


def _hstack(steps: Steps, tup: Any) -> Any:
    parts = _at_least(1, tup)
    return steps.concatenate(parts, min(parts[0].ndim - 1, 1))


def _where(steps: Steps, condition: Any, x: Any, y: Any, /) -> Any:
    mask = operand(condition)
    require(mask.dtype.kind != "c")
    try:
        return steps.where(mask, operand_or_number(x), operand_or_number(y))
    except OverflowError:  # What becomes of an integer that does not fit is NumPy's to say.
        raise UnsupportedError from None


def _clip(
    steps: Steps,
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    *,
    min: Any = None,  # noqa: A002 - NumPy's name.
    max: Any = None,  # noqa: A002 - NumPy's name.
) -> Any:
    result = array = operand(a)
    for ufunc, bounds in ((np.maximum, (a_min, min)), (np.minimum, (a_max, max))):
        for bound in bounds:
            if bound is not None:
                try:
                    result = ufuncs.record(steps, ufunc, result, operand_or_number(bound))
                except OverflowError:
                    raise UnsupportedError from None
    return steps.convert(array) if result is array else result


def _round(steps: Steps, a: Any, decimals: int = 0) -> Any:
    array = operand(a)
    require(decimals == 0 and array.dtype.kind not in "bc")
    return steps.apply("round", array)


def _take(steps: Steps, a: Any, indices: Any, axis: int | None = None) -> Any:
    array, picks = operand(a), operand(indices)
    require(is_remote(array) and picks.dtype.kind in "iu")
    if axis is None:
        array, axis = reshaped(steps, array, (-1,)), 0
    before = [slice(None)] * normalize_axis_index(axis, array.ndim)
    return indexing.take(steps, array, [*before, picks])


def _take_along_axis(steps: Steps, arr: Any, indices: Any, axis: int | None = -1) -> Any:
    array = operand(arr)
    if axis is None:
        array, axis = reshaped(steps, array, (-1,)), 0
    return steps.take_along_axis(array, operand(indices), axis)


_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    **PRODUCTS,
    **REDUCTIONS,
    np.reshape: _reshape,
    np.ravel: lambda steps, a: reshaped(steps, operand(a), (-1,)),
    np.transpose: lambda steps, a, axes=None: operand(a).transpose(axes),
    np.matrix_transpose: lambda steps, x: operand(x).mT,
    np.swapaxes: lambda steps, a, axis1, axis2: operand(a).swapaxes(axis1, axis2),
    np.squeeze: lambda steps, a, axis=None: operand(a).squeeze(axis),
    np.broadcast_to: lambda steps, array, shape: operand(array).broadcast_to(shape),
    np.expand_dims: _expand_dims,
    np.moveaxis: _moveaxis,
    np.flip: _flip,
    np.copy: lambda steps, a: steps.convert(operand(a)),
    np.astype: _astype,
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.vstack: lambda steps, tup: steps.concatenate(_at_least(2, tup)),
    np.hstack: _hstack,
    np.where: _where,
    np.clip: _clip,
    np.round: _round,
    np.take: _take,
    np.take_along_axis: _take_along_axis,
}
