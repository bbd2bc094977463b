"""Reductions and normalizations along axes."""

from collections.abc import Sequence

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from gemmd import _dtypes
from gemmd._graph.choices import all_wire_values, choose
from gemmd._graph.operands import (
    Destination,
    Operand,
    Tensor,
    as_plain,
    as_tensor,
    dtype_of,
    in_batch,
    is_quantized,
    permuted,
    result_type,
)
from gemmd._graph.value import OUTPUT, Slot
from gemmd._graph.view import View, broadcast, size_of
from gemmd._ops.base import OperationsBase, R, replayable
from gemmd.v1 import array_pb2

REDUCTIONS = all_wire_values(array_pb2.Reduction)


class Reductions(OperationsBase[R]):
    @replayable
    def reduce(
        self,
        reduction: str,
        x: Operand,
        axis: int | Sequence[int] | None = None,
        keepdims: bool = False,
        *,
        out_dtype: DTypeLike | None = None,
        keep: bool = False,
        out: Destination | None = None,
    ) -> R:
        """Combines the elements along some axes.

        Args:
            reduction: "sum", "mean", "product", "sum_of_squares", "maximum", "minimum", "argmax",
                "argmin", "any", "all" or "running_sum".
            x: The array. A quantized matrix counts as its values.
            axis: One axis or several; None for all. Several count as one, in row-major order.
            keepdims: Leaves those axes in the result, with a length of 1.
            out_dtype: The result's type. The default is that of `x`, except that integers are
                added and multiplied as int64, and their mean is float64.
            keep: Leaves the result on the server, as a `RemoteArray`.
            out: Receives the result.
        """
        op = array_pb2.ReduceOp(reduction=choose("reduction", REDUCTIONS, reduction))
        tensor = as_tensor(x)
        shape, running = tensor.shape, reduction == "running_sum"
        every = range(len(shape))
        axes = list(every) if axis is None else sorted(normalize_axis_tuple(axis, len(shape)))
        others = [one for one in every if one not in axes]
        if running and axis is not None and len(axes) != 1:
            raise ValueError(f"axis is {axis}, but a running sum takes one axis or None")
        recorder = self._begin()
        recorder.require_arrays("reduce")

        # The axes become one: where they are if they are neighbours, else at the end.
        first = axes[0] if axes and axes[-1] - axes[0] < len(axes) else len(others)
        kept = [shape[one] for one in others]
        joined = (*kept[:first], size_of([shape[one] for one in axes]), *kept[first:])
        gathered = permuted(tensor, (*others[:first], *axes, *others[first:]))
        matrices, op.axis = recorder.along(recorder.reshape(gathered, joined), first)
        recorder.place(matrices, op.input, strided=True)

        stored = list(matrices.shape)
        if not running:
            stored[first] = 1
        view = View.whole(result_type(_natural(reduction, tensor), out_dtype, out), tuple(stored))
        if running:
            view = view.seen_as(joined)
        elif keepdims:
            view = view.seen_as(tuple(1 if one in axes else shape[one] for one in every))
        else:
            view = view.seen_as(tuple(kept))
        return self._end(recorder, recorder.add(op, Slot(op.output, OUTPUT, view, keep, out)))[0]

    @replayable
    def softmax(
        self,
        x: Operand,
        axis: int = -1,
        *,
        out_dtype: DTypeLike | None = None,
        keep: bool = False,
        out: Destination | None = None,
    ) -> R:
        """`exp(x) / sum(exp(x))` along an axis, without overflow. `out` may be `x`."""
        op = array_pb2.NormalizeOp(normalization=array_pb2.NORMALIZATION_SOFTMAX)
        return self._normalize(op, x, axis, {}, out_dtype, keep, out)

    @replayable
    def log_softmax(
        self,
        x: Operand,
        axis: int = -1,
        *,
        out_dtype: DTypeLike | None = None,
        keep: bool = False,
        out: Destination | None = None,
    ) -> R:
        """The logarithm of `softmax`, computed without rounding that first."""
        op = array_pb2.NormalizeOp(normalization=array_pb2.NORMALIZATION_LOG_SOFTMAX)
        return self._normalize(op, x, axis, {}, out_dtype, keep, out)

    @replayable
    def layer_norm(
        self,
        x: Operand,
        weight: Operand | None = None,
        bias: Operand | None = None,
        epsilon: float = 1e-5,
        *,
        out_dtype: DTypeLike | None = None,
        keep: bool = False,
        out: Destination | None = None,
    ) -> R:
        """`(x - mean(x)) / sqrt(var(x) + epsilon) * weight + bias` along the last axis."""
        op = array_pb2.NormalizeOp(normalization=array_pb2.NORMALIZATION_LAYER, epsilon=epsilon)
        return self._normalize(op, x, -1, {"weight": weight, "bias": bias}, out_dtype, keep, out)

    def _normalize(
        self,
        op: array_pb2.NormalizeOp,
        x: Operand,
        axis: int,
        parameters: dict[str, Operand | None],
        out_dtype: DTypeLike | None,
        keep: bool,
        out: Destination | None,
    ) -> R:
        tensor = as_plain("x", x)
        axis = normalize_axis_index(axis, tensor.ndim)
        recorder = self._begin()
        recorder.require_arrays("softmax or layer_norm")
        matrices, op.axis = recorder.along(recorder.apart(tensor, out, in_place=True), axis)
        recorder.place(matrices, op.input, strided=True)
        for name, operand in parameters.items():
            if operand is not None:
                values = as_plain(name, operand)
                if broadcast(values.shape, tensor.shape) != tensor.shape:
                    raise ValueError(f"{name} has shape {values.shape}, but x has {tensor.shape}")
                recorder.place(in_batch(values, tensor.shape[:-2]), getattr(op, name))
        view = View.whole(result_type(dtype_of(tensor), out_dtype, out), matrices.shape)
        slot = Slot(op.output, OUTPUT, view.seen_as(tensor.shape), keep, out)
        return self._end(recorder, recorder.add(op, slot))[0]


def _natural(reduction: str, tensor: Tensor) -> _dtypes.DType:
    dtype = dtype_of(tensor)
    if reduction in ("argmax", "argmin"):
        return _dtypes.I64
    if reduction in ("any", "all"):
        return _dtypes.BOOL
    if is_quantized(tensor) or dtype in _dtypes.NARROW_FLOATS:
        return _dtypes.F32
    if not _dtypes.is_integer(dtype) or reduction in ("maximum", "minimum"):
        return dtype
    return _dtypes.F64 if reduction == "mean" else _dtypes.I64
