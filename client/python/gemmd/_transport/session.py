"""The replicas, and the settings that calls to them are made with."""

import copy
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from google.protobuf.message import Message

from gemmd._transport.connection import Connection
from gemmd._transport.fleet import Fleet
from gemmd._transport.router import NOTHING, Needs, Router
from gemmd._transport.shared_memory import SharedMemory
from gemmd._transport.transfer import chunk_bytes
from gemmd.v1 import call_pb2, prepared_pb2

_T = TypeVar("_T")
_Response = TypeVar("_Response", bound=Message)


class _LastCall(threading.local):
    """`outcome` is its stats, or a `RunProgramResponse` that nobody has had to parse yet."""

    outcome: call_pb2.CallStats | bytes | None = None

    @property
    def stats(self) -> call_pb2.CallStats | None:
        if isinstance(self.outcome, bytes):
            self.outcome = prepared_pb2.RunProgramResponse.FromString(self.outcome).stats
        return self.outcome


class Session:
    """Clients, programs and arrays hold one. The connections close when the last is gone."""

    def __init__(
        self, fleet: Fleet, lease: float, timeout: float | None, reproducible: bool
    ) -> None:
        self.fleet = fleet
        self.lease = lease
        self.router = Router(fleet)
        self.timeout = timeout
        self.reproducible = reproducible
        self.shared_memory = SharedMemory()
        self.last_call = _LastCall()
        self._origin: Session | None = None
        finalizer = weakref.finalize(self, _close_in_background, fleet)
        finalizer.atexit = False  # type: ignore[misc]  # The fleet sees to that itself.

    @property
    def chunk_bytes(self) -> int:
        return chunk_bytes(self.fleet.limits.max_message_bytes)

    def derive(self, timeout: float | None, reproducible: bool) -> "Session":
        """The same connections with other settings."""
        session = copy.copy(self)
        session.timeout = timeout
        session.reproducible = reproducible
        session._origin = self
        return session

    def confined_to(self, connection: Connection) -> "Session":
        """The same settings, for one replica."""
        session = self.derive(self.timeout, self.reproducible)
        session.router = Router(self.fleet, connection)
        return session

    def run(self, needs: Needs, attempt: Callable[[Connection, float | None], _T]) -> _T:
        """See `Router.run`."""
        return self.router.run(needs, self.timeout, attempt)

    def call(
        self, request: Message, response_type: type[_Response], needs: Needs = NOTHING
    ) -> _Response:
        """Makes a call that is safe to repeat."""
        return self.run(
            needs,
            lambda replica, timeout: replica.endpoint.call_once(request, response_type, timeout),
        )


def _close_in_background(fleet: Fleet) -> None:
    # Closing waits for the connections' threads, and the collector may be running on one of them.
    threading.Thread(target=fleet.close, name="gemmd-close", daemon=True).start()
