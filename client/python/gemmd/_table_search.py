"""Searching a table that may be growing meanwhile."""

import math
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmd._graph.operands import Operand, as_plain
from gemmd._ops.search import Metric, Searching, check_k
from gemmd._table import Table

_STEPS_PER_SEGMENT = 8


class TableSearch:
    """One search of a `Table`.

    It covers the ids that this client knows of and some more, and reads the table's counter in the
    same call. If the table has outgrown that, it runs again.
    """

    def __init__(
        self,
        table: Table,
        queries: Operand,
        k: int,
        metric: Metric,
        mask: Operand | None,
        keep: bool,
    ) -> None:
        check_k(k, math.inf)
        self._table = table._segments
        self._queries = as_plain("queries", queries)
        self._mask = None if mask is None else as_plain("mask", mask)
        if self._mask is not None and not self._mask.ndim:
            raise ValueError("mask has no axis; it needs one entry for each id")
        self._settings = k, metric
        self._keep = keep
        self._covered = 0.0

    def wait(self, client: Searching[Any]) -> tuple[Any, Any]:
        with self._table.explained():
            while True:
                scores, indices, count = self._attempt(client)
                if self._is_complete(count):
                    return scores, indices

    def start(self, futures: Searching[Future[Any]]) -> Future[list[Any]]:
        """The future's result is the scores and the indices."""
        if isinstance(self._queries, np.ndarray):  # A second attempt reads them later.
            self._queries = self._queries.copy()
        if isinstance(self._mask, np.ndarray):
            self._mask = self._mask.copy()
        outcome: Future[list[Any]] = Future()
        outcome.set_running_or_notify_cancel()
        self._submit(futures, outcome)
        return outcome

    def _submit(self, futures: Searching[Future[Any]], outcome: Future[list[Any]]) -> None:
        scores, indices, count = self._attempt(futures)

        def conclude(count: Future[Any]) -> None:  # The other two are settled before this one.
            try:
                with self._table.explained():
                    if not self._is_complete(count.result()):
                        self._submit(futures, outcome)
                        return
            except Exception as error:  # noqa: BLE001 - the future's owner gets it.
                outcome.set_exception(error)
            else:
                outcome.set_result([scores.result(), indices.result()])

        count.add_done_callback(conclude)

    def _attempt(self, operations: Searching[Any]) -> tuple[Any, Any, Any]:
        table, mask, count = self._table, self._mask, self._table.count
        segments = table.covering(count)
        last = segments[-1]
        # With few different lengths, the server seldom meets a program that is new to it.
        step = max((last.stop - last.start) // _STEPS_PER_SEGMENT, 1)
        self._covered = stop = min(last.stop, count - (count - last.start) % step + step)
        if mask is not None:
            if mask.shape[-1] <= stop:
                self._covered, stop = math.inf, mask.shape[-1]
            mask = mask[..., :stop]
        parts = [
            part[: stop - segment.start]
            for segment in segments
            if segment.start < max(stop, 1)
            for part in (segment.rows, segment.squares)
        ]
        return operations._search_segments(
            self._queries, *self._settings, mask, self._keep, table.counter, *parts
        )

    def _is_complete(self, counter: NDArray[np.int64]) -> bool:
        self._table.note_count(counter.item())
        return bool(counter.item() <= self._covered)
