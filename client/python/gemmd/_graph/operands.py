"""The shapes and types of operands, wherever they are."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from gemmd import _dtypes
from gemmd._graph import host
from gemmd._graph.array import Array
from gemmd._graph.quantized import Quantized
from gemmd._graph.remote_array import RemoteArray, unwrapped
from gemmd._graph.view import OPEN, Shape, size_of


class _SupportsDLPack(Protocol):
    def __dlpack__(self) -> object: ...


Operand: TypeAlias = ArrayLike | _SupportsDLPack | Array | Quantized
Destination: TypeAlias = NDArray[Any] | RemoteArray
Plain: TypeAlias = NDArray[Any] | Array
Tensor: TypeAlias = Plain | Quantized

_Tensor = TypeVar("_Tensor", bound=Tensor)


def as_tensor(operand: Operand) -> Tensor:
    if type(operand) is np.ndarray or type(operand) is RemoteArray:
        return operand
    operand = unwrapped(operand)
    return operand if isinstance(operand, Array | Quantized) else host.as_numpy(operand)


def as_plain(name: str, operand: Operand) -> Plain:
    """For the arguments that cannot be quantized."""
    tensor = as_tensor(operand)
    if isinstance(tensor, Quantized) or is_quantized(tensor):
        raise TypeError(f"{name} is quantized; dequantize it first")
    return tensor


def as_indices(operand: Operand) -> Plain:
    """Integers, in a type that the server has."""
    indices = as_plain("indices", operand)
    untyped = isinstance(operand, list | tuple) and not indices.size
    if indices.dtype.kind not in "iu" and not untyped:
        raise TypeError(f"indices must be integers, not {indices.dtype}")
    if isinstance(indices, np.ndarray) and (untyped or indices.dtype in _dtypes.WIDENED):
        if indices.max(initial=0) > np.iinfo(np.int64).max:
            raise IndexError(f"index {indices.max()} is out of bounds")
        return indices.astype(np.int64)
    return indices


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


def permuted(tensor: _Tensor, axes: Sequence[int]) -> _Tensor:
    if list(axes) == sorted(axes):
        return tensor
    if isinstance(tensor, Quantized):
        raise ValueError("a quantized array can only be worked on along its last two axes")
    return tensor.transpose(axes)  # type: ignore[return-value]


def broadcast_to(tensor: _Tensor, shape: Shape) -> _Tensor:
    if tensor.shape == shape:
        return tensor
    if isinstance(tensor, Quantized) or is_quantized(tensor):
        raise ValueError(
            f"a quantized array of shape {tensor.shape} cannot be broadcast to {shape}; "
            "it must have all of the batch axes or none"
        )
    if isinstance(tensor, Array):
        return tensor.broadcast_to(shape)
    if OPEN in shape:
        raise ValueError(f"cannot broadcast shape {tensor.shape} to {shape}")
    return np.broadcast_to(tensor, shape)  # type: ignore[return-value]


def in_batch(tensor: _Tensor, batch: Shape) -> _Tensor:
    """As one matrix, or as one for each member of `batch`: an op broadcasts no further."""
    matrix = as_matrix(tensor)
    own = matrix.shape[:-2]
    if size_of(own) == 1 or (1,) * (len(batch) - len(own)) + own == batch:
        return matrix
    return broadcast_to(matrix, batch + matrix.shape[-2:])


def result_type(
    natural: _dtypes.DType, out_dtype: DTypeLike | None, out: Destination | None
) -> _dtypes.DType:
    """The type that the caller asked for, else `natural`."""
    if out_dtype is not None:
        return _dtypes.native(out_dtype)
    if out is None:
        return natural
    dtype = dtype_of(out)
    if _dtypes.is_integer(dtype) and not _dtypes.holds_kind(dtype, natural):
        raise TypeError(f"out is {dtype}, which cannot hold a {natural} result")
    return dtype
