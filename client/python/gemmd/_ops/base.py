"""What the families of operations build on."""

import abc
from typing import Any, Generic, TypeVar

from gemmd._graph.recorder import Recorder
from gemmd._graph.value import Value

R = TypeVar("R")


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
