"""Threads for work that blocks."""

import contextvars
import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_T = TypeVar("_T")


class Workers:
    """A pool that starts threads as it needs them. Thread-safe.

    `ThreadPoolExecutor` will not do: it refuses work once the main thread has ended, and it keeps
    an interrupted interpreter from exiting until its queue is empty.
    """

    def __init__(self, most: int, name: str) -> None:
        self._most = most
        self._name = name
        self._queue: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._queue = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self._unfinished = 0
        self._closed = False

    def submit(self, work: Callable[[], _T]) -> Future[_T]:
        """Runs `work` with the caller's context variables; after `close`, on this thread."""
        future: Future[_T] = Future()
        with self._lock:
            if not self._closed:
                if self._threads <= self._unfinished and self._threads < self._most:
                    threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                    self._threads += 1
                self._unfinished += 1
                self._queue.put((future, functools.partial(contextvars.copy_context().run, work)))
                return future
        _fulfil(future, work)
        return future

    def close(self) -> None:
        """The threads end when they have done what is queued."""
        with self._lock:
            self._closed = True
            for _ in range(self._threads):
                self._queue.put(None)

    def _serve(self) -> None:
        while item := self._queue.get():
            _fulfil(*item)
            del item  # An idle thread must not keep arrays alive.
            with self._lock:
                self._unfinished -= 1


def _fulfil(future: Future[_T], work: Callable[[], _T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 - the future's owner gets it.
            future.set_exception(error)
            del future  # It would form a cycle with the traceback.
