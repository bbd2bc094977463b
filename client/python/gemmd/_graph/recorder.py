"""Turns operations on arrays into the ops of one request.

Every call is a program. An eager call is one with a single step, which goes to its own RPC where
it has one.
"""

import abc
import math
import weakref
from typing import Any, TypeVar, cast

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from gemmd import _dtypes
from gemmd._buffer import Buffer
from gemmd._graph.array import Operators
from gemmd._graph.operands import Destination, Tensor
from gemmd._graph.quantized import Quantized, parts
from gemmd._graph.remote_array import RemoteArray
from gemmd._graph.value import OUTPUT, Slot, Value
from gemmd._graph.view import View
from gemmd.v1 import gemm_pb2, matrix_pb2, program_pb2

_Response = TypeVar("_Response", bound=Message)

_TRANSPOSES = {
    (False, False): gemm_pb2.TRANSPOSE_UNSPECIFIED,
    (True, False): gemm_pb2.TRANSPOSE_TRANSPOSE,
    (True, True): gemm_pb2.TRANSPOSE_CONJUGATE_TRANSPOSE,
    (False, True): gemm_pb2.TRANSPOSE_CONJUGATE,
}


class Recorder(abc.ABC):
    """Collects ops. A subclass says how the arrays of this process reach the server.

    Attributes:
        steps: The ops, each a message that `Op` has a field for.
        slots: The results of them all.
        buffer_ids: The unnamed buffers that they use, as an ordered set.
        names: The named ones.
    """

    def __init__(self, owner: Operators) -> None:
        self.steps: list[Message] = []
        self.slots: list[Slot] = []
        self.buffer_ids: dict[str, None] = {}
        self.names: set[str] = set()
        self._owner = weakref.ref(owner)  # A cycle would delay the release of the operands.
        self._operands: list[object] = []  # Keeps their buffers alive.

    @abc.abstractmethod
    def ask(self, request: Message, response_type: type[_Response]) -> _Response:
        """Makes a call now, for an op that needs the server's word on the size of its result."""

    def add(self, request: Message, *slots: Slot) -> list[Value]:
        """Appends an op, and returns its results."""
        for slot in slots:
            self._check_destination(slot)
            if slot.typed:
                slot.output.type = _dtypes.wire_type(slot.view.dtype)
        for slot in slots:
            slot.step = len(self.steps)
        self.steps.append(request)
        return [self._direct(slot) for slot in slots]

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
                self._refer(tensor._buffer, matrix.buffer)
                if tensor.name:  # It may have been published again, perhaps in another shape.
                    matrix.type = _dtypes.wire_type(view.dtype)
                    matrix.rows, matrix.cols = view.stored
                    matrix.batch_count = math.prod(view.batch)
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
        self._operands.append(buffer)
        if buffer.name:
            self.names.add(buffer.name)
        else:
            self.buffer_ids[buffer.id] = None

    def _check_destination(self, slot: Slot) -> None:
        out = slot.out
        if out is None:
            return
        if not isinstance(out, np.ndarray | RemoteArray):
            raise TypeError(f"out must be a NumPy array or a RemoteArray, not {type(out).__name__}")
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
            self._refer(out._buffer, slot.output.buffer)
            out._view.set_window(slot.output.window)
            slot.written = True
        elif isinstance(out, RemoteArray):  # No op writes a transpose, but a conversion reads one.
            slot.out = None
            source, target = view.as_matrix(), out._view.as_matrix()
            if target.transposed:
                source, target = source.swapped(), target.swapped()
            whole = View.whole(view.dtype, source.shape)
            self.convert(value._viewed(source), whole, out=out._viewed(target))
        return value


def transpose_of(tensor: Tensor) -> gemm_pb2.Transpose:
    """What `Recorder.place_as_stored` would return."""
    if isinstance(tensor, np.ndarray | Quantized):
        return gemm_pb2.TRANSPOSE_UNSPECIFIED
    return _TRANSPOSES[tensor._view.transposed, tensor._view.conjugated]
