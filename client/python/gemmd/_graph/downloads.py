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
        if values.nbytes > _LARGE_BYTES and cause.name not in _warned_of:
            _warned_of.add(cause.name)
            message = (
                f"{cause.name} does not run on the server, so {values.nbytes >> 20} MiB came down "
                "for it; call .numpy() first if that is what you want"
            )
            warn(DownloadWarning(message))
    return cause.copies[id(array)][1], True
