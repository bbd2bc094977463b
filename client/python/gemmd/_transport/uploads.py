"""Operands that are too large for a message, and go to whichever replica runs their call."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.message import Message
from numpy.typing import NDArray

from gemmd._buffer import Buffer
from gemmd._errors import NotFoundError
from gemmd._transport.connection import Connection
from gemmd._transport.messages import find
from gemmd.v1 import buffer_pb2, matrix_pb2


class Upload:
    """One operand's elements, and their copies in temporary buffers."""

    def __init__(self, data: NDArray[Any]) -> None:
        self._data = data
        self._detached = False
        self._copies: dict[Connection, Buffer] = {}

    def detach(self) -> None:
        """Stops depending on the caller's array, and may serve any number of calls."""
        self._detached = True
        self._data = self._data.copy()

    def on(self, connection: Connection, timeout: float | None) -> Buffer:
        """Its buffer on that replica, which is filled at the first use."""
        buffer = self._copies.get(connection)
        if buffer is None:
            buffer = self._in_spare(connection, timeout) or self._in_new(connection, timeout)
            self._copies[connection] = buffer
        return buffer

    def served(self, connection: Connection) -> None:
        """A call has succeeded there. Unless more will follow, its buffer becomes a spare."""
        if not self._detached and (buffer := self._copies.pop(connection, None)):
            connection.leases.spares.put(buffer, self._data.nbytes)

    def forget(self, connection: Connection) -> None:
        self._copies.pop(connection, None)

    def release(self) -> None:
        self._copies.clear()

    def _in_spare(self, connection: Connection, timeout: float | None) -> Buffer | None:
        if buffer := connection.leases.spares.take(self._data.nbytes):
            try:
                connection.transfers.upload(self._data, buffer.id, 0, timeout)
            except NotFoundError:  # The server has restarted, say.
                return None
        return buffer

    def _in_new(self, connection: Connection, timeout: float | None) -> Buffer:
        request = buffer_pb2.CreateBufferRequest(bytes=self._data.nbytes)
        reply = connection.create_buffer(request, timeout, temporary=True)
        buffer = connection.adopt(reply.buffer.id)
        connection.transfers.upload(self._data, buffer.id, 0, timeout)
        return buffer


def places_in(
    message: Message, uploads: Mapping[str, Upload]
) -> list[tuple[matrix_pb2.BufferRef, Upload]]:
    """The references in `message` whose ids are keys of `uploads`."""
    references = find(message, matrix_pb2.BufferRef) if uploads else ()
    return [(one, uploads[one.id]) for one in references if one.id in uploads]
