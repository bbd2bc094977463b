"""What all calls of programs share, whether they are prepared or not."""

import abc
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from gemmd._calls.names import explain_republication
from gemmd._calls.results import Results
from gemmd._errors import Error, NotFoundError
from gemmd._graph.recorder import Footprint
from gemmd._graph.remote_array import Owner
from gemmd._graph.value import Slot
from gemmd._graph.view import View
from gemmd._transport.connection import Connection
from gemmd._transport.endpoint import new_request_id
from gemmd._transport.flight import Flight
from gemmd._transport.messages import Responses
from gemmd._transport.prepared import PreparedCall
from gemmd._transport.router import Needs
from gemmd._transport.session import Session
from gemmd._transport.submissions import Access
from gemmd._transport.uploads import Upload
from gemmd.v1 import call_pb2

_T = TypeVar("_T")


class Plan(NamedTuple):
    """What a call touches, and where its results go.

    Attributes:
        results: What it gives.
        new_buffers: The results that come in buffers, rather than in the reply.
        downloads: Whether any of those is then read.
        needs: What ties it to a replica.
        access: What orders it among futures.
        names: The named arrays that it uses, as it expects to find them.
        uploads: Its large operands.
    """

    results: Results
    new_buffers: frozenset[Slot]
    downloads: bool
    needs: Needs
    access: Access
    names: Mapping[str, View]
    uploads: tuple[Upload, ...]

    @staticmethod
    def of(
        results: Results,
        new_buffers: frozenset[Slot],
        footprint: Footprint,
        large_operands: Iterable[Upload],
    ) -> "Plan":
        uploads = tuple(large_operands)
        downloads = any(not slot.keep for slot in new_buffers)
        needs = Needs(
            next(iter(footprint.ids), ""),
            tuple(footprint.names),
            keeps=any(slot.keep for slot in new_buffers),
            temporaries=downloads or bool(uploads),
        )
        access = Access(frozenset(footprint.ids), frozenset(footprint.written))
        return Plan(results, new_buffers, downloads, needs, access, dict(footprint.names), uploads)


class Call(abc.ABC):
    """One run of a program, on whichever replica it comes to.

    `operands` is anything that must stay alive until it ends.
    """

    def __init__(self, session: Session, client: Owner, plan: Plan, operands: object) -> None:
        self.plan = plan
        self._session = session
        self._client = client
        self._operands = operands
        self._request_id = ""

    @property
    def needs(self) -> Needs:
        return self.plan.needs

    @property
    def access(self) -> Access:
        return self.plan.access

    @property
    def downloads(self) -> bool:
        return self.plan.downloads

    def wait(self) -> list[Any]:
        """Runs it as a unary call."""
        return self._session.run(self.needs, self.attempt)

    def start(self, arrange: Callable[[list[Any]], _T]) -> Future[_T]:
        """Runs it on a stream. The future's result is `arrange` of the results."""
        return Flight(self._session, self, arrange).start()

    @abc.abstractmethod
    def encode(self, connection: Connection) -> bytes | PreparedCall:
        """Uploads the operands to a replica, and returns the program for its stream."""

    @abc.abstractmethod
    def _execute(
        self, connection: Connection, timeout: float | None
    ) -> tuple[Responses, call_pb2.CallStats]:
        """Uploads the operands to a replica, and makes the unary call once."""

    def finish(self, connection: Connection, responses: Responses) -> list[Any]:
        return self.plan.results.read(self._session, self._client, connection, responses)

    def discard(self, connection: Connection, responses: Responses) -> None:
        self.plan.results.discard(connection, responses)

    def note_failure(self, connection: Connection, error: Error) -> None:
        if isinstance(error, NotFoundError):
            for upload in self.plan.uploads:
                upload.forget(connection)
        explain_republication(self._session, connection, self.plan.names, error)

    def attempt(self, connection: Connection, timeout: float | None) -> list[Any]:
        """Runs it once, as a unary call to that replica."""
        writes = self.plan.access.writes
        if (writes or self.plan.new_buffers) and not self._request_id:
            self._request_id = new_request_id()
        try:
            responses, stats = connection.allocating(self._execute, connection, timeout)
        except Error as error:
            self.note_failure(connection, error)
            raise
        self._session.last_call.outcome = stats
        if self.plan.downloads and not writes:  # If a download fails, it must run anew.
            self._request_id = ""
        results = self.finish(connection, responses)
        for upload in self.plan.uploads:
            upload.served(connection)
        return results


def arranged(results: list[Any]) -> Any:
    """None, the one result, or a tuple."""
    if len(results) > 1:
        return tuple(results)
    return results[0] if results else None
