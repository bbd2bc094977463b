"""The shapes and types of operands, wherever they are."""

import math
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from gemmd import _dtypes
from gemmd._graph import host
from gemmd._graph.array import Array
from gemmd._graph.quantized import Quantized
from gemmd._graph.remote_array import RemoteArray, unwrapped
from gemmd._graph.view import Shape


class _SupportsDLPack(Protocol):
    def __dlpack__(self) -> object: ...


Operand: TypeAlias = ArrayLike | _SupportsDLPack | Array | Quantized
Destination: TypeAlias = NDArray[Any] | RemoteArray
Tensor: TypeAlias = NDArray[Any] | Array | Quantized

_Tensor = TypeVar("_Tensor", bound=Tensor)


def as_tensor(operand: Operand) -> Tensor:
    if type(operand) is np.ndarray or type(operand) is RemoteArray:
        return operand
    operand = unwrapped(operand)
    return operand if isinstance(operand, Array | Quantized) else host.as_numpy(operand)


def as_plain(name: str, operand: Operand) -> NDArray[Any] | Array:
    """For the arguments that cannot be quantized."""
    tensor = as_tensor(operand)
    if isinstance(tensor, Quantized) or is_quantized(tensor):
        raise TypeError(f"{name} is quantized; dequantize it first")
    return tensor


def is_quantized(tensor: Tensor) -> bool:
    return not isinstance(tensor, np.ndarray) and (
        isinstance(tensor, Quantized) or tensor.quantized
    )


def dtype_of(tensor: Tensor) -> _dtypes.DType:
    return _dtypes.native(tensor.dtype)


def as_matrix(tensor: _Tensor) -> _Tensor:
    """With at least two axes: a vector becomes a row."""
    if tensor.ndim >= 2 or isinstance(tensor, Quantized):
        return tensor
    return tensor[(None,) * (2 - tensor.ndim)]  # type: ignore[return-value]


def in_batch(name: str, tensor: Tensor, batch: Shape) -> Tensor:
    """As one matrix, or as one for each member of `batch`: the server broadcasts no further."""
    matrix = as_matrix(tensor)
    own = matrix.shape[:-2]
    if math.prod(own) == 1 or (1,) * (len(batch) - len(own)) + own == batch:
        return matrix
    if not isinstance(matrix, np.ndarray):
        raise ValueError(
            f"{name} has batch axes {own}, but the result has {batch}; "
            "one that is quantized or on the server must have all of them or none"
        )
    return np.broadcast_to(matrix, batch + matrix.shape[-2:])


def result_type(
    natural: _dtypes.DType, out_dtype: DTypeLike | None, out: Destination | None
) -> _dtypes.DType:
    """The type that the caller asked for, else `natural`."""
    if out_dtype is not None:
        return _dtypes.native(out_dtype)
    if out is None:
        return natural
    dtype = dtype_of(out)
    if _dtypes.is_integer(dtype) and not _dtypes.is_integer(natural):
        raise TypeError(f"out is {dtype}, which cannot hold a {natural} result")
    return dtype
