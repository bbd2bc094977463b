"""Quantized matrices in this process."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmd import _dtypes
from gemmd._graph import host
from gemmd._graph.array import Array
from gemmd._graph.recipes import Layout, Orientation, Recipe, ScaleFormat
from gemmd._graph.view import Shape
from gemmd.v1 import matrix_pb2


@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """Narrow elements and their scales: value = element * scale * multiplier.

    It is an operand of the products, of `dequantize` and of `put`. `quantize` returns one, and one
    can be made from a checkpoint's arrays.

    Attributes:
        elements: A matrix, or a batch of them, in the shape of the values.
        scales: In the shape that Transformer Engine stores, with or without its padding, after
            the batch axes. They may be on the server.
        recipe: Which elements share a scale.
        orientation: Whether the blocks run along the rows or down the columns.
        layout: "swizzled" for what `swizzle_scales` returns.
        multiplier: A second-level scale, one in all or one for each member of the batch.
    """

    elements: NDArray[Any]
    scales: NDArray[Any] | Array
    recipe: Recipe
    _: dataclasses.KW_ONLY
    orientation: Orientation = "rowwise"
    layout: Layout = "compact"
    multiplier: float | NDArray[Any] | None = None

    def __post_init__(self) -> None:
        ScaleFormat(self.recipe, self.orientation, self.layout)
        object.__setattr__(self, "elements", host.as_numpy(self.elements))
        scales = host.unwrapped(self.scales)
        object.__setattr__(
            self, "scales", scales if isinstance(scales, Array) else host.as_numpy(scales)
        )
        if self.ndim < 2:
            raise ValueError(f"elements has shape {self.shape}; it needs at least two axes")

    @property
    def shape(self) -> Shape:
        """The shape of the values."""
        return self.elements.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.elements.ndim

    @property
    def dtype(self) -> _dtypes.DType:
        """The type of the elements."""
        return self.elements.dtype

    @property
    def mT(self) -> "Quantized":  # noqa: N802 - NumPy's name.
        """The values with the last two axes exchanged. Nothing is copied."""
        # Column-wise scales are stored as those of the transpose, except in compact MXFP8.
        turn = self.recipe == "mxfp8" and self.layout == "compact"
        return dataclasses.replace(
            self,
            elements=self.elements.mT,
            scales=self.scales.mT if turn else self.scales,
            orientation="columnwise" if self.orientation == "rowwise" else "rowwise",
        )

    @property
    def T(self) -> "Quantized":  # noqa: N802 - NumPy's name.
        """The transpose of one matrix."""
        if self.ndim > 2:
            raise ValueError("a batch has no .T; .mT transposes each of its matrices")
        return self.mT


def parts(
    quantized: Quantized, matrix: matrix_pb2.Matrix
) -> Iterator[tuple[NDArray[Any] | Array, matrix_pb2.Matrix]]:
    """Sets the format in `matrix`, and yields each array as the wire wants it, with its place."""
    scale_format = ScaleFormat(quantized.recipe, quantized.orientation, quantized.layout)
    scale_format.fill(matrix.scales)
    yield quantized.elements, matrix

    scales = quantized.scales
    if isinstance(scales, np.ndarray):
        lines = quantized.shape[-1 if quantized.orientation == "columnwise" else -2]
        each = lines if quantized.recipe == "per_line" else 1
        if scale_format.is_vector and each and scales.size % each == 0:
            scales = scales.reshape(-1, 1, each)
        if scales.dtype.kind == "f" and scales.itemsize > 1:
            scales = scales.astype(np.float32, copy=False)
    yield scales_for_wire(scales, scale_format), matrix.scales.matrix

    if quantized.multiplier is not None:
        multiplier = host.as_numpy(quantized.multiplier).astype(np.float32).reshape(-1, 1, 1)
        yield multiplier, matrix.scales.multiplier


def scales_for_wire(
    scales: NDArray[Any] | Array, scale_format: ScaleFormat
) -> NDArray[Any] | Array:
    matrix = scales if scales.ndim >= 2 else scales[(None,) * (2 - scales.ndim)]
    if scale_format.layout == "swizzled" and isinstance(matrix, np.ndarray):
        return np.ascontiguousarray(matrix)
    return matrix.mT if scale_format.transposed_on_wire else matrix


def read_quantized(
    matrix: matrix_pb2.Matrix, batch: Shape, read: Callable[[matrix_pb2.Matrix], NDArray[Any]]
) -> Quantized:
    """The inverse of `parts`. `read` gives the batch x rows x cols array of one part."""
    scale_format = ScaleFormat.of(matrix.scales)
    scales = read(matrix.scales.matrix)
    scales = scales.mT if scale_format.transposed_on_wire else scales
    if scale_format.layout == "swizzled":
        stored: Shape = scale_format.tiled_shape(matrix.rows, matrix.cols)
    else:
        stored = scales.shape[2:] if scale_format.is_vector else scales.shape[1:]

    def batched(part: NDArray[Any], shape: Shape) -> NDArray[Any]:
        if len(part) != math.prod(batch):  # One serves the whole batch.
            return np.broadcast_to(part.reshape(shape), batch + shape)
        return part.reshape(batch + shape)

    has_multiplier = matrix.scales.HasField("multiplier")
    return Quantized(
        batched(read(matrix), (matrix.rows, matrix.cols)),
        batched(scales, stored),
        scale_format.recipe,
        orientation=scale_format.orientation,
        layout=scale_format.layout,
        multiplier=batched(read(matrix.scales.multiplier), ()) if has_multiplier else None,
    )
