"""Which failures are tried again, and when."""

import math
import random
import time

from gemmd import _reasons
from gemmd._errors import AbortedError, Error, UnavailableError

_PAUSES = (0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64)
_LONGEST_HINT = 5.0
# A call that kills its server must not go on to kill them all.
_MOST_LOSSES = 2


class Retries:
    """The attempts of one call."""

    __slots__ = ("_deadline", "_due", "_failures", "_losses")

    def __init__(self, timeout: float | None) -> None:
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._due = 0.0
        self._failures = 0
        self._losses = 0

    def allow(self, error: Error, *, roams: bool = False, at_once: bool = False) -> bool:
        """Counts a failure, and says whether to try again after `wait`.

        Args:
            error: Why the attempt failed.
            roams: Whether any server would run the call.
            at_once: Whether the next attempt is on a server that needs no time to recover.
        """
        self._losses += roams and error._lost
        if self._failures == len(_PAUSES) or self._losses == _MOST_LOSSES:
            return False
        hint = min(error.retry_delay or 0, _LONGEST_HINT)
        pause = 0 if at_once else max(_PAUSES[self._failures], hint) * random.uniform(1, 1.25)
        self._failures += 1
        self._due = error._at + pause  # So the futures of a broken stream all wait together.
        return max(self._due, time.monotonic()) + pause < self._deadline

    def wait(self) -> float | None:
        """Sleeps until the next attempt is due, and returns its timeout."""
        time.sleep(max(self._due - time.monotonic(), 0))
        return self.time_left()

    def time_left(self) -> float | None:
        return None if self._deadline == math.inf else max(self._deadline - time.monotonic(), 1e-9)


def is_transient(error: Error) -> bool:
    if isinstance(error, AbortedError):
        return error.reason == _reasons.REPEATED_REQUEST
    return isinstance(error, UnavailableError) or error.reason == _reasons.OVERLOADED
