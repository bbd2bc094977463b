"""Calls of prepared programs, and the handles that a server has given for those.

A handle is only a cache entry, so a call always brings its whole program along. If the server has
forgotten the program, it is prepared again. If the server cannot keep it, or is too old to know
how, the call is sent as an ordinary program.
"""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import grpc

from gemmd import _reasons
from gemmd._errors import Error, make_error
from gemmd._transport.endpoint import Endpoint
from gemmd._transport.messages import Responses, responses_of
from gemmd.v1 import call_pb2, prepared_pb2, program_pb2

# After this many handles in a row turn out to be unknown, a call does without one.
MOST_MISSES = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Preparation:
    """A program for `PrepareProgram`. Its handles are forgotten when this object goes."""

    request: prepared_pb2.PrepareProgramRequest


class PreparedCall(NamedTuple):
    """One call. Calls that differ only in their payloads may share a `request`; none changes it.

    Attributes:
        program: What it runs.
        request: All but the handle and the inputs' `data`. It describes each input in full.
        payloads: The `data` of each input; empty for one that is in a buffer.
    """

    program: Preparation
    request: program_pb2.RunProgramRequest
    payloads: Sequence[bytes]

    @property
    def needs_handle(self) -> bool:
        """Whether it has no ordinary form, because an ordinary program cannot be repeated."""
        return self.request.repeat > 1

    def fill(self, request: program_pb2.RunProgramRequest, handle: str) -> None:
        request.CopyFrom(self.request)
        request.handle = handle
        inputs = request.inputs
        for index, payload in enumerate(self.payloads):
            if payload:
                inputs[index].data = payload

    def as_ordinary(self) -> program_pb2.ExecuteRequest:
        """A program that first gives each input its name, by a copy. See `ordinary_responses`."""
        call = program_pb2.RunProgramRequest()
        self.fill(call, "")
        program = program_pb2.ExecuteRequest(options=call.options)
        for declared, matrix in zip(self.program.request.inputs, call.inputs, strict=True):
            program.ops.add(convert={"input": matrix, "output": {"name": declared.name}})
        program.ops.extend(self.program.request.ops)
        return program

    def ordinary_responses(self, response: program_pb2.ExecuteResponse) -> Responses:
        return responses_of(
            response.results, range(-len(self.payloads), len(self.program.request.ops))
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Handle:
    """A server's answer to `PrepareProgram`."""

    text: str
    returning_ops: Sequence[int]


class Handles:
    """Those of one server. Thread-safe: a race only prepares a program twice."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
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
            reply = self._endpoint.call_once(
                program.request, prepared_pb2.PrepareProgramResponse, timeout
            )
        except Error as error:
            too_old = error.code == grpc.StatusCode.UNIMPLEMENTED
            if (too_old or error.reason == _reasons.LIMIT_EXCEEDED) and not required:
                self._refused.add(program)
                return None
            if too_old:
                message = (
                    f"repeat needs a server of release 0.2.0 or later at {self._endpoint.name}"
                )
                raise make_error(error.code, message) from None
            raise
        handle = self._known[program] = Handle(reply.handle, tuple(reply.returning_ops))
        return handle

    def forget(self, program: Preparation, handle: Handle) -> None:
        if self._known.get(program) is handle:
            self._known.pop(program, None)

    def run(
        self, call: PreparedCall, request_id: str, timeout: float | None
    ) -> tuple[Responses, call_pb2.CallStats]:
        """Makes a unary call."""
        for misses in range(1, MOST_MISSES + 1):
            handle = self.get(call.program, timeout, call.needs_handle)
            if handle is None:
                break
            request = program_pb2.RunProgramRequest()
            call.fill(request, handle.text)
            if request_id:
                request.options.request_id = request_id
            try:
                reply = self._endpoint.call_once(request, prepared_pb2.RunProgramResponse, timeout)
            except Error as error:
                replaced_by_older = error.code == grpc.StatusCode.UNIMPLEMENTED
                if error.reason != _reasons.PROGRAM_NOT_FOUND and not replaced_by_older:
                    raise
                self.forget(call.program, handle)
                if misses == MOST_MISSES and call.needs_handle:
                    raise
            else:
                return responses_of(reply.results, handle.returning_ops), reply.stats
        program = call.as_ordinary()
        program.options.request_id = request_id
        response = self._endpoint.call_once(program, program_pb2.ExecuteResponse, timeout)
        return call.ordinary_responses(response), response.stats
