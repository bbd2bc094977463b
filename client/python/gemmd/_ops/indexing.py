"""Picking, replacing and joining elements."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from gemmd import _dtypes
from gemmd._graph.destinations import as_result, check_destination
from gemmd._graph.host import unwrapped
from gemmd._graph.operands import (
    Destination,
    Operand,
    Plain,
    Tensor,
    as_indices,
    as_plain,
    as_tensor,
    broadcast_to,
    dtype_of,
    in_batch,
    is_quantized,
    permuted,
    result_type,
)
from gemmd._graph.recorder import Recorder
from gemmd._graph.remote_array import RemoteArray
from gemmd._graph.value import OUTPUT, Slot, Value
from gemmd._graph.view import OPEN, Shape, View, broadcast, size_of
from gemmd._ops.base import OperationsBase, R, Steps, replayable
from gemmd._ops.elementwise import Elementwise
from gemmd._ops.reductions import Reductions
from gemmd.v1 import array_pb2


class Indexing(OperationsBase[R]):
    @replayable
    def take(
        self,
        x: Operand,
        indices: Operand,
        axis: int = 0,
        wrap_negative: bool = True,
        *,
        out_dtype: DTypeLike | None = None,
        keep: bool = False,
        out: Destination | None = None,
    ) -> R:
        """The slices of `x` at `indices` along an axis, as `numpy.take` gives them.

        Args:
            x: The array. A quantized matrix gives its values, by default as float32.
            indices: Integers of any shape. One that is out of range fails the call.
            axis: The axis that they replace.
            wrap_negative: Whether -1 is the last, rather than out of range.
            out_dtype: The result's type.
            keep: Leaves the result on the server, as a `RemoteArray`.
            out: Receives the result. An index out of range leaves it as it was.
        """
        source, picks = as_tensor(x), as_indices(indices)
        recorder = self._begin()
        op = array_pb2.GatherOp(wrap_negative=wrap_negative)
        axis = normalize_axis_index(axis, source.ndim)
        view = recorder.gather(op, source, picks, axis)
        return self._picked(recorder, op, view, picks, source.shape[axis], out_dtype, keep, out)

    @replayable
    def take_along_axis(
        self,
        x: Operand,
        indices: Operand,
        axis: int,
        wrap_negative: bool = True,
        *,
        out_dtype: DTypeLike | None = None,
        keep: bool = False,
        out: Destination | None = None,
    ) -> R:
        """`numpy.take_along_axis`: an element for each index. The rest is as in `take`."""
        source, picks = as_tensor(x), as_indices(indices)
        axis = normalize_axis_index(axis, source.ndim)
        shape = _picked_shape(source, picks, axis)
        recorder = self._begin()
        recorder.require_arrays("take_along_axis")
        order, wire_axis = _among_last_two(axis, source.ndim)
        op = array_pb2.GatherOp(axis=wire_axis, wrap_negative=wrap_negative)
        stored = tuple(shape[one] for one in order)
        spread = broadcast_to(source, _with_length(shape, axis, source.shape[axis]))
        recorder.place(permuted(spread, order), op.input, strided=True)
        recorder.place(in_batch(permuted(picks, order), stored[:-2]), op.indices)
        dtype = _dtypes.F32 if is_quantized(source) else dtype_of(source)
        view = View.whole(dtype, stored).permuted(order)
        return self._picked(recorder, op, view, picks, source.shape[axis], out_dtype, keep, out)

    def scatter(
        self,
        x: Operand,
        indices: Operand,
        updates: Operand,
        axis: int = 0,
        wrap_negative: bool = True,
        *,
        keep: bool = False,
        out: Destination | None = None,
    ) -> R:
        """A copy of `x` in which the slices at `indices` along an axis are replaced.

        Args:
            x: The array.
            indices: A vector of integers. Of equal ones, the last wins. If one is out of range, the
                call fails and nothing is replaced.
            updates: The new slices, broadcast to the shape that `take` gives, and converted.
            axis: The axis that the indices are for.
            wrap_negative: Whether -1 is the last, rather than out of range.
            keep: Leaves the result on the server, as a `RemoteArray`.
            out: Receives the result. If it is `x`, only those slices are written; a quantized
                `RemoteArray` can have its rows replaced that way.
        """
        source, picks = as_tensor(x), as_indices(indices)
        axis = normalize_axis_index(axis, source.ndim)
        if picks.ndim != 1:
            raise ValueError(f"indices has shape {picks.shape}; it must have one axis")
        recorder = self._begin()
        shape = _with_length(source.shape, axis, picks.shape[0])
        source, values = _scattered(recorder, source, updates, shape, axis, out)
        matrices, wire_axis = recorder.along(source, axis)
        op = array_pb2.ScatterOp(axis=wire_axis, wrap_negative=wrap_negative)
        recorder.place(matrices, op.input, strided=True)
        picks = recorder.apart(picks, out)
        recorder.place(picks[:, None] if wire_axis == array_pb2.AXIS_ROWS else picks, op.indices)
        if size_of(values.shape[axis + 1 :]) != 1:
            values = broadcast_to(values, values.shape[: axis + 1] + shape[axis + 1 :])
        slices = recorder.along(values, axis)[0]
        recorder.place(in_batch(slices, matrices.shape[:-2]), op.updates)
        view = View.whole(dtype_of(source), matrices.shape, is_quantized(source))
        slot = Slot(op.output, OUTPUT, view.seen_as(source.shape), keep, out)
        return self._end(recorder, recorder.add(op, slot))[0]

    def scatter_along_axis(
        self,
        x: Operand,
        indices: Operand,
        updates: Operand,
        axis: int,
        wrap_negative: bool = True,
        *,
        keep: bool = False,
        out: Destination | None = None,
    ) -> R:
        """A copy of `x` in which the elements that `take_along_axis` picks are replaced.

        The rest is as in `scatter`.
        """
        source, picks = as_tensor(x), as_indices(indices)
        axis = normalize_axis_index(axis, source.ndim)
        shape = _picked_shape(source, picks, axis)
        if _with_length(shape, axis, source.shape[axis]) != source.shape:
            raise ValueError(f"indices has shape {picks.shape}, but x has only {source.shape}")
        recorder = self._begin()
        source, values = _scattered(recorder, source, updates, shape, axis, out)
        order, wire_axis = _among_last_two(axis, source.ndim)
        op = array_pb2.ScatterOp(axis=wire_axis, wrap_negative=wrap_negative)
        matrices = permuted(source, order)
        batch = matrices.shape[:-2]
        recorder.place(matrices, op.input, strided=True)
        recorder.place(in_batch(permuted(recorder.apart(picks, out), order), batch), op.indices)
        recorder.place(in_batch(permuted(values, order), batch), op.updates)
        view = View.whole(dtype_of(source), matrices.shape, is_quantized(source)).permuted(order)
        return self._end(recorder, recorder.add(op, Slot(op.output, OUTPUT, view, keep, out)))[0]

    def concatenate(
        self,
        arrays: Sequence[Operand],
        axis: int = 0,
        *,
        out_dtype: DTypeLike | None = None,
        keep: bool = False,
        out: Destination | None = None,
    ) -> R:
        """The arrays end to end along an axis, by default in a type that holds them all."""
        tensors = [as_plain("an entry of arrays", one) for one in arrays]
        if not tensors:
            raise ValueError("arrays is empty; it needs at least one entry")
        axis = normalize_axis_index(axis, tensors[0].ndim)
        shapes = [one.shape for one in tensors]
        if len({(len(shape), _with_length(shape, axis, 0)) for shape in shapes}) > 1:
            raise ValueError(f"arrays of shapes {shapes} may differ only along axis {axis}")
        recorder = self._begin()
        recorder.require_arrays("concatenate")
        op = array_pb2.ConcatenateOp()
        for tensor in tensors:
            matrices, op.axis = recorder.along(recorder.apart(tensor, out), axis)
            recorder.place(matrices, op.inputs.add(), strided=True)
        lengths = [shape[axis] for shape in shapes]
        total = OPEN if OPEN in lengths else sum(lengths)
        dtype = result_type(_dtypes.common(map(dtype_of, tensors)), out_dtype, out)
        view = View.whole(dtype, _with_length(matrices.shape, axis, total))
        slot = Slot(
            op.output, OUTPUT, view.seen_as(_with_length(shapes[0], axis, total)), keep, out
        )
        return self._end(recorder, recorder.add(op, slot))[0]

    def _picked(
        self,
        recorder: Recorder,
        op: array_pb2.GatherOp,
        view: View,
        indices: Plain,
        length: int,
        out_dtype: DTypeLike | None,
        keep: bool,
        out: Destination | None,
    ) -> R:
        """A gather keeps the type of the values, so another takes a conversion."""
        out = unwrapped(out)
        dtype = result_type(view.dtype, out_dtype, out)
        slot = Slot(op.output, OUTPUT, view._replace(dtype=dtype), keep, out)
        check_destination(slot)
        in_reach = not isinstance(out, RemoteArray) or as_result(out._view, view)
        if dtype == view.dtype and in_reach:
            return self._end(recorder, recorder.add(op, slot))[0]
        if out is None or (isinstance(out, np.ndarray) and not recorder.is_shared(out)):
            (picked,) = recorder.add(op, Slot(op.output, OUTPUT, view))
            return self._end(recorder, [recorder.convert(picked, dtype, keep, out)])[0]

        # A later op must write `out`, and the server runs it even if the gather fails. A scatter
        # by the same indices then replaces nothing, which tells that op to keep the old values.
        if length is OPEN:
            raise ValueError("along an open axis, out must have the type of x and be row-major")
        (picked,) = recorder.add(op, Slot(op.output, OUTPUT, view))
        steps, flat = _Steps(recorder), recorder.reshape(indices, (size_of(indices.shape),))
        hits = steps.scatter(np.broadcast_to(False, length), flat, True, 0, op.wrap_negative)
        value = steps.where(
            steps.reduce("any", hits), recorder.in_type(picked, dtype), out, out=out
        )
        return self._end(recorder, [value])[0]


class _Steps(Steps, Indexing[Value], Elementwise[Value], Reductions[Value]):
    pass


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _picked_shape(source: Tensor, indices: Plain, axis: int) -> Shape:
    if indices.ndim != source.ndim:
        raise ValueError(
            f"indices has shape {indices.shape}; it needs as many axes as x, of {source.shape}"
        )
    return broadcast(_with_length(source.shape, axis, 1), indices.shape)


def _among_last_two(axis: int, ndim: int) -> tuple[list[int], array_pb2.Axis]:
    """An order of the axes, which is its own inverse, and what it makes of `axis`."""
    order = list(range(ndim))
    if axis == ndim - 1:
        return order, array_pb2.AXIS_COLUMNS
    order[axis], order[-2] = order[-2], order[axis]
    return order, array_pb2.AXIS_ROWS


def _scattered(
    recorder: Recorder,
    source: Tensor,
    updates: Operand,
    shape: Shape,
    axis: int,
    out: Destination | None,
) -> tuple[Tensor, Plain]:
    """The source as the op may read it, and updates of its type and rank that fit `shape`."""
    recorder.require_arrays("scatter")
    values = recorder.apart(as_plain("updates", updates), out)
    if broadcast(values.shape, shape) != shape:
        raise ValueError(f"updates has shape {values.shape}, but the indices pick {shape}")
    if not is_quantized(source):
        source = recorder.apart(as_plain("x", source), out, in_place=True)
        if isinstance(updates, int | float | list | tuple):  # These are checked for overflow.
            values = np.array(updates, dtype_of(source))
        values = recorder.in_type(values, dtype_of(source))
    elif not (isinstance(source, RemoteArray) and source._is(out) and source._view.is_whole):
        raise ValueError("a quantized array is changed only in place and whole: pass it as out too")
    elif axis != source.ndim - 2:
        raise ValueError(f"axis is {axis}, but a quantized array can only have its rows replaced")
    elif _dtypes.is_integer(values.dtype):
        values = recorder.in_type(values, _dtypes.F32)
    return source, values[(*(None,) * (len(shape) - values.ndim), ...)]
