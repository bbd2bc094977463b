"""Lets one thread cancel the unary calls that others make for some piece of work."""

import concurrent.futures
import contextvars
import threading
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import grpc

_T = TypeVar("_T")
_Arguments = TypeVarTuple("_Arguments")


class Scope:
    """Covers the calls of what it runs, and of the `Workers` that that uses. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: set[grpc.Future[bytes]] = set()
        self._cancelled = False

    def run(self, work: Callable[[], _T]) -> _T:
        return _within(self, work)

    def cancel(self) -> None:
        """The calls in flight, and all later ones, raise `concurrent.futures.CancelledError`."""
        with self._lock:
            self._cancelled = True
            calls = list(self._calls)
        for call in calls:
            call.cancel()

    def wait_for(self, start: "Callable[[], grpc.Future[bytes]]") -> bytes:
        if self._cancelled:
            raise concurrent.futures.CancelledError
        call = start()
        with self._lock:
            self._calls.add(call)
            if self._cancelled:
                call.cancel()
        try:
            return call.result()
        except grpc.FutureCancelledError:
            raise concurrent.futures.CancelledError from None
        finally:
            with self._lock:
                self._calls.discard(call)


_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)
current = _scope.get


def shielded(work: Callable[[*_Arguments], _T], *arguments: *_Arguments) -> _T:
    """For a short call whose outcome the client must learn, to know which buffers it owns."""
    return _within(None, lambda: work(*arguments))


def _within(scope: Scope | None, work: Callable[[], _T]) -> _T:
    token = _scope.set(scope)
    try:
        return work()
    finally:
        _scope.reset(token)
