"""The results of recorded ops."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, Self, TypeAlias

from numpy.typing import DTypeLike, NDArray

from gemmd._graph.array import Array, Operators
from gemmd._graph.operands import Destination
from gemmd._graph.view import OPEN, Shape, View
from gemmd.v1 import matrix_pb2

Locator: TypeAlias = Callable[[Any], matrix_pb2.Matrix]

OUTPUT = operator.attrgetter("output")


@dataclasses.dataclass(eq=False, slots=True)
class Slot:
    """One result of an op.

    Attributes:
        output: Where the request asks for it.
        locate: Finds it in the op's response.
        view: Its type and shape.
        keep: Whether it stays on the server when it is asked for.
        out: The caller's array for it.
        typed: Whether the op takes a type for it, rather than having its own.
        host_shape: The shape that the same bytes have in this process, if it is not the view's.
        packed_shape: Likewise for a result in a `MatrixLayout`, whose elements are out of order.
        written: Whether the server writes `out` itself, rather than the client after the reply.
        step: The index of its op.
        index: Its position among all results.
    """

    output: matrix_pb2.Output
    locate: Locator
    view: View
    keep: bool = False
    out: Destination | None = None
    typed: bool = True
    host_shape: Shape | None = None
    packed_shape: Shape | None = None
    written: bool = False
    step: int = -1
    index: int = -1

    def size(self, open_rows: int) -> int:
        """At least its bytes in a reply, but for the padding of its scales."""
        view = self.view
        elements = math.prod(open_rows if x is OPEN else x for x in self.packed_shape or view.shape)
        return elements * view.dtype.itemsize * (2 if view.quantized else 1)


class Value(Array):
    """The result of a step in a `Program`. Its operators record more steps.

    A length that depends on an input with open rows is None in its `shape`.
    """

    _resident = False

    def __init__(self, owner: Operators, slot: Slot, view: View, out: Destination | None) -> None:
        super().__init__(owner, view)
        self._slot = slot
        self._out = out

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        raise TypeError("a Value has no elements yet; pass it to its program's run()")

    def __bool__(self) -> bool:
        raise TypeError("a Value has no elements yet, and so no truth value")

    def __setitem__(self, index: object, values: object) -> None:
        raise TypeError("a Value cannot be changed; use numpy.where, or its program's scatter")

    def __repr__(self) -> str:
        return f"Value(shape={self.shape}, dtype={self.dtype})"

    def _kept(self) -> "Value":
        """The same elements, as a result that stays on the server in a buffer of its own shape."""
        if self._out is not None:
            return self
        if not self._view.is_whole:
            copied: Value = self._owner.convert(self, keep=True)
            return copied
        self._slot.keep = True
        return self

    def _viewed(self, view: View) -> Self:
        return type(self)(self._owner, self._slot, view, None)
