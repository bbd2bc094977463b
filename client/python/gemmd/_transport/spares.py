"""Temporary buffers that have served one call, and wait for the next."""

import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from gemmd._buffer import Buffer

_IDLE_SECONDS = 1.0
_MOST_BYTES = 128 << 20
_SHARE_OF_QUOTA = 16


class _Spare(NamedTuple):
    buffer: Buffer
    size: int
    expires: float


class Spares:
    """Those of one connection. Thread-safe.

    A loop of calls then neither makes nor deletes buffers, and keeps its operands at the addresses
    that the server's CUDA graphs were recorded with. A buffer is deleted by being dropped here.

    Args:
        quota: The bytes that the tenant may hold.
        wake: Asks another thread to call `expire` now, and again at each time that it returns.
    """

    def __init__(self, quota: int, wake: Callable[[], None]) -> None:
        self._most_bytes = min(_MOST_BYTES, quota // _SHARE_OF_QUOTA)
        self._wake = wake
        self._lock = threading.Lock()
        self._spares: list[_Spare] = []  # The oldest is first.
        self._watched = False

    def take(self, size: int) -> Buffer | None:
        """One of just that size. If there is none, the others make room for a new buffer."""
        with self._lock:
            for index, spare in enumerate(self._spares):
                if spare.size == size:
                    return self._spares.pop(index).buffer
            self._spares.clear()
        return None

    def put(self, buffer: Buffer, size: int) -> None:
        """No call that has used the buffer may still take effect."""
        with self._lock:
            if size + sum(spare.size for spare in self._spares) <= self._most_bytes:
                self._spares.append(_Spare(buffer, size, time.monotonic() + _IDLE_SECONDS))
                if not self._watched:
                    self._watched = True
                    self._wake()

    def expire(self) -> float:
        """Drops those that have waited too long. Returns when the next will have, or infinity."""
        with self._lock:
            now = time.monotonic()
            self._spares = [spare for spare in self._spares if spare.expires > now]
            self._watched = bool(self._spares)
            return self._spares[0].expires if self._spares else math.inf

    def clear(self) -> None:
        with self._lock:
            self._spares.clear()
