"""The two ways to defer work: programs and futures."""

import functools
from concurrent.futures import Future
from typing import Any

from gemmd._calls.recording import Recording
from gemmd._calls.run import Run
from gemmd._graph.remote_array import Owner
from gemmd._graph.value import Value
from gemmd._ops.operations import Operations
from gemmd._transport.session import Session


class Program(Operations[Value]):
    """Steps that run as one call, with the results between them staying on the server.

    It has the client's operations, but they only record a step and return a `Value`. It can run
    any number of times, and is used by one thread at a time.

    Example:
        program = gpu.program()
        scores, indices = program.top_k(program.matmul(queries, table.T), 5)
        scores, indices = program.run(scores, indices)
    """

    def __init__(self, session: Session, client: Owner) -> None:
        self._client = client
        self._recorder = Recording(session, self, deferred=True)

    def run(self, *values: Value) -> Any:
        """Runs every step, and returns None, the one value asked for, or a tuple of them.

        Each is what the client's own operation returns: a NumPy array, a `RemoteArray` if its step
        has `keep`, or its step's `out`.
        """
        return _arranged(Run(self._client, self._recorder, values).wait())

    def submit(self, *values: Value) -> Future[Any]:
        """Starts `run`, in order with the client's other futures."""
        return Run(self._client, self._recorder, values).start(_arranged)

    def _begin(self) -> Recording:
        return self._recorder

    def _end(self, recorder: Recording, values: list[Value]) -> list[Value]:
        return values


class Futures(Operations[Future[Any]]):
    """The client's operations, returning a `concurrent.futures.Future` for each result.

    They share one stream to each replica. Those that touch the same bytes, one of them writing,
    run in the order submitted; a blocking call is not ordered with them. One that uses no unnamed
    array is sent again if its server goes away. They cannot be cancelled. Callbacks run on the
    stream's thread, and must not wait for another future.
    """

    def __init__(self, session: Session, client: Owner) -> None:
        self._session = session
        self._client = client

    def _begin(self) -> Recording:
        return Recording(self._session, self, deferred=True)

    def _end(self, recorder: Recording, values: list[Value]) -> list[Future[Any]]:
        run = Run(self._client, recorder, values)
        if len(values) == 1:
            return [run.start(_arranged)]
        futures: list[Future[Any]] = [Future() for _ in values]
        for future in futures:
            future.set_running_or_notify_cancel()
        run.start(list).add_done_callback(functools.partial(_share_out, futures))
        return futures


def _arranged(results: list[Any]) -> Any:
    if len(results) > 1:
        return tuple(results)
    return results[0] if results else None


def _share_out(futures: list[Future[Any]], whole: Future[list[Any]]) -> None:
    error = whole.exception()
    for index, future in enumerate(futures):
        if error:
            future.set_exception(error)
        else:
            future.set_result(whole.result()[index])
