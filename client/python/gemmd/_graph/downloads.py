"""Downloads that the caller did not ask for in so many words."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from numpy.typing import NDArray

from gemmd._errors import DownloadWarning, warn

_LARGE_BYTES = 2 << 20


@dataclasses.dataclass
class _Cause:
    name: str
    copies: dict[int, tuple[object, NDArray[Any]]] = dataclasses.field(default_factory=dict)


_cause: contextvars.ContextVar[_Cause | None] = contextvars.ContextVar("cause", default=None)
_warned_of: set[str] = set()


@contextlib.contextmanager
def caused_by(name: str) -> Iterator[None]:
    """Within it an array comes down only once, and a large one gives a warning with that name."""
    token = _cause.set(_cause.get() or _Cause(name))
    try:
        yield
    finally:
        _cause.reset(token)


def download(array: object, fetch: Callable[[], NDArray[Any]]) -> tuple[NDArray[Any], bool]:
    """The array's values, and whether they may be given out again."""
    cause = _cause.get()
    if cause is None:
        return fetch(), False
    if id(array) not in cause.copies:
        values = fetch()
        cause.copies[id(array)] = array, values  # Holding the array keeps its id from being reused.
        advice = "does not run on the server", "call .numpy() first if that is what you want"
        _warn_once(cause.name, values.nbytes, *advice)
    return cause.copies[id(array)][1], True


def note_result(name: str, size: int) -> None:
    """The function of that name ran on the server, and its result of `size` bytes was fetched."""
    advice = "the array's methods and the client's operations can keep a result on the server"
    _warn_once(name, size, "returns a NumPy array", advice)


def _warn_once(name: str, size: int, reason: str, advice: str) -> None:
    if size > _LARGE_BYTES and name not in _warned_of:
        _warned_of.add(name)
        warn(DownloadWarning(f"{name} {reason}, so {size >> 20} MiB came down for it; {advice}"))
