"""An ordinary call, which sends its whole program."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from google.protobuf.message_factory import GetMessageClass

from gemmd._calls.call import Call, Plan
from gemmd._calls.recording import Recording
from gemmd._calls.results import Results, set_destination
from gemmd._graph.remote_array import Owner
from gemmd._graph.value import Value
from gemmd._transport.connection import Connection
from gemmd._transport.messages import Responses, responses_of
from gemmd._transport.uploads import Upload, places_in
from gemmd.v1 import call_pb2, matrix_pb2, program_pb2, service_pb2

_T = TypeVar("_T")

_RESPONSE_TYPES = {
    method.input_type: GetMessageClass(method.output_type)
    for method in service_pb2.DESCRIPTOR.services_by_name["GemmService"].methods
}


class Run(Call):
    """One run of a recording, which gives `values`. It may grow or run again meanwhile."""

    def __init__(self, client: Owner, recording: Recording, values: Sequence[Value]) -> None:
        if recording.inputs:
            raise ValueError("a program with inputs is run by calling what prepare() returns")
        session = recording.session
        results = Results(recording, values)
        new_buffers = results.in_new_buffers(session)
        for slot in results.fetched:
            set_destination(slot.output, slot, slot in new_buffers, session.lease)
        plan = Plan.of(results, new_buffers, recording.footprint, recording.uploads.values())
        super().__init__(session, client, plan, recording)
        self._recording = recording
        self._request: Any = None
        self._places: list[tuple[matrix_pb2.BufferRef, Upload]] = []

    def wait(self) -> list[Any]:
        """A single op goes to its own RPC, if it has one."""
        steps = self._recording.steps
        if len(steps) != 1 or steps[0].DESCRIPTOR not in _RESPONSE_TYPES:
            self._take_program()
        else:  # Copying the op would copy its operands.
            self._take(copy.copy(steps[0]) if self._recording.uploads else steps[0])
        try:
            return super().wait()
        finally:
            self._request.ClearField("options")  # It may yet be an op in a longer program.

    def start(self, arrange: Callable[[list[Any]], _T]) -> Future[_T]:
        self._take_program()
        return super().start(arrange)

    def encode(self, connection: Connection) -> bytes:
        self._upload(connection)
        program: bytes = self._request.SerializeToString()
        return program

    def _execute(
        self, connection: Connection, timeout: float | None
    ) -> tuple[Responses, call_pb2.CallStats]:
        request = self._request
        self._upload(connection)
        if self._request_id:
            request.options.request_id = self._request_id
        reply: Any = connection.endpoint.call_once(
            request, _RESPONSE_TYPES[request.DESCRIPTOR], timeout
        )
        if isinstance(reply, program_pb2.ExecuteResponse):
            return responses_of(reply.results, range(len(reply.results))), reply.stats
        return {0: reply}, reply.stats

    def _take_program(self) -> None:
        program = program_pb2.ExecuteRequest()
        self._recording.copy_ops_to(program)
        self._take(program)

    def _take(self, request: Any) -> None:
        self._request = request
        self._places = places_in(request, self._recording.uploads)
        if self._session.reproducible:
            request.options.reproducible = True

    def _upload(self, connection: Connection) -> None:
        for reference, upload in self._places:
            reference.id = upload.on(connection, self._session.timeout).id
