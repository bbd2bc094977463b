"""Arrays in this process, to and from the bytes of a `Matrix`."""

import math
import sys
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gemmd import _dtypes
from gemmd._graph.view import batch_count
from gemmd.v1 import matrix_pb2

_T = TypeVar("_T")

# PyTorch and ml_dtypes have the same names for these, but no way to exchange them.
_BY_TORCH_NAME = {f"torch.{dtype.name}": dtype for dtype in (_dtypes.BF16, *_dtypes.NARROW_FLOATS)}


def as_numpy(value: object) -> NDArray[Any]:
    """Anything that NumPy, DLPack or PyTorch calls an array, without a copy where possible."""
    if type(value) is np.ndarray:
        return value
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        tensor = value
        plain = type(tensor) is torch.Tensor and tensor.is_cpu and not tensor.requires_grad
        if not plain or tensor.is_conj() or tensor.is_neg():  # Even an idle op takes time.
            tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
        if type(tensor) is not torch.Tensor:  # It may have no memory of its own.
            tensor = tensor.clone()
        dtype = _BY_TORCH_NAME.get(str(tensor.dtype))
        if dtype is None:
            return np.asarray(tensor.numpy())
        bits = tensor.view(torch.int16 if dtype.itemsize == 2 else torch.uint8)
        return np.asarray(bits.numpy()).view(dtype)
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    check_plain(value)
    array = np.asarray(value)
    if array.dtype == object and not array.ndim and not isinstance(value, int | np.ndarray):
        hint = "; if it is sparse, pass its .toarray()" if hasattr(value, "toarray") else ""
        raise TypeError(f"a {_name_of(type(value))} is not an array that gemmd can read{hint}")
    return array


def unwrapped(array: _T) -> _T:
    """The `RemoteArray` behind the `weight` of an offloaded layer. Anything else is as it was."""
    return getattr(array, "_remote_array", array)


def check_plain(value: object) -> None:
    """Refuses NumPy arrays that are more than their elements: those with masks or units, say."""
    entries = value if isinstance(value, list | tuple) else (value,)
    kinds = set(map(type, entries))
    for kind in kinds:
        if issubclass(kind, np.ndarray) and (
            kind.__array_ufunc__ is not np.ndarray.__array_ufunc__ or hasattr(kind, "mask")
        ):
            raise TypeError(
                f"a {_name_of(kind)} is more than its elements, and gemmd would drop the rest; "
                "pass a plain array"
            )
    if kinds & {list, tuple}:
        for entry in entries:
            check_plain(entry)


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def unpack_fp4(packed: ArrayLike) -> NDArray[Any]:
    """FP4 elements from bytes that hold two each along the last axis, low nibble first.

    Checkpoints store FP4 that way; `ml_dtypes.float4_e2m1fn`, which gemmd takes, has one to a byte.
    """
    pairs = np.atleast_1d(as_numpy(packed))
    if pairs.itemsize != 1:
        raise TypeError(f"packed FP4 is an array of bytes, not of {pairs.dtype}")
    pairs = pairs.view(np.uint8)
    elements = np.empty((*pairs.shape[:-1], 2 * pairs.shape[-1]), np.uint8)
    elements[..., 0::2] = pairs & 0xF
    elements[..., 1::2] = pairs >> 4
    return elements.view(_dtypes.E2M1)


def describe(array: NDArray[Any], matrix: matrix_pb2.Matrix) -> None:
    """Sets the type and shape of an array with at least two axes."""
    matrix.type = _dtypes.wire_type(_dtypes.native(array.dtype))
    shape = array.shape
    matrix.rows, matrix.cols = shape[-2:]
    matrix.batch_count = math.prod(shape[:-2])  # Unset, that of scales would follow the elements'.


def encode(array: NDArray[Any], matrix: matrix_pb2.Matrix) -> NDArray[Any]:
    """Describes the array, and returns one whose elements, in row-major order, are its payload.

    That is a view of it, unless it is FP4 or has another type or byte order on the wire.
    """
    describe(array, matrix)
    column_major = not array.flags.c_contiguous and array.mT.flags.c_contiguous
    fp4 = matrix.type == matrix_pb2.DATA_TYPE_F4_E2M1
    if fp4 and array.shape[-2 if column_major else -1] % 2:
        column_major = not column_major
        if array.shape[-2 if column_major else -1] % 2:
            raise ValueError(f"an FP4 matrix needs an even side, but has shape {array.shape}")
    if column_major:
        matrix.order = matrix_pb2.ORDER_COLUMN_MAJOR
        array = array.mT
    data = array.astype(_dtypes.FROM_WIRE[matrix.type], copy=False)
    if not fp4:
        return data
    nibbles = data.view(np.uint8)
    return nibbles[..., 0::2] & 0xF | nibbles[..., 1::2] << 4


def size_in_bytes(matrix: matrix_pb2.Matrix) -> int:
    """From the first element to the last."""
    shape, strides = _layout(matrix)
    if 0 in shape:
        return 0
    elements = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    if matrix.type == matrix_pb2.DATA_TYPE_F4_E2M1:
        return (elements + 1) // 2
    return elements * _dtypes.FROM_WIRE[matrix.type].itemsize


def decode(matrix: matrix_pb2.Matrix, data: NDArray[np.uint8]) -> NDArray[Any]:
    """The batch x rows x cols array in `data`."""
    dtype = _dtypes.FROM_WIRE[matrix.type]
    if matrix.type == matrix_pb2.DATA_TYPE_F4_E2M1:
        data = unpack_fp4(data)
    shape, (between, down, across) = _layout(matrix)
    if 0 in shape:
        return np.empty(shape, dtype)
    size = dtype.itemsize
    return np.ndarray(shape, dtype, data, 0, (between * size, down * size, across * size))


def _layout(matrix: matrix_pb2.Matrix) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    """The shape, and the strides in elements."""
    rows, cols = matrix.rows, matrix.cols
    if matrix.order == matrix_pb2.ORDER_COLUMN_MAJOR:
        down, across = 1, matrix.leading_dimension or rows
        packed = across * cols
    else:
        down, across = matrix.leading_dimension or cols, 1
        packed = down * rows
    between = matrix.batch_stride if matrix.HasField("batch_stride") else packed
    return (batch_count(matrix), rows, cols), (between, down, across)
