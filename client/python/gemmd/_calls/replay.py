"""The shortest way through a prepared call whose inputs are in its request."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmd._calls.call import Call, arranged
from gemmd._calls.forms import Form, PreparedRun
from gemmd._errors import DeadlineExceededError, Error
from gemmd._graph.remote_array import Owner
from gemmd._graph.value import Slot
from gemmd._transport.connection import Connection
from gemmd._transport.framing import Piece
from gemmd._transport.retries import is_transient
from gemmd._transport.session import Session
from gemmd.v1 import prepared_pb2

_parse_reply = prepared_pb2.RunProgramResponse.FromString


class Replay:
    """Makes calls of one form. Thread-safe.

    A thread that has slept through a call comes back to cold caches, where each Python function
    costs microseconds. So the usual case is done here in one piece: one plain result, no large
    constants, no write to a buffer, and a handle that the server knows. Anything else is left to
    `PreparedRun`.
    """

    def __init__(self, form: Form, lease: float) -> None:
        self._form = form
        plan = form.plan
        values = plan.results.verbatim() or []
        usual = len(values) == 1 and not (plan.new_buffers or plan.uploads or plan.access.writes)
        self._result = values[0] if usual else None
        self._head: bytes | None = None  # What comes before the result's elements in a reply.
        self._size = 0
        if self._result:
            self._program = form.variants.with_uploads_at({}, plan.new_buffers, lease)
            self._op = self._program.request.ops[self._result[0].step].WhichOneof("kind") or ""

    def call(
        self, session: Session, client: Owner, payloads: Sequence[Piece], operands: object
    ) -> Call:
        return PreparedRun(session, client, self._form, payloads, operands)

    def wait(self, session: Session, client: Owner, payloads: Sequence[Piece]) -> Any:
        """Makes a unary call, and returns its result or a tuple of them."""
        if self._result is None:
            return arranged(self.call(session, client, payloads, None).wait())
        slot, view = self._result

        def attempt(connection: Connection, timeout: float | None) -> Any:
            if handle := connection.handles.known(self._program):
                request = self._form.blank.encode(handle.as_field, payloads, b"")
                try:
                    reply = connection.endpoint.call_raw_once("RunProgram", request, timeout)
                except Error as error:
                    if is_transient(error) or isinstance(error, DeadlineExceededError):
                        raise  # After a refusal, the long way finds the cause or the cure.
                else:
                    session.last_call.outcome = reply
                    head = self._head
                    if head and reply.startswith(head):
                        data = bytearray(memoryview(reply)[len(head) : len(head) + self._size])
                    else:
                        data = self._parse(reply, slot)
                    array: NDArray[Any] = np.ndarray(view.shape, view.dtype, data)
                    return array if view.shape else array[()]
            return arranged(self.call(session, client, payloads, None).attempt(connection, timeout))

        return session.router.run(self._form.plan.needs, session.timeout, attempt)

    def _parse(self, encoded: bytes, slot: Slot) -> bytearray:
        """The result's elements. It notes where they lie, to spare later replies two copies."""
        reply = _parse_reply(encoded)
        matrix = slot.locate(getattr(reply.results[0], self._op))
        data = bytearray(matrix.data)
        if self._head is None and data:
            versions = []
            for byte in (b"\0", b"\1"):  # The two differ first where the elements begin.
                matrix.data = byte * len(data)
                versions.append(np.frombuffer(reply.SerializeToString(), np.uint8))
            self._size = len(data)
            self._head = versions[0][: np.argmax(versions[0] != versions[1])].tobytes()
        return data
