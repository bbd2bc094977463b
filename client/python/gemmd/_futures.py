"""The client's operations, without waiting for them."""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from gemmd._calls.call import Call, arranged
from gemmd._calls.recording import Recording
from gemmd._calls.run import Run
from gemmd._graph.operands import Operand
from gemmd._graph.remote_array import Owner, RemoteArray
from gemmd._graph.value import Value
from gemmd._ops.operations import Operations
from gemmd._ops.search import Metric
from gemmd._replay import Replays
from gemmd._table import Table
from gemmd._table_search import TableSearch
from gemmd._transport.session import Session


class Futures(Operations[Future[Any]]):
    """The client's operations, returning a `concurrent.futures.Future` for each result.

    They share one stream to each replica. Those that touch the same bytes, one of them writing,
    run in the order submitted; a blocking call is not ordered with them. One that uses no unnamed
    array is sent again if its server goes away. They cannot be cancelled. Callbacks run on the
    client's own threads, and must not wait for another future.
    """

    def __init__(self, session: Session, client: Owner, replays: Replays) -> None:
        self._session = session
        self._client = client
        self._replays = replays

    def search(
        self,
        table: Operand | Table,
        queries: Operand,
        k: int,
        metric: Metric = "dot",
        *,
        mask: Operand | None = None,
        keep: bool = False,
    ) -> tuple[Future[Any], Future[Any]]:
        if not isinstance(table, Table):
            return super().search(table, queries, k, metric, mask=mask, keep=keep)
        scores, indices = _split(TableSearch(table, queries, k, metric, mask, keep).start(self), 2)
        return scores, indices

    def _begin(self) -> Recording:
        return Recording(self._session, self, deferred=True)

    def _end(self, recorder: Recording, values: list[Value]) -> list[Future[Any]]:
        for slot in recorder.slots:
            if isinstance(slot.out, RemoteArray):
                slot.out._buffer.written_by_futures = True
        return _start(Run(self._client, recorder, values), len(values))

    def _replay(
        self, operation: Callable[..., Any], arguments: tuple[Any, ...], settings: dict[str, Any]
    ) -> Any:
        found = self._replays.find(
            self._session, self._client, operation, arguments, settings, True
        )
        if found is None:
            return operation(self, *arguments, **settings)
        replay, payloads = found
        call = replay.call(self._session, self._client, payloads, (arguments, settings))
        return arranged(_start(call, call.plan.results.count))


def _start(call: Call, results: int) -> list[Future[Any]]:
    if results == 1:
        return [call.start(arranged)]
    return _split(call.start(list), results)


def _split(whole: Future[list[Any]], results: int) -> list[Future[Any]]:
    futures: list[Future[Any]] = [Future() for _ in range(results)]
    for future in futures:
        future.set_running_or_notify_cancel()
    whole.add_done_callback(functools.partial(_share_out, futures))
    return futures


def _share_out(futures: list[Future[Any]], whole: Future[list[Any]]) -> None:
    error = whole.exception()
    for index, future in enumerate(futures):
        if error:
            future.set_exception(error)
        else:
            future.set_result(whole.result()[index])
