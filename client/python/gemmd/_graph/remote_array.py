"""Arrays in buffers on the server."""

from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gemmd._buffer import Buffer
from gemmd._graph.array import Array, Operators
from gemmd._graph.host import as_numpy
from gemmd._graph.view import Index, View


class Owner(Operators, Protocol):
    """What a `RemoteArray` needs of its client."""

    def dequantize(self, q: Any, /) -> Any: ...

    def fetch(self, array: "RemoteArray", /) -> Any: ...


class RemoteArray(Array):
    """An array in a buffer on the server. Its operators run at once, and keep their results there.

    An unnamed array keeps its lease while it or a view of it lives, and is then deleted. A named
    one is read-only, stays until it is deleted, and stands for whatever has the name at each use.
    """

    _resident = True
    _owner: Owner

    def __init__(self, owner: Owner, buffer: Buffer, view: View) -> None:
        super().__init__(owner, view)
        self._buffer = buffer

    @property
    def name(self) -> str | None:
        """The name that it was published under."""
        return self._buffer.name or None

    @property
    def id(self) -> str:
        """The id of its buffer."""
        return self._buffer.id

    def numpy(self) -> NDArray[Any]:
        """A copy of the values in this process; of a quantized array, as float32."""
        if self.quantized:
            return np.asarray(self._owner.dequantize(self))
        return np.asarray(self._owner.fetch(self))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("an array on the server cannot be read without a copy")
        return np.asarray(self.numpy(), dtype)

    def __float__(self) -> float:
        return float(self.numpy().item())

    def __setitem__(self, index: Index, values: object) -> None:
        target = self[index]
        if not isinstance(values, Array):
            values = np.broadcast_to(as_numpy(values).astype(self.dtype), target.shape)
        elif isinstance(values, RemoteArray) and values._is(target):
            return  # The second half of `x[i] += y`.
        self._owner.convert(values, out=target)

    def __iadd__(self, other: object) -> Self:
        self._owner.add(self, other, out=self)
        return self

    def __isub__(self, other: object) -> Self:
        self._owner.subtract(self, other, out=self)
        return self

    def __imul__(self, other: object) -> Self:
        self._owner.multiply(self, other, out=self)
        return self

    def __itruediv__(self, other: object) -> Self:
        self._owner.divide(self, other, out=self)
        return self

    def __repr__(self) -> str:
        key = f"name={self.name!r}" if self.name else f"id={self.id!r}"
        return f"RemoteArray(shape={self.shape}, dtype={self.dtype}, {key})"

    def _is(self, other: "RemoteArray") -> bool:
        return self._buffer is other._buffer and self._view == other._view

    def _viewed(self, view: View) -> Self:
        return type(self)(self._owner, self._buffer, view)
