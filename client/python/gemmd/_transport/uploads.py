"""Operands that are too large for a message, and go to whichever replica runs their call."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.message import Message
from numpy.typing import NDArray

from gemmd._buffer import Buffer
from gemmd._transport.connection import Connection
from gemmd._transport.messages import find
from gemmd.v1 import buffer_pb2, matrix_pb2


class Upload:
    """One operand's elements, and their copies in temporary buffers."""

    def __init__(self, data: NDArray[Any]) -> None:
        self._data = data
        self._copies: dict[Connection, Buffer] = {}

    def detach(self) -> None:
        """Stops depending on the caller's array."""
        self._data = self._data.copy()

    def on(self, connection: Connection, timeout: float | None) -> Buffer:
        """Its buffer on that replica, which is filled at the first use."""
        buffer = self._copies.get(connection)
        if buffer is None:
            request = buffer_pb2.CreateBufferRequest(bytes=self._data.nbytes)
            reply = connection.create_buffer(request, timeout, temporary=True)
            buffer = connection.adopt(reply.buffer.id)
            connection.transfers.upload(self._data, buffer.id, 0, timeout)
            self._copies[connection] = buffer
        return buffer

    def forget(self, connection: Connection) -> None:
        self._copies.pop(connection, None)

    def release(self) -> None:
        self._copies.clear()


def places_in(
    message: Message, uploads: Mapping[str, Upload]
) -> list[tuple[matrix_pb2.BufferRef, Upload]]:
    """The references in `message` whose ids are keys of `uploads`."""
    references = find(message, matrix_pb2.BufferRef) if uploads else ()
    return [(one, uploads[one.id]) for one in references if one.id in uploads]
