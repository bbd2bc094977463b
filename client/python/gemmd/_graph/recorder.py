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
from gemmd._graph.array import Operators
from gemmd._graph.host import check_plain
from gemmd._graph.operands import Destination, Tensor
from gemmd._graph.quantized import Quantized, parts
from gemmd._graph.remote_array import RemoteArray
from gemmd._graph.value import OUTPUT, Slot, Value
from gemmd._graph.view import View
from gemmd.v1 import gemm_pb2, matrix_pb2, prepared_pb2, program_pb2, service_pb2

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


@dataclasses.dataclass(slots=True)
class Footprint:
    """The buffers that ops use.

    Attributes:
        ids: The unnamed ones, as an ordered set.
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
        self._list_entries = 0

    @abc.abstractmethod
    def ask(self, request: Message, response_type: type[_Response]) -> _Response:
        """Makes a call now, for an op that needs the server's word on the size of its result."""

    def add(self, request: Message, *slots: Slot) -> list[Value]:
        """Appends an op, and returns its results."""
        for slot in slots:
            self._check_destination(slot)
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
        self, source: Tensor, view: View, keep: bool = False, out: Destination | None = None
    ) -> Value:
        op = program_pb2.ConvertOp()
        op.transpose = self.place_as_stored(source, op.input)
        return self.add(op, Slot(op.output, OUTPUT, view, keep, out))[0]

    def place(self, tensor: Tensor, matrix: matrix_pb2.Matrix) -> None:
        """Makes `matrix` the operand. A transposed view of the server's memory costs a copy."""
        self.place_as_stored(self.upright(tensor), matrix)

    def upright(self, tensor: Tensor) -> Tensor:
        """The same values, needing no transpose."""
        if not transpose_of(tensor):
            return tensor
        return self.convert(tensor, View.whole(tensor.dtype, tensor.shape))

    def place_as_stored(self, tensor: Tensor, matrix: matrix_pb2.Matrix) -> gemm_pb2.Transpose:
        """Like `place`, but returns what the op must apply to `matrix` instead of copying."""
        if isinstance(tensor, np.ndarray):
            self._place_array(tensor if tensor.ndim >= 2 else tensor.reshape(1, -1), matrix)
        elif isinstance(tensor, Quantized):
            for part, place in parts(tensor, matrix):
                self.place(part, place)
        else:
            view = tensor._view.as_matrix()
            if isinstance(tensor, RemoteArray):
                self._refer_to_array(tensor, matrix.buffer)
                if tensor.name:  # It may have been published again, perhaps in another shape.
                    view.describe(matrix)
            elif isinstance(tensor, Value):
                matrix.value = self.name(self.slot_of(tensor))
            view.set_window(matrix.window)
            return _TRANSPOSES[view.transposed, view.conjugated]
        return gemm_pb2.TRANSPOSE_UNSPECIFIED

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
        if not buffer.name:
            self.footprint.ids[buffer.id] = None

    def _refer_to_array(self, array: RemoteArray, reference: matrix_pb2.BufferRef) -> None:
        self._refer(array._buffer, reference)
        if array.name:
            self.footprint.names[array.name] = array._view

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

    def _check_destination(self, slot: Slot) -> None:
        out = slot.out
        if out is None:
            return
        if not isinstance(out, np.ndarray | RemoteArray):
            raise TypeError(f"out must be a NumPy array or a RemoteArray, not {type(out).__name__}")
        check_plain(out)
        if slot.keep:
            raise ValueError("pass keep or out, not both")
        dtype = _dtypes.native(out.dtype)
        shape = (isinstance(out, np.ndarray) and slot.host_shape) or slot.view.shape
        if (out.shape, dtype) != (shape, slot.view.dtype):
            raise ValueError(
                f"out is {dtype} of shape {out.shape}, "
                f"but the result is {slot.view.dtype} of shape {shape}"
            )
        if (isinstance(out, RemoteArray) and out.quantized) != slot.view.quantized:
            raise TypeError(
                "out must be a quantized RemoteArray exactly if the result is quantized"
            )
        if isinstance(out, np.ndarray) and not out.flags.writeable:
            raise ValueError("out is read-only")
        if isinstance(out, RemoteArray) and (out._view.conjugated or not slot.view.is_matrix):
            raise ValueError(
                "out cannot be a conjugate, or take the product of a batch and a vector"
            )

    def _direct(self, slot: Slot) -> Value:
        """Sends a result to the caller's array, if there is one, and returns its value."""
        slot.index = len(self.slots)
        self.slots.append(slot)
        out, view = slot.out, slot.view
        value = Value(cast("Operators", self._owner()), slot, view, out)
        if isinstance(out, np.ndarray) and view.is_matrix and out.shape == view.shape:
            stored = np.atleast_2d(out).mT if view.transposed else np.atleast_2d(out)
            slot.written = self._refer_to_shared(stored, slot.output)
        elif isinstance(out, RemoteArray) and out._view.transposed == view.transposed:
            self._refer_to_array(out, slot.output.buffer)
            out._view.set_window(slot.output.window)
            slot.written = True
        elif isinstance(out, RemoteArray):  # No op writes a transpose, but a conversion reads one.
            slot.out = None
            source, target = view.as_matrix(), out._view.as_matrix()
            if target.transposed:
                source, target = source.swapped(), target.swapped()
            whole = View.whole(view.dtype, source.shape)
            self.convert(value._viewed(source), whole, out=out._viewed(target))
        if slot.written and slot.output.buffer.id:
            self.footprint.written.add(slot.output.buffer.id)
        return value


def transpose_of(tensor: Tensor) -> gemm_pb2.Transpose:
    """What `Recorder.place_as_stored` would return."""
    if isinstance(tensor, np.ndarray | Quantized):
        return gemm_pb2.TRANSPOSE_UNSPECIFIED
    return _TRANSPOSES[tensor._view.transposed, tensor._view.conjugated]
