"""Turns operations on arrays into the ops of one request.

Every call is a program. An eager call is one with a single step, which goes to its own RPC where
it has one.
"""

import abc
import dataclasses
import weakref
from typing import Any, TypeVar, cast

import grpc
import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from gemmd import _dtypes, _reasons
from gemmd._buffer import Buffer
from gemmd._errors import make_error
from gemmd._graph.array import Array, Operators
from gemmd._graph.destinations import as_result, check_destination
from gemmd._graph.host import unwrapped
from gemmd._graph.operands import Destination, Plain, Tensor, dtype_of, is_quantized
from gemmd._graph.quantized import Quantized, parts
from gemmd._graph.remote_array import RemoteArray
from gemmd._graph.value import OUTPUT, Slot, Value
from gemmd._graph.view import OPEN, Shape, View, size_of
from gemmd.v1 import array_pb2, gemm_pb2, matrix_pb2, prepared_pb2, program_pb2, service_pb2

_Response = TypeVar("_Response", bound=Message)

# By the type of an op: its field in `Op`, and its own fields that are lists of messages.
_OP_FIELDS: dict[object, str] = {
    field.message_type: field.name for field in program_pb2.Op.DESCRIPTOR.fields
}
_LISTS: dict[object, list[str]] = {
    op: [field.name for field in op.fields if field.is_repeated and field.message_type]
    for op in (field.message_type for field in program_pb2.Op.DESCRIPTOR.fields)
    if op
}
_TRANSPOSES = {
    (False, False): gemm_pb2.TRANSPOSE_UNSPECIFIED,
    (True, False): gemm_pb2.TRANSPOSE_TRANSPOSE,
    (True, True): gemm_pb2.TRANSPOSE_CONJUGATE_TRANSPOSE,
    (False, True): gemm_pb2.TRANSPOSE_CONJUGATE,
}
_FEW_BYTES = 4096
_LARGE_RESULT_BYTES = 64 << 10
_MANY_ROWS = 64


@dataclasses.dataclass(slots=True)
class Footprint:
    """The buffers that ops use.

    Attributes:
        ids: Those that can be written, as an ordered set.
        written: Those of them that are written.
        names: The named ones, with a view of what each held when it was recorded.
    """

    ids: dict[str, None] = dataclasses.field(default_factory=dict)
    written: set[str] = dataclasses.field(default_factory=set)
    names: dict[str, View] = dataclasses.field(default_factory=dict)

    def copy(self) -> "Footprint":
        return Footprint(self.ids.copy(), self.written.copy(), self.names.copy())


class Recorder(abc.ABC):
    """Collects ops. A subclass says how the arrays of this process reach the server.

    Attributes:
        steps: The ops, each a message that `Op` has a field for.
        slots: The results of them all.
        inputs: What each call brings, if they are to be prepared.
        fewest_open_rows: What the ops need of the inputs whose rows are open.
        footprint: The buffers that they use.
        operands: Whatever keeps those alive.
    """

    def __init__(self, owner: Operators, limits: service_pb2.Limits) -> None:
        self.steps: list[Message] = []
        self.slots: list[Slot] = []
        self.inputs: list[Slot] = []
        self.fewest_open_rows = 1
        self.footprint = Footprint()
        self.operands: list[object] = []
        self._owner = weakref.ref(owner)  # A cycle would delay the release of the operands.
        self._limits = limits
        self._has_arrays = limits.max_tenant_programs > 0  # Both came with release 0.2.0.
        self._list_entries = 0
        self._copies: dict[tuple[Slot, View], Slot] = {}

    @abc.abstractmethod
    def ask(self, request: Message, response_type: type[_Response]) -> _Response:
        """Makes a call now, for an op that needs the server's word on the size of its result."""

    @abc.abstractmethod
    def is_shared(self, array: NDArray[Any]) -> bool:
        """Whether the array is in memory that the server maps."""

    def require_arrays(self, what: str) -> None:
        """A server of release 0.1.0 would ignore a view in silence, and misname other faults."""
        if not self._has_arrays:
            message = f"{what} needs a server of release 0.2.0 or later"
            raise make_error(grpc.StatusCode.UNIMPLEMENTED, message)

    def add(self, request: Message, *slots: Slot) -> list[Value]:
        """Appends an op, and returns its results."""
        for slot in slots:
            slot.out = unwrapped(slot.out)
            check_destination(slot)
            if slot.typed:
                slot.output.type = _dtypes.wire_type(slot.view.dtype)
        self._count(request)
        for slot in slots:
            slot.step = len(self.steps)
        self.steps.append(request)
        return [self._direct(slot) for slot in slots]

    def add_input(self, view: View) -> Value:
        _dtypes.wire_type(view.dtype)
        slot = Slot(matrix_pb2.Output(name=f"input {len(self.inputs)}"), OUTPUT, view)
        self.inputs.append(slot)
        return Value(cast("Operators", self._owner()), slot, view, None)

    def copy_ops_to(
        self, program: program_pb2.ExecuteRequest | prepared_pb2.PrepareProgramRequest
    ) -> None:
        for step in self.steps:
            getattr(program.ops.add(), _OP_FIELDS[step.DESCRIPTOR]).CopyFrom(step)

    def convert(
        self,
        source: Tensor,
        dtype: _dtypes.DType | None = None,
        keep: bool = False,
        out: Destination | None = None,
    ) -> Value:
        """A packed copy."""
        view = View.whole(dtype_of(source) if dtype is None else dtype, source.shape)
        op = program_pb2.ConvertOp()
        op.transpose = self.place_as_stored(source, op.input)
        return self.add(op, Slot(op.output, OUTPUT, view, keep, out))[0]

    def values_of(self, quantized: Tensor, dtype: _dtypes.DType = _dtypes.F32) -> Value:
        """Dequantizes all that is stored, for a view that only plain elements can have."""
        base = (
            quantized._viewed(quantized._view.base()) if isinstance(quantized, Array) else quantized
        )
        op = program_pb2.DequantizeOp()
        self.place(base, op.input)
        (values,) = self.add(op, Slot(op.output, OUTPUT, View.whole(dtype, base.shape)))
        if not isinstance(quantized, Array):
            return values
        return values._viewed(quantized._view._replace(dtype=dtype, quantized=False))

    def fetchable(self, value: Value) -> Value:
        """The same elements as the result of an op, and without much else that would come too."""
        slot, view = self.slot_of(value), value._view
        is_input = slot.step < 0
        if not is_input and (view is slot.view or not self._is_worth_cutting(slot, view)):
            return value
        if (slot, view) not in self._copies:
            self._copies[slot, view] = self.convert(value)._slot
        copy = self._copies[slot, view]
        return Value(value._owner, copy, copy.view, None)

    def in_type(self, tensor: Plain, dtype: _dtypes.DType) -> Plain:
        if dtype_of(tensor) == dtype:
            return tensor
        return (
            tensor.astype(dtype) if isinstance(tensor, np.ndarray) else self.convert(tensor, dtype)
        )

    def reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        """Unlike an array's own method, it makes any copy a step of this program."""
        if tensor.shape == shape:
            return tensor
        if isinstance(tensor, Quantized) or is_quantized(tensor):
            tensor = self.values_of(tensor)
        if isinstance(tensor, Array) and tensor._view.reshaped(shape) is None:
            tensor = self.convert(tensor)
        return tensor.reshape(shape)

    def apart(self, tensor: Plain, out: Destination | None, in_place: bool = False) -> Plain:
        """`tensor`, or a copy of it if writing `out` would change it while it is read.

        With `in_place`, the op can write exactly what it reads.
        """
        out = unwrapped(out)
        if (
            isinstance(tensor, RemoteArray)
            and isinstance(out, RemoteArray)
            and tensor._shares_buffer(out)
            and not (in_place and tensor._view == out._view)
            and tensor._view.may_overlap(out._view)
        ):
            return self.convert(tensor)
        return tensor

    def along(self, tensor: Tensor, axis: int) -> tuple[Tensor, array_pb2.Axis]:
        """The same elements in the same order, with `axis` as the rows or the columns."""
        shape = tensor.shape
        if axis == len(shape) - 1:
            return tensor, array_pb2.AXIS_COLUMNS
        matrices = (*shape[: axis + 1], size_of(shape[axis + 1 :]))
        return self.reshape(tensor, matrices), array_pb2.AXIS_ROWS

    def gather(self, op: array_pb2.GatherOp, source: Tensor, indices: Plain, axis: int) -> View:
        """Makes `op` take whole slices, and returns the view of its result."""
        self.require_arrays("indexing")
        matrices, op.axis = self.along(source, axis)
        count = size_of(indices.shape)
        by_rows = op.axis == array_pb2.AXIS_ROWS
        self.place(matrices, op.input, strided=True)
        self.place(self.reshape(indices, (count, 1) if by_rows else (count,)), op.indices)
        before, after = source.shape[:axis], source.shape[axis + 1 :]
        stored = (*before, count, size_of(after)) if by_rows else (*before, count)
        view = View.whole(_dtypes.F32 if is_quantized(source) else dtype_of(source), stored)
        return view.seen_as((*before, *indices.shape, *after))

    def place(self, tensor: Tensor, matrix: matrix_pb2.Matrix, strided: bool = False) -> None:
        """Makes `matrix` the operand.

        A transposed view of the server's memory costs a copy, unless the op is to be `strided`.
        Such an op also takes any view of a quantized array's values.
        """
        if strided and isinstance(tensor, Array) and tensor.quantized:
            as_stored = tensor._view.window and not tensor._view.transposed
            tensor = tensor if as_stored else self.values_of(tensor)
        if isinstance(tensor, Array) and transpose_of(tensor):
            view = tensor._view
            viewable = not (view.conjugated or view.quantized or view.dtype == _dtypes.E2M1)
            free = (view.is_packed and view.shape.count(OPEN) < 2) or (strided and not view.is_open)
            if free and viewable and self._has_arrays:
                self._refer_to_stored(tensor, matrix)
                view.set_view(matrix.view)
                return
        self.place_as_stored(self.upright(tensor), matrix)

    def upright(self, tensor: Tensor) -> Tensor:
        """The same values, needing no transpose."""
        if not transpose_of(tensor):
            return tensor
        if is_quantized(tensor):
            message = "a quantized array cannot be transposed here; dequantize it first"
            raise make_error(grpc.StatusCode.INVALID_ARGUMENT, message)
        return self.convert(tensor)

    def place_as_stored(self, tensor: Tensor, matrix: matrix_pb2.Matrix) -> gemm_pb2.Transpose:
        """Like `place`, but returns what the op must apply to `matrix` instead of copying."""
        if isinstance(tensor, np.ndarray):
            self._place_without_repeats(tensor, matrix)
        elif isinstance(tensor, Quantized):
            for part, place in parts(tensor, matrix):
                if isinstance(part, np.ndarray):
                    self.place_array(part, place)
                else:
                    self.place(part, place)
        elif tensor._view.window:
            self._refer_to_stored(tensor, matrix)
            tensor._view.set_window(matrix.window)
        else:
            self._place_view(tensor, matrix)
        return transpose_of(tensor)

    def place_array(self, array: NDArray[Any], matrix: matrix_pb2.Matrix) -> None:
        """Makes `matrix` just the array, without a view."""
        self._place_array(array if array.ndim >= 2 else array.reshape(1, -1), matrix)

    def slot_of(self, value: Value) -> Slot:
        if value._owner is not self._owner():
            raise ValueError("a Value can only be used in the program that recorded it")
        return value._slot

    def name(self, slot: Slot) -> str:
        """Lets later ops use the result."""
        if not slot.output.name:
            slot.output.name = f"v{slot.index}"
        return slot.output.name

    @abc.abstractmethod
    def _place_array(self, array: NDArray[Any], matrix: matrix_pb2.Matrix) -> None:
        """Makes `matrix` an array with at least two axes."""

    @abc.abstractmethod
    def _refer_to_shared(
        self, array: NDArray[Any], message: matrix_pb2.Matrix | matrix_pb2.Output
    ) -> bool:
        """Points `message` at the array in place, if it is in memory that the server maps."""

    def _refer(self, buffer: Buffer, reference: matrix_pb2.BufferRef) -> None:
        buffer.refer(reference)
        self.operands.append(buffer)
        if not buffer.name or buffer.writable:
            self.footprint.ids[buffer.id] = None

    def _refer_to_array(self, array: RemoteArray, reference: matrix_pb2.BufferRef) -> None:
        self._refer(array._buffer, reference)
        if array.name:
            self.footprint.names[array.name] = array._view

    def _refer_to_stored(self, array: Array, matrix: matrix_pb2.Matrix) -> None:
        if isinstance(array, RemoteArray):
            self._refer_to_array(array, matrix.buffer)
            if array.name:  # It may have been published again, perhaps in another shape.
                array._view.describe(matrix)
        else:
            matrix.value = self.name(self.slot_of(cast("Value", array)))

    def _place_view(self, array: Array, matrix: matrix_pb2.Matrix) -> None:
        if array.quantized:
            raise ValueError(
                "a quantized array can only be transposed, or cut to a rectangle of each of its "
                "matrices; dequantize it first"
            )
        self.require_arrays("this view")
        if backward := array._view.backward_axes:
            array = array._viewed(array._view.flipped(backward)._replace(conjugated=False))
        for axis in backward:
            op = array_pb2.GatherOp()
            view = self.gather(op, array, np.arange(array.shape[axis])[::-1], axis)
            (array,) = self.add(op, Slot(op.output, OUTPUT, view))
        self._refer_to_stored(array, matrix)
        array._view.set_view(matrix.view)

    def _place_without_repeats(self, array: NDArray[Any], matrix: matrix_pb2.Matrix) -> None:
        """A broadcast array travels as the elements that it has, and a view of them."""
        repeats = array.nbytes > _FEW_BYTES and 0 in array.strides and array.dtype != _dtypes.E2M1
        if repeats and self._has_arrays:
            own = array[tuple(slice(None if stride else 1) for stride in array.strides)]
            if own.size < array.size:
                View.whole(own.dtype, own.shape).broadcast_to(array.shape).set_view(matrix.view)
                array = own
        self.place_array(array, matrix)

    def _is_worth_cutting(self, slot: Slot, view: View) -> bool:
        if slot.keep or slot.out is not None or slot.packed_shape or not self._has_arrays:
            return False
        large = slot.size(open_rows=_MANY_ROWS) > _LARGE_RESULT_BYTES
        plain = not view.quantized and view.dtype != _dtypes.E2M1
        return large and plain and view.windowed and (view.window is not None or not view.is_open)

    def _count(self, op: Message) -> None:
        """Refuses the op that takes a program over a limit, while its caller is on the stack."""
        entries = self._list_entries + sum(len(getattr(op, x)) for x in _LISTS[op.DESCRIPTOR])
        if len(self.steps) >= self._limits.max_ops:
            excess = f"more than {self._limits.max_ops} ops (the server's --max_ops)"
        elif entries > self._limits.max_list_entries:
            excess = (
                f"{entries} list entries, where the server's --max_list_entries allows "
                f"{self._limits.max_list_entries}"
            )
        else:
            self._list_entries = entries
            return
        message = f"this step would give the call {excess}; split it into several"
        raise make_error(grpc.StatusCode.RESOURCE_EXHAUSTED, message, _reasons.LIMIT_EXCEEDED)

    def _direct(self, slot: Slot) -> Value:
        """Sends a result to the caller's array, if there is one, and returns its value."""
        slot.index = len(self.slots)
        self.slots.append(slot)
        out, view = slot.out, slot.view
        value = Value(cast("Operators", self._owner()), slot, view, out)
        if isinstance(out, np.ndarray) and view.window and out.shape == view.shape:
            stored = np.atleast_2d(out).mT if view.transposed else np.atleast_2d(out)
            slot.written = self._refer_to_shared(stored, slot.output)
        elif isinstance(out, RemoteArray):
            self._write(value, out)
        elif slot.keep and not view.is_whole and (view.is_packed or not view.window):
            if self._has_arrays and not view.quantized:  # Its buffer is to have its shape.
                slot.keep = False
                return self.convert(value, keep=True)
        if slot.written:
            buffer_id = out.id if isinstance(out, RemoteArray) else slot.output.buffer.id
            self.footprint.ids[buffer_id] = None
            self.footprint.written.add(buffer_id)
        return value

    def _write(self, value: Value, out: RemoteArray) -> None:
        """Has the op write `out` if it can, and else adds a conversion that does."""
        slot, source, target = value._slot, value._view, out._view
        if direct := as_result(target, source):
            if direct.window:
                direct.set_window(slot.output.window)
            else:
                self.require_arrays("this view")
                direct.set_view(slot.output.view)
            self._refer_to_array(out, slot.output.buffer)
            slot.written = True
            return
        # No op writes backwards or a transpose, but a conversion reads that way.
        backward = target.backward_axes
        source, target = source.flipped(backward), target.flipped(backward)
        if target.transposed:
            source, target = source.swapped(), target.swapped()
        slot.out = None
        self.convert(value._viewed(source), out=out._viewed(target))


def transpose_of(tensor: Tensor) -> gemm_pb2.Transpose:
    """What `Recorder.place_as_stored` would return."""
    if isinstance(tensor, np.ndarray | Quantized):
        return gemm_pb2.TRANSPOSE_UNSPECIFIED
    return _TRANSPOSES[tensor._view.transposed, tensor._view.conjugated]
