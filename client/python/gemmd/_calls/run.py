"""Runs what a `Recorder` collected, and turns the reply into arrays."""

import copy
import inspect
import itertools
import traceback
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar, cast

import numpy as np
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from numpy.typing import NDArray

from gemmd import _dtypes
from gemmd._calls.recording import InlineBudget, Recording
from gemmd._errors import InexactScalesWarning, NotFoundError
from gemmd._graph import host
from gemmd._graph.quantized import Quantized, read_quantized
from gemmd._graph.remote_array import Owner, RemoteArray
from gemmd._graph.value import Slot, Value
from gemmd._graph.view import View
from gemmd._transport.connection import Connection, set_lease
from gemmd._transport.endpoint import new_request_id
from gemmd._transport.flight import Flight, Work
from gemmd._transport.uploads import Upload, places_in
from gemmd.v1 import matrix_pb2, program_pb2, service_pb2, swizzle_pb2

_T = TypeVar("_T")

# By the type of an op: its field in `Op`, and its response if it has an RPC of its own.
_FIELDS: dict[object, str] = {
    field.message_type: field.name for field in program_pb2.Op.DESCRIPTOR.fields
}
_RESPONSES = {
    method.input_type: GetMessageClass(method.output_type)
    for method in service_pb2.DESCRIPTOR.services_by_name["GemmService"].methods
}


class Run:
    """One run of a recording, which gives `values`. It may grow or run again meanwhile."""

    def __init__(self, client: Owner, recorder: Recording, values: Sequence[Value]) -> None:
        self._client = client
        self._recorder = recorder
        self._session = recorder.session
        self._values = values
        self._wanted = {recorder.slot_of(value) for value in values if value._out is None}
        if any(slot.written for slot in self._wanted):
            raise ValueError("a view of a result that went to `out` cannot be fetched; read `out`")
        self._fetched: list[Slot] = []
        self._new_buffers: list[Slot] = []
        self._writes = False
        self._choose_destinations()
        self._downloads = any(not slot.keep for slot in self._new_buffers)
        self._needs = recorder.needs(any(slot.keep for slot in self._new_buffers), self._downloads)
        self._places: list[tuple[matrix_pb2.BufferRef, Upload]] = []

    def wait(self) -> list[Any]:
        """Runs it as a unary call."""
        session, steps = self._session, self._recorder.steps
        request: Any
        if len(steps) == 1 and steps[0].DESCRIPTOR in _RESPONSES:
            request = steps[0]
            request = copy.copy(request) if self._recorder.uploads else request
            response_type = _RESPONSES[request.DESCRIPTOR]
        else:
            request, response_type = self._program(), program_pb2.ExecuteResponse
        self._find_places(request)
        if session.reproducible:
            request.options.reproducible = True

        def attempt(connection: Connection, timeout: float | None) -> list[Any]:
            if (self._writes or self._new_buffers) and not request.options.request_id:
                request.options.request_id = new_request_id()
            self._upload(connection)
            try:
                reply: Any = connection.allocating(
                    connection.endpoint.call_once, request, response_type, timeout
                )
            except NotFoundError:
                self._forget_uploads(connection)
                raise
            session.last_call.stats = reply.stats
            is_program = response_type is program_pb2.ExecuteResponse
            if not self._writes and self._downloads:  # If a download fails, it must run anew.
                request.options.request_id = ""
            return self._results(connection, _responses_of(reply) if is_program else [reply])

        try:
            return session.run(self._needs, attempt)
        finally:
            request.ClearField("options")  # It may yet be an op in a longer program.
            self._places.clear()

    def start(self, arrange: Callable[[list[Any]], _T]) -> Future[_T]:
        """Runs it on a stream. The future's result is `arrange` of the results."""
        program = self._program()
        program.options.reproducible = self._session.reproducible
        self._find_places(program)

        def encode(connection: Connection) -> bytes:
            self._upload(connection)
            return program.SerializeToString()

        def finish(connection: Connection, reply: program_pb2.ExecuteResponse) -> _T:
            return arrange(self._results(connection, _responses_of(reply)))

        work = Work(
            self._needs, self._writes, self._downloads, encode, finish, self._forget_uploads
        )
        return Flight(self._session, work).start()

    def _program(self) -> program_pb2.ExecuteRequest:
        program = program_pb2.ExecuteRequest()
        for request in self._recorder.steps:
            getattr(program.ops.add(), _FIELDS[request.DESCRIPTOR]).CopyFrom(request)
        return program

    def _find_places(self, request: Message) -> None:
        if self._recorder.uploads:
            self._places = list(places_in(request, self._recorder.uploads))

    def _upload(self, connection: Connection) -> None:
        for reference, upload in self._places:
            reference.id = upload.on(connection, self._session.timeout).id

    def _forget_uploads(self, connection: Connection) -> None:
        for _, upload in self._places:
            upload.forget(connection)

    def _choose_destinations(self) -> None:
        inline = InlineBudget(self._session)
        for slot in self._recorder.slots:
            if slot.written:
                self._writes = True
            elif slot.out is None and slot not in self._wanted:
                slot.output.ClearField("destination")
                self._recorder.name(slot)
            else:
                self._fetched.append(slot)
                if not slot.keep and inline.take(slot.size):
                    slot.output.reply = matrix_pb2.ENCODING_DATA
                else:
                    set_lease(slot.output.new_buffer.lease, self._session.lease, not slot.keep)
                    self._new_buffers.append(slot)

    def _results(self, connection: Connection, responses: list[Any]) -> list[Any]:
        matrices = {slot: slot.locate(responses[slot.step]) for slot in self._fetched}
        # Every new buffer gets its owner before anything can fail.
        buffers = {
            slot: connection.adopt(matrix.buffer.id)
            for slot, matrix in matrices.items()
            if matrix.HasField("buffer")
        }
        stored = {
            slot: read(connection, self._session.timeout, _as_stored(matrix, slot), slot.view)
            for slot, matrix in matrices.items()
            if not slot.keep
        }
        for slot, result in stored.items():
            if isinstance(slot.out, np.ndarray):
                np.copyto(slot.out, seen_through(result, slot.view).reshape(slot.out.shape))
        for response in responses:
            if isinstance(response, swizzle_pb2.BlockScalesToMxfp8Response):
                _warn_of_inexact_scales(response.inexact_scales)

        results: list[Any] = []
        for value in self._values:
            slot = value._slot
            if value._out is not None:
                results.append(value._out)
            elif slot.keep:
                # Scales take their recipe's type, whichever one-byte type they came in.
                view = value._view._replace(dtype=_dtypes.FROM_WIRE[matrices[slot].type])
                results.append(RemoteArray(self._client, buffers[slot], view))
            elif slot.packed_shape:
                if not value._view.is_whole:
                    raise ValueError("a view of a packed result cannot be fetched")
                results.append(cast("NDArray[Any]", stored[slot]).reshape(slot.packed_shape))
            else:
                result = seen_through(stored[slot], value._view)
                if slot.host_shape and value._view.is_whole:
                    result = result.reshape(slot.host_shape)
                results.append(result if result.ndim else result[()])
        return results


def read(
    connection: Connection, timeout: float | None, matrix: matrix_pb2.Matrix, view: View
) -> NDArray[Any] | Quantized:
    """All that is stored in a result or a described buffer, of which `view` is a view."""

    def read_part(part: matrix_pb2.Matrix) -> NDArray[Any]:
        if part.HasField("buffer"):
            size = host.size_in_bytes(part)
            data = connection.transfers.download(part.buffer.id, part.buffer.offset, size, timeout)
        else:
            data = np.frombuffer(bytearray(part.data), np.uint8)
        return host.decode(part, data)

    if view.quantized:
        return read_quantized(matrix, view.batch, read_part)
    return read_part(matrix).view(view.dtype)


def seen_through(stored: NDArray[Any] | Quantized, view: View) -> Any:
    """Applies a view to what `read` returned."""
    if isinstance(stored, np.ndarray):
        return view.apply(stored)
    if view.windowed:
        raise ValueError("part of a quantized array cannot be fetched; dequantize it instead")
    return stored.mT if view.transposed else stored


def _as_stored(matrix: matrix_pb2.Matrix, slot: Slot) -> matrix_pb2.Matrix:
    """Describes each matrix of a packed result as one row, with its padding."""
    if slot.packed_shape:
        matrix.rows, matrix.cols = 1, slot.packed_shape[-1]
        matrix.order, matrix.leading_dimension = matrix_pb2.ORDER_ROW_MAJOR, 0
    return matrix


def _responses_of(reply: program_pb2.ExecuteResponse) -> list[Any]:
    return [getattr(result, result.WhichOneof("kind") or "") for result in reply.results]


def _warn_of_inexact_scales(count: int) -> None:
    if count:
        warning = InexactScalesWarning(
            f"{count} block scales are not powers of two; their values shrink by up to half"
        )
        warning.count = count
        modules = (
            frame.f_globals.get("__name__", "")
            for frame, _ in traceback.walk_stack(inspect.currentframe())
        )
        own_frames = itertools.takewhile(lambda name: name.startswith("gemmd."), modules)
        warnings.warn(warning, stacklevel=len(list(own_frames)) + 1)
