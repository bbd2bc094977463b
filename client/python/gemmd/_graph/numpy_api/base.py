"""What the translations share."""

from typing import Any, TypeAlias

import numpy as np

from gemmd import _dtypes
from gemmd._graph.host import as_numpy, unwrapped
from gemmd._graph.view import Shape

Steps: TypeAlias = Any  # A `Program`, which is built on this layer.

NUMBERS = (bool, int, float, complex)


class UnsupportedError(Exception):
    """The server cannot give NumPy's result."""


def is_remote(array: object) -> bool:
    """Whether it is a `RemoteArray` or a `Value`."""
    return isinstance(getattr(array, "_resident", None), bool)


def is_numeric(value: object) -> bool:
    """Whether it is a number, or a plain array of them."""
    try:
        return is_remote(unwrapped(value)) or type(value) in NUMBERS or _holds_numbers(value)
    except (TypeError, ValueError):
        return False


def require(condition: object) -> None:
    if not condition:
        raise UnsupportedError


def operand(value: object, quantized: bool = False) -> Any:
    """An array, here or there, that the server can read. It may be `quantized` if that is set."""
    array: Any = unwrapped(value)
    if is_remote(array):
        require(quantized or not array.quantized)
        return array
    try:
        array = as_numpy(array)
    except TypeError:
        raise UnsupportedError from None
    require(_dtypes.native(array.dtype) in _dtypes.TO_WIRE)
    return array


def operand_or_number(value: object) -> Any:
    """A Python number stays one, because it has no say in the type of a result."""
    return value if type(value) in NUMBERS else operand(value)


def _holds_numbers(value: object) -> bool:
    return _dtypes.holds_kind(np.dtype(complex), as_numpy(value).dtype)


def reshaped(steps: Steps, array: Any, shape: Shape) -> Any:
    """Any copy is a step, where the method of a `RemoteArray` would make it at once."""
    if is_remote(array) and array._view.reshaped(shape) is None:
        require(not array.quantized)
        array = steps.convert(array)
    return array.reshape(shape)


def stretched(values: Any, shape: Shape) -> Any:
    """`values` in that shape, by the rules of NumPy's assignment."""
    given = values.shape
    while values.ndim > len(shape) and values.shape[0] == 1:
        values = values[0, ...]
    try:
        if is_remote(values):
            return values.broadcast_to(shape)
        return np.broadcast_to(values, shape)
    except ValueError:
        raise ValueError(f"cannot assign values of shape {given} to {shape}") from None
