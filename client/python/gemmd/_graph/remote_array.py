"""Arrays in buffers on the server."""

from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gemmd._buffer import Buffer
from gemmd._dtypes import holds_kind
from gemmd._graph import downloads
from gemmd._graph.array import Array, Operators
from gemmd._graph.host import as_numpy
from gemmd._graph.view import View, broadcast

_T = TypeVar("_T")


class Owner(Operators, Protocol):
    """What a `RemoteArray` needs of its client."""

    def dequantize(self, q: Any, /) -> Any: ...

    def put(self, array: Any, /) -> Any: ...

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

    def copy(self) -> Self:
        """A new, unnamed array on the server with the same values."""
        result: Self = self._owner.put(self._owner.fetch(self) if self.quantized else self)
        return result

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("an array on the server cannot be read without a copy")
        values, shared = downloads.download(self, self.numpy)
        return np.array(values, dtype, copy=True if copy and shared else None)

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.name:
            raise TypeError(
                "an unnamed RemoteArray belongs to its process and cannot be pickled; "
                "publish it under a name, or pickle its .numpy()"
            )
        return type(self), (self._owner, self._buffer, self._view)

    def __float__(self) -> float:
        return float(self.numpy().item())

    def __setitem__(self, index: Any, values: object) -> None:
        target = self[index]
        if not isinstance(values, Array):
            values = as_numpy(values).astype(self.dtype)
        elif isinstance(values, RemoteArray) and values._is(target):
            return  # The second half of `x[i] += y`.
        self._owner.convert(target._stretched(values), out=target)

    def __iadd__(self, other: object) -> Self:
        return self._update(self._owner.add, other)

    def __isub__(self, other: object) -> Self:
        return self._update(self._owner.subtract, other)

    def __imul__(self, other: object) -> Self:
        return self._update(self._owner.multiply, other)

    def __itruediv__(self, other: object) -> Self:
        return self._update(self._owner.divide, other)

    def __imatmul__(self, other: object) -> Self:
        product = self._owner.matmul(self, other, keep=True)  # It cannot overwrite its operand.
        if product.shape != self.shape:
            raise ValueError(f"@= cannot put a product of shape {product.shape} in {self.shape}")
        if not holds_kind(self.dtype, product.dtype):
            raise TypeError(f"@= cannot put a {product.dtype} product in {self.dtype}")
        self._owner.convert(product, out=self)
        return self

    def __repr__(self) -> str:
        key = f"name={self.name!r}" if self.name else f"id={self.id!r}"
        return f"RemoteArray(shape={self.shape}, dtype={self.dtype}, {key})"

    def _shares_buffer(self, other: "RemoteArray") -> bool:
        return self.id == other.id or (self.name is not None and self.name == other.name)

    def _is(self, other: object) -> bool:
        same = isinstance(other, RemoteArray) and self._shares_buffer(other)
        return same and self._view == cast("RemoteArray", other)._view

    def _update(self, operation: Callable[..., object], other: object) -> Self:
        operation(self, other, out=self)
        return self

    def _stretched(self, values: Any) -> Any:
        """`values` in this array's shape, by the rules of NumPy's assignment."""
        while values.ndim > self.ndim and len(values) == 1:
            values = values[0]
        if broadcast(values.shape, self.shape) != self.shape:
            raise ValueError(f"cannot assign values of shape {values.shape} to {self.shape}")
        if not isinstance(values, Array):
            return np.broadcast_to(values, self.shape)
        return values if values.shape == self.shape else values.broadcast_to(self.shape)

    def _viewed(self, view: View) -> Self:
        return type(self)(self._owner, self._buffer, view)


def unwrapped(array: _T) -> _T:
    """The `RemoteArray` behind the `weight` of an offloaded layer. Anything else is as it was."""
    return getattr(array, "_remote_array", array)
