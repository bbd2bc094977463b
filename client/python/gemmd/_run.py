"""Runs what a `Recorder` collected, and turns the reply into arrays."""

from __future__ import annotations

import inspect
import itertools
import traceback
import warnings
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from gemmd import _dtypes, _host
from gemmd._arrays import RemoteArray, Value
from gemmd._connection import Buffer
from gemmd._endpoint import new_request_id
from gemmd._errors import Error, InexactScalesWarning
from gemmd._quantized import Quantized, read_quantized
from gemmd._recorder import InlineBudget, size_of
from gemmd._view import View
from gemmd.v1 import gemm_pb2, matrix_pb2, program_pb2, swizzle_pb2

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from google.protobuf.message import Message
    from numpy.typing import NDArray

    from gemmd._client import Client
    from gemmd._recorder import Recorder, Slot
    from gemmd._session import Session
    from gemmd._stream import Outcome

_T = TypeVar("_T")

# The ops that have an RPC of their own.
_RESPONSES: dict[str, type[Message]] = {
    "gemm": gemm_pb2.GemmResponse,
    "gemm_strided_batched": gemm_pb2.GemmStridedBatchedResponse,
    "gemm_array": gemm_pb2.GemmArrayResponse,
    "swizzle_scales": swizzle_pb2.SwizzleScalesResponse,
    "unswizzle_scales": swizzle_pb2.UnswizzleScalesResponse,
    "block_scales_to_mxfp8": swizzle_pb2.BlockScalesToMxfp8Response,
}


class Run:
    """One run of a recording, which gives `values`. It may grow or run again meanwhile."""

    def __init__(self, client: Client, recorder: Recorder, values: Sequence[Value]) -> None:
        self._client = client
        self._recorder = recorder
        self._session = recorder.session
        self._values = values
        self._wanted = {recorder.slot_of(value) for value in values if value._out is None}
        if any(slot.written for slot in self._wanted):
            raise ValueError("a view of a result that went to `out` cannot be fetched; read `out`")
        self._fetched: list[Slot] = []
        self._writes = False
        self._downloads = False
        self._choose_destinations()

    def wait(self) -> list[Any]:
        """Runs it as a unary call."""
        session, steps = self._session, self._recorder.steps
        request: Any
        if len(steps) == 1 and steps[0][0] in _RESPONSES:
            kind, request = steps[0]
            response_type = _RESPONSES[kind]
        else:
            request, response_type = self._program(), program_pb2.ExecuteResponse
        if session.reproducible:
            request.options.reproducible = True
        if self._writes:
            request.options.request_id = new_request_id()
        try:
            reply: Any = session.connection.allocating(session.call, request, response_type)
        finally:
            request.ClearField("options")  # It may yet be an op in a longer program.
        session.last_call.stats = reply.stats
        is_program = response_type is program_pb2.ExecuteResponse
        return self._results(_responses_of(reply) if is_program else [reply])

    def start(self, arrange: Callable[[list[Any]], _T]) -> Future[_T]:
        """Runs it on the stream. The future's result is `arrange` of the results."""
        future: Future[_T] = Future()
        future.set_running_or_notify_cancel()
        connection = self._session.connection

        def finish(reply: program_pb2.ExecuteResponse) -> None:
            try:
                future.set_result(arrange(self._results(_responses_of(reply))))
            except Exception as error:  # noqa: BLE001 - the future's owner gets it.
                future.set_exception(error)

        def done(outcome: Outcome) -> None:
            if isinstance(outcome, Error):
                future.set_exception(outcome)
            elif self._downloads:
                try:
                    connection.finishers.submit(finish, outcome)
                except RuntimeError as error:  # The interpreter is exiting.
                    future.set_exception(error)
            else:
                finish(outcome)

        program = self._program()
        program.options.reproducible = self._session.reproducible
        connection.submit(program.SerializeToString(), self._session.timeout, done)
        return future

    def _program(self) -> program_pb2.ExecuteRequest:
        program = program_pb2.ExecuteRequest()
        for kind, request in self._recorder.steps:
            getattr(program.ops.add(), kind).CopyFrom(request)
        return program

    def _choose_destinations(self) -> None:
        connection = self._session.connection
        inline = InlineBudget(connection)
        for slot in self._recorder.slots:
            if slot.written:
                self._writes = True
            elif slot.out is None and slot not in self._wanted:
                slot.output.ClearField("destination")
                self._recorder.name(slot)
            else:
                self._fetched.append(slot)
                if not slot.keep and inline.take(size_of(slot.view)):
                    slot.output.reply = matrix_pb2.ENCODING_DATA
                else:
                    connection.set_lease(slot.output.new_buffer.lease, temporary=not slot.keep)
                    self._writes = True
                    self._downloads |= not slot.keep

    def _results(self, responses: list[Any]) -> list[Any]:
        matrices = {slot: slot.locate(responses[slot.step]) for slot in self._fetched}
        # Every new buffer gets its owner before anything can fail.
        buffers = {
            slot: Buffer(self._session.connection, matrix.buffer.id)
            for slot, matrix in matrices.items()
            if matrix.HasField("buffer")
        }
        stored = {
            slot: read(self._session, matrix, slot.view)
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
            else:
                result = seen_through(stored[slot], value._view)
                if slot.host_shape and value._view.is_whole:
                    result = result.reshape(slot.host_shape)
                results.append(result if result.ndim else result[()])
        return results


def read(session: Session, matrix: matrix_pb2.Matrix, view: View) -> NDArray[Any] | Quantized:
    """All that is stored in a result or a described buffer, of which `view` is a view."""

    def read_part(part: matrix_pb2.Matrix) -> NDArray[Any]:
        if part.HasField("buffer"):
            data = session.download(part.buffer, _host.size_in_bytes(part))
        else:
            data = np.frombuffer(bytearray(part.data), np.uint8)
        return _host.decode(part, data)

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
