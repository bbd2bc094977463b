"""A connection, and the settings that calls on it are made with."""

import copy
import threading
import weakref
from typing import TypeVar

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from gemmd._connection import Connection
from gemmd._shared_memory import SharedMemory
from gemmd.v1 import call_pb2, matrix_pb2

_Response = TypeVar("_Response", bound=Message)


class _LastCall(threading.local):
    stats: call_pb2.CallStats | None = None


class Session:
    """Clients, programs and arrays hold one. The connection closes when the last is gone."""

    def __init__(self, connection: Connection, timeout: float | None, reproducible: bool) -> None:
        self.connection = connection
        self.timeout = timeout
        self.reproducible = reproducible
        self.shared_memory = SharedMemory(connection)
        self.last_call = _LastCall()
        self._origin: Session | None = None
        finalizer = weakref.finalize(self, _close_in_background, connection)
        finalizer.atexit = False  # type: ignore[misc]  # The connection sees to that itself.

    def derive(self, timeout: float | None, reproducible: bool) -> "Session":
        """The same connection with other settings."""
        session = copy.copy(self)
        session.timeout = timeout
        session.reproducible = reproducible
        session._origin = self
        return session

    def call(self, request: Message, response_type: type[_Response]) -> _Response:
        return self.connection.endpoint.call(request, response_type, self.timeout)

    def upload(self, data: NDArray[np.uint8], buffer_id: str, offset: int) -> None:
        self.connection.transfers.upload(data, buffer_id, offset, self.timeout)

    def download(self, source: matrix_pb2.BufferRef, size: int) -> NDArray[np.uint8]:
        return self.connection.transfers.download(source.id, source.offset, size, self.timeout)


def _close_in_background(connection: Connection) -> None:
    # Closing waits for the connection's threads, and the collector may be running on one of them.
    threading.Thread(target=connection.close, name="gemmd-close", daemon=True).start()
