"""Conversions, and functions of rows."""

import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gemmd import _dtypes
from gemmd._graph.host import as_numpy
from gemmd._graph.layouts import MatrixLayout, packed_shape
from gemmd._graph.operands import Destination, Operand, as_plain, dtype_of, result_type
from gemmd._graph.recorder import Recorder
from gemmd._graph.value import OUTPUT, Slot
from gemmd._graph.view import OPEN, View
from gemmd._ops.base import OperationsBase, R, replayable
from gemmd.v1 import program_pb2


class Functions(OperationsBase[R]):
    @replayable
    def convert(
        self,
        x: Operand,
        dtype: DTypeLike | None = None,
        *,
        keep: bool = False,
        out: Destination | None = None,
    ) -> R:
        """A copy of `x`, in `dtype` if given.

        Floats round to nearest even, and saturate in FP8 and FP4. A float becomes an integer by
        dropping its fraction and saturating. Integers wrap.
        """
        source = as_plain("x", x)
        target = _dtypes.native((source if out is None else out).dtype if dtype is None else dtype)
        recorder = self._begin()
        value = recorder.convert(recorder.apart(source, out), target, keep, out)
        return self._end(recorder, [value])[0]

    def pack(
        self,
        x: Operand,
        layout: MatrixLayout,
        dtype: DTypeLike | None = None,
        *,
        keep: bool = False,
    ) -> R:
        """`convert` into the layout that another kernel wants, with zeros as padding.

        The result has one axis for each matrix, with the elements as they lie in memory. On the
        server, as a `RemoteArray` or a `Value`, it keeps the shape and the meaning of `x`.
        """
        source = as_plain("x", x)
        view = View.whole(_dtypes.native(source.dtype if dtype is None else dtype), source.shape)
        op = program_pb2.ConvertOp()
        slot = Slot(op.output, OUTPUT, view, keep, packed_shape=packed_shape(layout, source.shape))
        layout._fill(op.output)
        recorder = self._begin()
        op.transpose = recorder.place_as_stored(source, op.input)
        return self._end(recorder, recorder.add(op, slot))[0]

    def unpack(
        self,
        packed: ArrayLike,
        layout: MatrixLayout,
        shape: Sequence[int],
        dtype: DTypeLike | None = None,
        *,
        keep: bool = False,
        out: Destination | None = None,
    ) -> R:
        """The inverse of `pack`: the array of `shape` that lies in `packed`, in this process."""
        elements, shape = as_numpy(packed), tuple(shape)
        stored = packed_shape(layout, shape)
        if elements.shape != stored:
            raise ValueError(
                f"packed has shape {elements.shape}, but {shape} in {layout} needs {stored}"
            )
        target = (elements if out is None else out).dtype if dtype is None else dtype
        recorder = self._begin()
        op = program_pb2.ConvertOp()
        recorder.place(np.ascontiguousarray(elements)[..., None, :], op.input)
        op.input.rows, op.input.cols = shape[-2:]
        op.input.leading_dimension = 0
        layout._fill(op.input)
        slot = Slot(op.output, OUTPUT, View.whole(_dtypes.native(target), shape), keep, out)
        return self._end(recorder, recorder.add(op, slot))[0]

    @replayable
    def rms_norm(
        self,
        x: Operand,
        weight: Operand | None = None,
        *,
        epsilon: float = 1e-6,
        out_dtype: DTypeLike | None = None,
        keep: bool = False,
        out: Destination | None = None,
    ) -> R:
        """`x / sqrt(mean(x**2) + epsilon) * weight` along the last axis, computed in float32."""
        recorder = self._begin()
        op, view = _norm_op(recorder, x, weight, epsilon)
        normalized = view._replace(dtype=result_type(view.dtype, out_dtype, out))
        slot = Slot(op.output, OUTPUT, normalized, keep, out)
        return self._end(recorder, recorder.add(op, slot))[0]

    @replayable
    def add_rms_norm(
        self,
        x: Operand,
        residual: Operand,
        weight: Operand | None = None,
        *,
        epsilon: float = 1e-6,
        out_dtype: DTypeLike | None = None,
        keep: bool = False,
        out: tuple[Destination, Destination] | None = None,
    ) -> tuple[R, R]:
        """`rms_norm(x + residual)` and that sum, in one pass. `out` may be `(x, residual)`."""
        recorder = self._begin()
        op, view = _norm_op(recorder, x, weight, epsilon)
        recorder.place(as_plain("residual", residual), op.residual)
        outs = out or (None, None)
        normalized = view._replace(dtype=result_type(view.dtype, out_dtype, outs[0]))
        total = view._replace(dtype=result_type(view.dtype, None, outs[1]))
        values = recorder.add(
            op,
            Slot(op.output, OUTPUT, normalized, keep, outs[0]),
            Slot(op.sum, operator.attrgetter("sum"), total, keep, outs[1]),
        )
        first, second = self._end(recorder, values)
        return first, second

    @replayable
    def top_k(
        self,
        x: Operand,
        k: int,
        *,
        keep: bool = False,
        out: tuple[Destination, Destination] | None = None,
    ) -> tuple[R, R]:
        """The `k` largest elements along the last axis, largest first, and their int64 indices.

        Ties go to the lowest index, and NaN comes last. In a program, a product that feeds only
        this step never exists as a whole.
        """
        scores = as_plain("x", x)
        recorder = self._begin()
        op = program_pb2.TopKOp(k=k)
        recorder.place(scores, op.input)
        if scores.shape[-1:] == (OPEN,):
            recorder.fewest_open_rows = max(recorder.fewest_open_rows, k)
        view = View.whole(dtype_of(scores), (*scores.shape[:-1], k))
        outs = out or (None, None)
        values = recorder.add(
            op,
            Slot(op.scores, operator.attrgetter("scores"), view, keep, outs[0]),
            Slot(
                op.indices,
                operator.attrgetter("indices"),
                view._replace(dtype=_dtypes.I64),
                keep,
                outs[1],
            ),
        )
        first, second = self._end(recorder, values)
        return first, second


def _norm_op(
    recorder: Recorder, x: Operand, weight: Operand | None, epsilon: float
) -> tuple[program_pb2.AddRmsNormOp, View]:
    rows = as_plain("x", x)
    op = program_pb2.AddRmsNormOp(epsilon=epsilon)
    recorder.place(rows, op.x)
    if weight is not None:
        recorder.place(as_plain("weight", weight), op.weight)
    return op, View.whole(dtype_of(rows), rows.shape)
