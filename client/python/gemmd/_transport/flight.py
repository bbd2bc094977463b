"""A future, from its first stream to its result."""

import contextlib
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, Generic, Protocol, TypeVar

import grpc

from gemmd._errors import Error, NotFoundError, UnavailableError, make_error
from gemmd._transport.connection import Connection
from gemmd._transport.messages import Responses
from gemmd._transport.prepared import PreparedCall
from gemmd._transport.retries import Retries
from gemmd._transport.router import Needs
from gemmd._transport.session import Session
from gemmd._transport.submissions import Access, Outcome, Submission

_T = TypeVar("_T")
# A server that works gets this long past a deadline to report it, and so to say that nothing ran.
_GRACE_SECONDS = 0.1


class Work(Protocol):
    """A program that can be sent to any replica that meets its `needs`."""

    @property
    def needs(self) -> Needs: ...

    @property
    def access(self) -> Access: ...

    @property
    def downloads(self) -> bool:
        """Whether `finish` blocks."""

    def encode(self, connection: Connection) -> bytes | PreparedCall:
        """Uploads the operands to a replica, and returns the program for it."""

    def finish(self, connection: Connection, responses: Responses) -> list[Any]:
        """Reads the results."""

    def discard(self, connection: Connection, responses: Responses) -> None:
        """Frees the results, which came too late."""

    def note_failure(self, connection: Connection, error: Error) -> None:
        """May block, and may reword the error."""


class Flight(Generic[_T]):
    """Sends work again if its replica goes away, unless it has an order among other futures.

    The future's result is `arrange` of the work's results.
    """

    def __init__(self, session: Session, work: Work, arrange: Callable[[list[Any]], _T]) -> None:
        self._session = session
        self._work = work
        self._arrange = arrange
        self._pending = session.fleet.futures
        self._retries = Retries(session.timeout)
        self._future: Future[_T] = Future()

    def start(self) -> Future[_T]:
        self._future.set_running_or_notify_cancel()
        try:
            self._session.run(self._work.needs, self._send)
        except BaseException:
            self._pending.remove(self)
            raise
        return self._future

    def expire(self) -> None:
        message = f"the call had no answer within its timeout of {self._session.timeout:g} s"
        self._settle(
            self._future.set_exception, make_error(grpc.StatusCode.DEADLINE_EXCEEDED, message)
        )

    def _send(self, connection: Connection, timeout: float | None) -> None:
        program = self._work.encode(connection)
        deadline = None if timeout is None else time.monotonic() + timeout
        self._pending.set(self, None if deadline is None else deadline + _GRACE_SECONDS)
        done = functools.partial(self._done, connection)
        connection.submit(Submission(program, self._work.access, deadline, done))

    def _done(self, connection: Connection, outcome: Outcome) -> None:
        if not self._pending.lift_deadline(self):
            if not isinstance(outcome, Error):
                self._work.discard(connection, outcome)
        elif isinstance(outcome, Error) or self._work.downloads:
            conclude = functools.partial(self._conclude, connection, outcome)
            self._session.fleet.finishers.submit(conclude)
        else:
            self._conclude(connection, outcome)

    def _conclude(self, connection: Connection, outcome: Outcome) -> None:
        try:
            if isinstance(outcome, Error):
                self._move(connection, outcome)
                return
            try:
                results = self._work.finish(connection, outcome)
            except Error as error:
                self._move(connection, error)
            else:
                self._settle(self._future.set_result, self._arrange(results))
        except Exception as error:  # noqa: BLE001 - the future's owner gets it.
            self._settle(self._future.set_exception, error)

    def _move(self, connection: Connection, error: Error) -> None:
        """Sends the work to another replica, or fails the future."""
        needs, successor = self._work.needs, None
        self._work.note_failure(connection, error)
        if not needs.buffer_id and isinstance(error, UnavailableError | NotFoundError):
            successor = self._session.router.after_failure(needs, connection, error, self._retries)
        if successor is None:
            self._settle(self._future.set_exception, error)
            return
        try:
            self._send(successor, self._retries.wait())
        except Error as next_error:
            self._move(successor, next_error)

    def _settle(self, setter: Callable[[Any], None], outcome: object) -> None:
        with contextlib.suppress(InvalidStateError):  # It has just expired.
            setter(outcome)
        self._pending.remove(self)  # Only now, so that `close` waits for what callbacks submit.
