"""Calls of prepared programs, and the handles that a server has given for those.

A handle is only a cache entry, so a call always brings its whole program along. If the server has
forgotten the program, it is prepared again. If the server cannot keep it, or is too old to know
how, the call is sent as an ordinary program.
"""

import copy
import dataclasses
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

import grpc

from gemmd import _reasons
from gemmd._errors import Error
from gemmd._transport import releases
from gemmd._transport.endpoint import Endpoint
from gemmd._transport.framing import SMALL_BYTES, Piece, as_bytes, frame, size_of
from gemmd._transport.messages import Responses, field_header, responses_of
from gemmd.v1 import call_pb2, matrix_pb2, prepared_pb2, program_pb2

# After this many handles in a row turn out to be unknown, a call does without one.
MOST_MISSES = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Preparation:
    """A program for `PrepareProgram`. Its handles are forgotten when this object goes."""

    request: prepared_pb2.PrepareProgramRequest


class Blank:
    """A `RunProgramRequest` that lacks its handle and its inputs' `data`, for many calls to share.

    Attributes:
        request: It describes each input in full, and never changes.
        size: At least the bytes of a call, less its handle.
    """

    def __init__(self, request: program_pb2.RunProgramRequest, data_sizes: Sequence[int]) -> None:
        self.request = request
        settings = copy.copy(request)
        settings.ClearField("inputs")
        # A call is these pieces, with its handle in the first gap and its payloads in the others.
        self._pieces: list[Piece] = [b"", settings.SerializeToString(), b""]
        for matrix, size in zip(request.inputs, data_sizes, strict=True):
            head = matrix.SerializeToString()
            head += field_header(matrix.DATA_FIELD_NUMBER, size) if size else b""
            self._pieces += [
                field_header(request.INPUTS_FIELD_NUMBER, len(head) + size) + head,
                b"",
            ]
        self.size = sum(map(size_of, self._pieces)) + sum(data_sizes)

    def encode(self, handle: bytes, payloads: Sequence[Piece], more_fields: bytes) -> bytes:
        """Protobuf would take several times as long as this, and copy each payload twice."""
        pieces = self._pieces.copy()
        pieces[::2] = handle, more_fields, *payloads
        return frame(pieces) if self.size > SMALL_BYTES else b"".join(cast("list[bytes]", pieces))

    def fill(self, request: program_pb2.RunProgramRequest, payloads: Iterable[bytes]) -> None:
        """Unlike `encode`, it takes payloads of any size."""
        request.CopyFrom(self.request)
        for matrix, payload in zip(request.inputs, payloads, strict=True):
            if payload:
                matrix.data = payload


class PreparedCall(NamedTuple):
    """One call.

    Attributes:
        program: What it runs.
        blank: Its request.
        payloads: The `data` of each input; empty for one that is in a buffer. Up to `SMALL_BYTES`,
            it is `bytes`.
    """

    program: Preparation
    blank: Blank
    payloads: Sequence[Piece]

    @property
    def needs_handle(self) -> bool:
        """Whether it has no ordinary form, because an ordinary program cannot be repeated."""
        return self.blank.request.repeat > 1

    def as_ordinary(self) -> program_pb2.ExecuteRequest:
        """A program that first gives each input its name, by a copy. See `ordinary_responses`."""
        call = program_pb2.RunProgramRequest()
        self.blank.fill(call, map(as_bytes, self.payloads))
        program = program_pb2.ExecuteRequest(options=call.options)
        for declared, matrix in zip(self.program.request.inputs, call.inputs, strict=True):
            program.ops.add(convert={"input": matrix, "output": {"name": declared.name}})
        program.ops.extend(self.program.request.ops)
        return program

    def ordinary_responses(self, response: program_pb2.ExecuteResponse) -> Responses:
        return responses_of(
            response.results, range(-len(self.payloads), len(self.program.request.ops))
        )


class Handle:
    """A server's answer to `PrepareProgram`."""

    def __init__(self, reply: prepared_pb2.PrepareProgramResponse) -> None:
        self.text = reply.handle
        self.as_field = program_pb2.RunProgramRequest(handle=reply.handle).SerializeToString()
        self.returning_ops = tuple(reply.returning_ops)


class Handles:
    """Those of one server. Thread-safe: a race only prepares a program twice.

    With `for_stream`, every program returns something. Release 0.1.0 takes a prepared call on a
    stream for an empty program, and only the lack of results tells its success from a real one.
    """

    def __init__(self, endpoint: Endpoint, for_stream: bool = False) -> None:
        self._endpoint = endpoint
        self._for_stream = for_stream
        self._known: weakref.WeakKeyDictionary[Preparation, Handle] = weakref.WeakKeyDictionary()
        self._refused: weakref.WeakSet[Preparation] = weakref.WeakSet()

    def known(self, program: Preparation) -> Handle | None:
        return self._known.get(program)

    def get(self, program: Preparation, timeout: float | None, required: bool) -> Handle | None:
        """Prepares the program if need be.

        Unless a handle is `required`, returns None for a program that the server will never keep.
        """
        handle = self._known.get(program)
        if handle or (program in self._refused and not required):
            return handle
        try:
            reply = self._prepare(program.request, timeout)
        except Error as error:
            too_old = error.code == grpc.StatusCode.UNIMPLEMENTED
            if (too_old or error.reason == _reasons.LIMIT_EXCEEDED) and not required:
                self._refused.add(program)
                return None
            if too_old:
                raise releases.too_old("repeat", self._endpoint.name) from None
            raise
        handle = self._known[program] = Handle(reply)
        return handle

    def forget(self, program: Preparation, handle: Handle) -> None:
        if self._known.get(program) is handle:
            self._known.pop(program, None)

    def run(
        self, call: PreparedCall, request_id: str, timeout: float | None
    ) -> tuple[Responses, call_pb2.CallStats]:
        """Makes a unary call."""
        more_fields = b""
        if request_id:  # Protobuf merges these options into the blank's.
            options = call_pb2.CallOptions(request_id=request_id)
            more_fields = program_pb2.RunProgramRequest(options=options).SerializeToString()
        for misses in range(1, MOST_MISSES + 1):
            handle = self._known.get(call.program) or self.get(
                call.program, timeout, call.needs_handle
            )
            if handle is None:
                break
            request = call.blank.encode(handle.as_field, call.payloads, more_fields)
            try:
                encoded = self._endpoint.call_raw_once("RunProgram", request, timeout)
            except Error as error:
                replaced_by_older = error.code == grpc.StatusCode.UNIMPLEMENTED
                if error.reason != _reasons.PROGRAM_NOT_FOUND and not replaced_by_older:
                    raise
                self.forget(call.program, handle)
                if misses == MOST_MISSES and call.needs_handle:
                    raise
            else:
                reply = prepared_pb2.RunProgramResponse.FromString(encoded)
                return responses_of(reply.results, handle.returning_ops), reply.stats
        program = call.as_ordinary()
        program.options.request_id = request_id
        response = self._endpoint.call_once(program, program_pb2.ExecuteResponse, timeout)
        return call.ordinary_responses(response), response.stats

    def _prepare(
        self, request: prepared_pb2.PrepareProgramRequest, timeout: float | None
    ) -> prepared_pb2.PrepareProgramResponse:
        reply = self._endpoint.call_once(request, prepared_pb2.PrepareProgramResponse, timeout)
        if reply.returning_ops or not self._for_stream:
            return reply
        request = copy.copy(request)
        request.ops.add().convert.input.type = matrix_pb2.DATA_TYPE_U8  # It has no elements.
        return self._endpoint.call_once(request, prepared_pb2.PrepareProgramResponse, timeout)
