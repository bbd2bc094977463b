"""A future, from its first stream to its result."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, NamedTuple, TypeVar

from gemmd._errors import Error, NotFoundError, UnavailableError
from gemmd._transport.connection import Connection
from gemmd._transport.retries import Retries
from gemmd._transport.router import Needs
from gemmd._transport.session import Session
from gemmd._transport.stream import Outcome, Submission
from gemmd.v1 import program_pb2

_T = TypeVar("_T")


class Work(NamedTuple, Generic[_T]):
    """A program that can be sent to any replica that meets its `needs`.

    Attributes:
        needs: What ties it to a replica.
        writes: Whether it writes the caller's buffers.
        downloads: Whether `finish` blocks.
        encode: Uploads the operands to a replica, and returns the request for it.
        finish: Makes the future's result.
        forget: Says that a replica may have lost the uploads.
    """

    needs: Needs
    writes: bool
    downloads: bool
    encode: Callable[[Connection], bytes]
    finish: Callable[[Connection, program_pb2.ExecuteResponse], _T]
    forget: Callable[[Connection], None]


class Flight(Generic[_T]):
    """Sends work again if its replica goes away, unless it has an order among other futures."""

    def __init__(self, session: Session, work: Work[_T]) -> None:
        self._session = session
        self._work = work
        self._retries = Retries(session.timeout)
        self._future: Future[_T] = Future()

    def start(self) -> Future[_T]:
        self._future.set_running_or_notify_cancel()
        self._session.run(self._work.needs, self._send)
        return self._future

    def _send(self, connection: Connection, timeout: float | None) -> None:
        work = self._work
        program = work.encode(connection)
        deadline = None if timeout is None else time.monotonic() + timeout
        done = functools.partial(self._done, connection)
        connection.submit(
            Submission(program, deadline, done, bool(work.needs.buffer_id), work.writes)
        )

    def _done(self, connection: Connection, outcome: Outcome) -> None:
        if isinstance(outcome, Error) and not self._may_move(outcome):
            self._future.set_exception(outcome)
        elif isinstance(outcome, Error) or self._work.downloads:
            try:
                connection.finish_later(functools.partial(self._conclude, connection, outcome))
            except RuntimeError as error:  # The interpreter is exiting.
                self._future.set_exception(error)
        else:
            self._conclude(connection, outcome)

    def _conclude(self, connection: Connection, outcome: Outcome) -> None:
        try:
            if isinstance(outcome, Error):
                self._move(connection, outcome)
                return
            try:
                result = self._work.finish(connection, outcome)
            except Error as error:
                self._move(connection, error)
            else:
                self._future.set_result(result)
        except Exception as error:  # noqa: BLE001 - the future's owner gets it.
            self._future.set_exception(error)

    def _move(self, connection: Connection, error: Error) -> None:
        """Sends the work to another replica, or fails the future."""
        work, router = self._work, self._session.router
        if isinstance(error, NotFoundError):
            work.forget(connection)
        successor = None
        if self._may_move(error):
            successor = router.after_failure(work.needs, connection, error, self._retries)
        if successor is None:
            self._future.set_exception(error)
            return
        try:
            self._send(successor, self._retries.wait())
        except Error as next_error:
            self._move(successor, next_error)

    def _may_move(self, error: Error) -> bool:
        return not self._work.needs.buffer_id and isinstance(
            error, UnavailableError | NotFoundError
        )
