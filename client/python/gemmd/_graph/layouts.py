"""The orders that other kernels want their matrices in."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Literal, TypeAlias

from gemmd._graph.choices import choose
from gemmd._graph.view import OPEN
from gemmd.v1 import matrix_pb2

Mode: TypeAlias = int | Sequence["Mode"]
_Message: TypeAlias = matrix_pb2.Matrix | matrix_pb2.Output

_ORDERS = {
    "row_major": matrix_pb2.ORDER_ROW_MAJOR_INTERLEAVED,
    "column_major": matrix_pb2.ORDER_COLUMN_MAJOR_INTERLEAVED,
}
PACKED_ORDERS = (*_ORDERS.values(), matrix_pb2.ORDER_CUTE)


@dataclasses.dataclass(frozen=True)
class Interleaved:
    """CUTLASS's `RowMajorInterleaved<interleave>` or `ColumnMajorInterleaved<interleave>`."""

    interleave: int
    order: Literal["row_major", "column_major"] = "row_major"

    def __post_init__(self) -> None:
        choose("order", _ORDERS, self.order)
        if self.interleave < 1:
            raise ValueError(f"interleave is {self.interleave}; it must be at least 1")

    def size(self, rows: int, cols: int) -> int:
        """The elements that a matrix takes, with its padding."""
        lines, length = (rows, cols) if self.order == "row_major" else (cols, rows)
        return _rounded_up(lines, self.interleave) * length

    def _fill(self, message: _Message) -> None:
        message.order = _ORDERS[self.order]
        message.interleave = self.interleave


@dataclasses.dataclass(frozen=True)
class CuteLayout:
    """CuTe's `shape:stride`: `((2,4),8):((1,16),2)` is `CuteLayout(((2, 4), 8), ((1, 16), 2))`.

    Attributes:
        shape: A mode for the rows and one for the columns, each an integer or nested tuples.
        stride: In elements, nested alike.
        swizzle: The `(bits, base, shift)` of a `Swizzle` that is applied to each offset.
    """

    shape: tuple[Mode, Mode]
    stride: tuple[Mode, Mode]
    swizzle: tuple[int, int, int] | None = None

    def __post_init__(self) -> None:
        lengths = [[len(_flat(mode)) for mode in modes] for modes in (self.shape, self.stride)]
        if len(lengths[0]) != 2 or lengths[0] != lengths[1]:
            raise ValueError(
                f"shape {self.shape} and stride {self.stride} need two modes each, nested alike"
            )

    def size(self, rows: int, cols: int) -> int:
        """The elements that a matrix takes: those of the whole layout, however few it fills."""
        pairs = zip(_flat(self.shape), _flat(self.stride), strict=True)
        size = 1 + sum((extent - 1) * stride for extent, stride in pairs)
        bits, base, shift = self.swizzle or (0, 0, 0)
        return _rounded_up(size, 1 << (bits + base + max(0, -shift))) if bits else size

    def _fill(self, message: _Message) -> None:
        message.order = matrix_pb2.ORDER_CUTE
        layout = message.cute_layout
        layout.row_shape[:], layout.col_shape[:] = map(_flat, self.shape)
        layout.row_stride[:], layout.col_stride[:] = map(_flat, self.stride)
        if self.swizzle:
            layout.swizzle.bits, layout.swizzle.base, layout.swizzle.shift = self.swizzle


MatrixLayout: TypeAlias = Interleaved | CuteLayout


def packed_shape(layout: MatrixLayout, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The batch axes of `shape`, and one axis for each matrix."""
    if len(shape) < 2:
        raise ValueError(f"a layout is for matrices, not for an array of shape {shape}")
    if OPEN in shape:
        raise ValueError(f"a layout needs a known number of rows, but the shape is {shape}")
    return (*shape[:-2], layout.size(*shape[-2:]))


def _flat(mode: Mode) -> list[int]:
    if isinstance(mode, Sequence):
        return [extent for part in mode for extent in _flat(part)]
    return [operator.index(mode)]


def _rounded_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
