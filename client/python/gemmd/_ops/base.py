"""What the families of operations build on."""

import abc
import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from gemmd._graph.recorder import Recorder
from gemmd._graph.value import Value

R = TypeVar("R")
_Method = TypeVar("_Method", bound=Callable[..., Any])


class OperationsBase(abc.ABC, Generic[R]):
    """An operation records its ops, and a subclass decides when they run and what a result is.

    To add an operation, write a public method in one of the families that `Operations` joins. The
    client, its futures and its programs then all have it.
    """

    @abc.abstractmethod
    def _begin(self) -> Recorder:
        """The recorder for one operation."""

    @abc.abstractmethod
    def _end(self, recorder: Any, values: list[Value]) -> list[R]:
        """One result for each of the operation's values. `recorder` is what `_begin` gave."""

    def _replay(
        self, operation: Callable[..., Any], arguments: tuple[Any, ...], settings: dict[str, Any]
    ) -> Any:
        """Calls a `replayable` operation, or gets its result from an earlier recording of it."""
        return operation(self, *arguments, **settings)


class Steps(OperationsBase[Value]):
    """Joined with some families, it records the operations that another one is made of."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def _begin(self) -> Recorder:
        return self._recorder

    def _end(self, recorder: Recorder, values: list[Value]) -> list[Value]:
        return values


def replayable(operation: _Method) -> _Method:
    """Marks an operation whose recording can serve again for other NumPy arrays of the same form.

    It must treat such arrays of more than one element just as it treats values of a program, and
    return one result or a tuple of several.
    """

    @functools.wraps(operation)
    def call(self: OperationsBase[Any], /, *arguments: Any, **settings: Any) -> Any:
        return self._replay(operation, arguments, settings)

    return cast("_Method", call)
