"""The futures that have no result yet, and their deadlines."""

import math
import threading
import time
from typing import Protocol


class Expirable(Protocol):
    def expire(self) -> None:
        """Called on a thread that must not block, when the deadline has passed."""


class Pending:
    """Thread-safe. It has a thread while any deadline lies ahead."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._deadlines: dict[Expirable, float] = {}
        self._wakes_at = math.inf  # Infinite while there is no thread.

    def set(self, entry: Expirable, deadline: float | None) -> None:
        """Adds an entry, or gives it another deadline, by `time.monotonic`."""
        deadline = math.inf if deadline is None else deadline
        with self._changed:
            self._deadlines[entry] = deadline
            if deadline < self._wakes_at:
                if self._wakes_at == math.inf:
                    threading.Thread(target=self._watch, name="gemmd-timeouts", daemon=True).start()
                self._wakes_at = deadline
                self._changed.notify_all()

    def lift_deadline(self, entry: Expirable) -> bool:
        """Returns False if it is too late: the entry has expired and been removed."""
        with self._changed:
            if entry not in self._deadlines:
                return False
            self._deadlines[entry] = math.inf
            return True

    def remove(self, entry: Expirable) -> None:
        with self._changed:
            self._deadlines.pop(entry, None)
            if not self._deadlines:
                self._changed.notify_all()

    def wait(self) -> None:
        """Returns when there is no entry."""
        with self._changed:
            self._changed.wait_for(lambda: not self._deadlines)

    def close(self) -> None:
        """Lets the thread end now, rather than at a deadline that no entry has any more."""
        with self._changed:
            if self._wakes_at < math.inf:
                self._wakes_at = 0
                self._changed.notify_all()

    def _watch(self) -> None:
        while due := self._next_due():
            while due:
                due.pop().expire()

    def _next_due(self) -> list[Expirable]:
        """Waits for the next entries to expire. Returns none if none ever will."""
        with self._changed:
            while self._wakes_at < math.inf:
                now = time.monotonic()
                if now < self._wakes_at:
                    self._changed.wait(min(self._wakes_at - now, threading.TIMEOUT_MAX))
                elif due := [entry for entry, at in self._deadlines.items() if at <= now]:
                    self._deadlines.update(dict.fromkeys(due, math.inf))
                    return due
                else:
                    self._wakes_at = min(self._deadlines.values(), default=math.inf)
            return []
