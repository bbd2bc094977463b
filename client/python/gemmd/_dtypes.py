"""NumPy's element types on the wire, and the types of results."""

import functools
from collections.abc import Iterable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from gemmd.v1 import matrix_pb2

DType: TypeAlias = np.dtype[Any]

F64 = np.dtype(np.float64)
F32 = np.dtype(np.float32)
F16 = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)
E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
E2M1: DType = np.dtype(ml_dtypes.float4_e2m1fn)
I32 = np.dtype(np.int32)
I64 = np.dtype(np.int64)
U8 = np.dtype(np.uint8)
BOOL = np.dtype(np.bool_)

TO_WIRE: dict[DType, matrix_pb2.DataType] = {
    F64: matrix_pb2.DATA_TYPE_F64,
    F32: matrix_pb2.DATA_TYPE_F32,
    F16: matrix_pb2.DATA_TYPE_F16,
    BF16: matrix_pb2.DATA_TYPE_BF16,
    E4M3: matrix_pb2.DATA_TYPE_F8_E4M3,
    E5M2: matrix_pb2.DATA_TYPE_F8_E5M2,
    E8M0: matrix_pb2.DATA_TYPE_F8_E8M0,
    E2M1: matrix_pb2.DATA_TYPE_F4_E2M1,
    np.dtype(np.int8): matrix_pb2.DATA_TYPE_I8,
    np.dtype(np.int16): matrix_pb2.DATA_TYPE_I16,
    I32: matrix_pb2.DATA_TYPE_I32,
    I64: matrix_pb2.DATA_TYPE_I64,
    U8: matrix_pb2.DATA_TYPE_U8,
    np.dtype(np.complex64): matrix_pb2.DATA_TYPE_C64,
    np.dtype(np.complex128): matrix_pb2.DATA_TYPE_C128,
    BOOL: matrix_pb2.DATA_TYPE_BOOL,
}
FROM_WIRE = {wire: dtype for dtype, wire in TO_WIRE.items()}

NARROW_FLOATS = frozenset((E4M3, E5M2, E8M0, E2M1))
_EXTENSION_FLOATS = NARROW_FLOATS | {BF16}
# NumPy's types that a server may lack, but that a wider one can stand in for.
WIDENED = frozenset(np.dtype(order + code) for order in "<>" for code in ("?", "u2", "u4", "u8"))


def native(dtype: DTypeLike) -> DType:
    """`dtype` in this machine's byte order. It may be PyTorch's, as that of a layer's weight is."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    result = np.dtype(dtype)
    return result if result.isnative else result.newbyteorder()


def wire_type(dtype: DType) -> matrix_pb2.DataType:
    try:
        return TO_WIRE[dtype]
    except KeyError:
        names = ", ".join(known.name for known in TO_WIRE)
        raise TypeError(f"gemmd has no element type {dtype}; it has {names}") from None


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "biu"


def holds_kind(dtype: DType, other: DType) -> bool:
    """Whether numbers of the `other` type lose no fraction or imaginary part in `dtype`."""
    if other.kind not in "biufc" and other not in _EXTENSION_FLOATS:
        return False
    if dtype == BOOL:
        return other == BOOL
    return is_integer(other) or dtype.kind == "c" or (other.kind != "c" and not is_integer(dtype))


@functools.cache
def promote(a: DType, b: DType) -> DType:
    """NumPy's promotion, extended to the types of ml_dtypes. FP8 and FP4 are never the result."""
    if a not in _EXTENSION_FLOATS and b not in _EXTENSION_FLOATS:
        return np.promote_types(a, b)
    for narrow, other in ((a, b), (b, a)):
        if narrow.itemsize == 1 and other.itemsize > 1 and not is_integer(other):
            return other
    if a == b == BF16:
        return BF16
    return np.promote_types(*(F32 if dtype in _EXTENSION_FLOATS else dtype for dtype in (a, b)))


def common(dtypes: Iterable[DType]) -> DType:
    """The type that holds them all. Unlike `promote`, it leaves equal types as they are."""
    return functools.reduce(lambda a, b: a if a == b else promote(a, b), dtypes)


def result_with_addend(product: DType, addend: DType) -> DType:
    """The addend's type, unless it would drop the product's fraction or imaginary part."""
    drops_fraction = is_integer(addend) and not is_integer(product)
    if drops_fraction or addend in NARROW_FLOATS or (product.kind == "c" and addend.kind != "c"):
        return promote(product, addend)
    return addend


def with_number(dtype: DType, number: complex) -> DType:
    """The type of an array combined with a Python number, which has no width of its own."""
    if dtype in _EXTENSION_FLOATS:
        return np.dtype(np.complex64) if isinstance(number, complex) else promote(dtype, dtype)
    return np.result_type(dtype, number)
