"""What the families of operations build on."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from gemmd._arrays import Value
    from gemmd._recorder import Recorder

R = TypeVar("R")


class OperationsBase(abc.ABC, Generic[R]):
    """An operation records its ops, and a subclass decides when they run and what a result is."""

    @abc.abstractmethod
    def _begin(self) -> Recorder:
        """The recorder for one operation."""

    @abc.abstractmethod
    def _end(self, recorder: Recorder, values: list[Value]) -> list[R]:
        """One result for each of the operation's values."""
