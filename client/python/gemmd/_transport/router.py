"""Which replica a call goes to, and where it goes next if that one fails."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Collection
from typing import NamedTuple, TypeVar

from gemmd import _reasons
from gemmd._errors import Error, NotFoundError, UnavailableError
from gemmd._transport.connection import Connection
from gemmd._transport.fleet import Fleet
from gemmd._transport.retries import Retries, is_transient
from gemmd.v1 import buffer_pb2, matrix_pb2

_T = TypeVar("_T")
_LOOKUP_SECONDS = 5.0
_LEAST_PATIENCE_SECONDS = 0.5
_MAX_NAMES = 1 << 16


class Needs(NamedTuple):
    """What ties a call to a replica.

    Attributes:
        buffer_id: One of the caller's buffers that it uses.
        names: The named buffers that it uses.
        keeps: Whether it makes buffers for the caller.
        temporaries: Whether it makes buffers for itself.
    """

    buffer_id: str = ""
    names: Collection[str] = ()
    keeps: bool = False
    temporaries: bool = False


NOTHING = Needs()


class Router:
    """Thread-safe. With `only`, every call goes to that replica."""

    def __init__(self, fleet: Fleet, only: Connection | None = None) -> None:
        self.fleet = fleet
        self.only = only
        self._lock = threading.Lock()
        # The caller's buffers are all made here, so that any of them can meet in a call.
        self._home: Connection | None = None
        self._names: dict[str, Connection | None] = {}  # None: preloaded, and so everywhere.

    @property
    def has_choice(self) -> bool:
        return self.fleet.several and self.only is None

    def replicas(self) -> list[Connection]:
        return self.fleet.replicas() if self.has_choice else [self.choose(NOTHING)]

    def choose(self, needs: Needs, timeout: float | None = None) -> Connection:
        fleet = self.fleet
        if self.only:
            return self.only
        if not fleet.several:
            replica = fleet.pick()
            if needs.keeps or (needs.names and self._home is None):  # More may join later.
                self._home = replica
            return replica
        if needs.buffer_id:
            return fleet.holder(needs.buffer_id)
        for name in needs.names:
            if name not in self._names:
                self._locate(name, timeout)
            if holder := self._names.get(name):
                return holder
        if needs.keeps:
            return self._choose_home(timeout)
        return fleet.steady(fleet.pick()) if needs.temporaries else fleet.pick()

    def run(
        self, needs: Needs, timeout: float | None, attempt: Callable[[Connection, float | None], _T]
    ) -> _T:
        """Calls `attempt` with a replica and a timeout until it returns or fails for good."""
        started, retries = time.monotonic(), None
        connection = self.choose(needs, timeout)
        left = timeout and max(timeout - (time.monotonic() - started), 1e-9)
        while True:
            try:
                return attempt(connection, left)
            except Error as error:
                retries = retries or Retries(timeout and timeout - (time.monotonic() - started))
                successor = self.after_failure(needs, connection, error, retries)
                if successor is None:
                    raise
            connection, left = successor, retries.wait()

    def after_failure(
        self, needs: Needs, failed: Connection, error: Error, retries: Retries
    ) -> Connection | None:
        """Where to try again after `retries.wait`, or None if the call has failed for good."""
        roams = not needs.buffer_id
        gone = isinstance(error, UnavailableError)
        misled = (
            roams and error.reason == _reasons.WRONG_INSTANCE
        )  # About one of its own temporaries.
        if gone or misled:
            self.fleet.report_lost(failed)
        # A name can move to another replica, and a reload gives a preloaded one a new id.
        missed = roams and bool(needs.names) and isinstance(error, NotFoundError)
        found = False
        if (missed or gone) and roams and self.has_choice:
            doubtful = [name for name in needs.names if missed or self._names.get(name)]
            found = all(self._locate(name, retries.time_left()) for name in doubtful)
        if not (is_transient(error) or misled or (missed and found)):
            return None
        successor = self.choose(needs, retries.time_left())
        at_once = gone and roams and self.fleet.is_up(successor)
        if error._retried and not at_once:
            return None
        return successor if retries.allow(error, roams=roams, at_once=at_once) else None

    def look_up(
        self, connection: Connection, name: str, timeout: float | None
    ) -> buffer_pb2.Buffer | None:
        """What has the name on that replica, if anything does and the replica answers."""
        request = buffer_pb2.GetBufferRequest(buffer=matrix_pb2.BufferRef(name=name))
        with contextlib.suppress(Error):
            return connection.endpoint.call_once(
                request, buffer_pb2.GetBufferResponse, min(_LOOKUP_SECONDS, _patience(timeout))
            ).buffer
        return None

    def remember(self, name: str, holder: Connection | None) -> None:
        if len(self._names) >= _MAX_NAMES:
            self._names.clear()
        self._names[name] = holder

    def settle(self, name: str, holder: Connection) -> None:
        """Like `remember`. The caller's buffers will be made there too, if it has none yet."""
        self.remember(name, holder)
        with self._lock:
            self._home = self._home or holder

    def _locate(self, name: str, timeout: float | None) -> bool:
        for connection in sorted(self.fleet.replicas(), key=lambda one: one is not self._home):
            if found := self.look_up(connection, name, timeout):
                if found.preloaded:
                    self.remember(name, None)
                else:
                    self.settle(name, connection)
                return True
        return False

    def _choose_home(self, timeout: float | None) -> Connection:
        fleet = self.fleet
        with self._lock:
            home = self._home
            if home is None or not (fleet.is_up(home) or fleet.ask_again(home, _patience(timeout))):
                home = self._home = fleet.steady(fleet.pick())
            return home


def _patience(timeout: float | None) -> float:
    """How long a call may wait for a silent replica, and still have time for another."""
    return math.inf if timeout is None else max(timeout / 2, _LEAST_PATIENCE_SECONDS)
