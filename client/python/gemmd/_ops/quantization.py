"""Quantizing and dequantizing on the server."""

import dataclasses
import operator

import numpy as np
from numpy.typing import DTypeLike

from gemmd import _dtypes
from gemmd._graph.array import Array
from gemmd._graph.operands import (
    Destination,
    Operand,
    as_matrix,
    as_plain,
    as_tensor,
    is_quantized,
    result_type,
)
from gemmd._graph.recipes import Layout, Orientation, Recipe, ScaleFormat
from gemmd._graph.recorder import Recorder, transpose_of
from gemmd._graph.value import OUTPUT, Slot
from gemmd._graph.view import Shape, View
from gemmd._ops.base import OperationsBase, R
from gemmd.v1 import matrix_pb2, program_pb2

_AMAX = operator.attrgetter("amax")


@dataclasses.dataclass(frozen=True, eq=False)
class Quantization:
    """How `gemm` quantizes its result. The attributes are the arguments of `Client.quantize`."""

    recipe: Recipe
    _: dataclasses.KW_ONLY
    orientation: Orientation = "rowwise"
    layout: Layout = "compact"
    power_of_two: bool | None = None
    amax_floor: float = 0.0
    scale: Operand | None = None


class Quantizing(OperationsBase[R]):
    def quantize(
        self,
        x: Operand,
        recipe: Recipe,
        *,
        orientation: Orientation = "rowwise",
        layout: Layout = "compact",
        power_of_two: bool | None = None,
        amax_floor: float = 0.0,
        scale: Operand | None = None,
        out_dtype: DTypeLike | None = None,
        keep: bool = False,
        out: Destination | None = None,
        amax_out: Destination | None = None,
    ) -> R:
        """Encodes a matrix or a batch as narrow elements and scales: a `Quantized`.

        Args:
            x: The values.
            recipe: Which elements share a scale.
            orientation: Which way the blocks run. Products are fastest when that is the summed
                axis, as in `x @ q.T` with a row-wise `q`.
            layout: "swizzled" writes one-byte scales in the tensor cores' tiles.
            power_of_two: Rounds float32 scales up to powers of two. The default is on for
                "block_1d" and "block_2d".
            amax_floor: The least that the largest magnitude under a float32 scale is taken to be.
            scale: A calibrated scale for "per_tensor", scales for "per_line", or multiplier for
                "nvfp4", instead of one taken from `x`.
            out_dtype: The type of the elements. The default is FP4 or E4M3, by the recipe.
            keep: Leaves the result on the server, as a `RemoteArray`.
            out: A quantized `RemoteArray` that receives the result.
            amax_out: Receives the largest magnitude of each matrix, as float32.
        """
        values = as_plain("x", x)
        if values.ndim < 2:
            raise ValueError(f"x has shape {values.shape}; it needs at least two axes")
        quantization = Quantization(
            recipe,
            orientation=orientation,
            layout=layout,
            power_of_two=power_of_two,
            amax_floor=amax_floor,
            scale=scale,
        )
        recorder = self._begin()
        op = program_pb2.QuantizeOp()
        dtype = record_quantization(recorder, quantization, op.quantization)
        view = View.whole(result_type(dtype, out_dtype, out), values.shape, quantized=True)
        recorder.place(values, op.input)
        slots = [Slot(op.output, OUTPUT, view, keep, out)]
        if amax_out is not None:
            slots.append(amax_slot(op.amax, view.batch, amax_out))
        return self._end(recorder, recorder.add(op, *slots)[:1])[0]

    def dequantize(
        self,
        q: Operand,
        *,
        out_dtype: DTypeLike | None = None,
        keep: bool = False,
        out: Destination | None = None,
    ) -> R:
        """The values of a quantized array, by default as float32."""
        tensor = as_tensor(q)
        if not is_quantized(tensor):
            raise TypeError("q is not quantized")
        dtype = result_type(_dtypes.F32, out_dtype, out)
        view = View.whole(dtype, tensor.shape)
        recorder = self._begin()
        op = program_pb2.DequantizeOp()
        if isinstance(tensor, Array) and not tensor._view.window:
            part = recorder.values_of(tensor, dtype)
            return self._end(recorder, [recorder.convert(part, dtype, keep, out)])[0]
        if transpose_of(tensor):  # Decode it as it is stored, and view the result the same way.
            tensor = as_matrix(tensor).mT
            view = View.whole(dtype, tensor.shape).swapped().seen_as(view.shape)
        recorder.place(tensor, op.input)
        slot = Slot(op.output, OUTPUT, view, keep, out)
        return self._end(recorder, recorder.add(op, slot))[0]


def record_quantization(
    recorder: Recorder, settings: Recipe | Quantization, message: matrix_pb2.Quantization
) -> _dtypes.DType:
    """Fills `message`, and returns the default type of the elements."""
    if not isinstance(settings, Quantization):
        settings = Quantization(settings)
    scale_format = ScaleFormat(settings.recipe, settings.orientation, settings.layout)
    scale_format.fill(message)
    message.amax_floor = settings.amax_floor
    if settings.power_of_two is not None:
        message.power_of_two = settings.power_of_two
    if settings.scale is not None:
        scale = as_plain("scale", settings.scale)
        if isinstance(scale, np.ndarray):
            scale = scale.astype(np.float32)
        if scale.ndim == 1 and scale_format.transposed_on_wire:
            scale = scale[:, None]
        recorder.place(scale, message.scale)
    return scale_format.default_element_type


def amax_slot(output: matrix_pb2.Output, batch: Shape, out: Destination) -> Slot:
    """`out` may have any shape with one element for each member of the batch."""
    if out.size != np.prod(batch):
        raise ValueError(f"amax_out has shape {out.shape}; it needs one element for each matrix")
    return Slot(output, _AMAX, View.whole(_dtypes.F32, (*batch, 1, 1)).seen_as(out.shape), out=out)
