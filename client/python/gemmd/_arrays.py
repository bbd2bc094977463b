"""Arrays on the server: in a buffer, or between two steps of a program."""

from __future__ import annotations

import abc
import copy
import math
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gemmd._host import as_numpy

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from numpy.typing import DTypeLike, NDArray

    from gemmd._client import Client
    from gemmd._connection import Buffer
    from gemmd._dtypes import DType
    from gemmd._operands import Destination, Operand
    from gemmd._operations import Operations
    from gemmd._recorder import Slot
    from gemmd._view import Index, Shape, View


class Array(abc.ABC):
    """What `RemoteArray` and `Value` share. Transposes and slices are views; they copy nothing."""

    __array_ufunc__ = None  # Makes `ndarray @ array` call `__rmatmul__`.

    def __init__(self, view: View) -> None:
        self._view = view

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._view.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._view.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._view.shape)

    @property
    def dtype(self) -> DType:
        """The type of the elements; the narrow one, if the array is quantized."""
        return self._view.dtype

    @property
    def quantized(self) -> bool:
        """Whether the elements come with scales."""
        return self._view.quantized

    @property
    def mT(self) -> Self:  # noqa: N802 - NumPy's name.
        """A view with the last two axes exchanged."""
        if self.ndim < 2:
            raise ValueError(f"an array of shape {self.shape} has no two axes to exchange")
        return self._viewed(self._view.swapped())

    @property
    def T(self) -> Self:  # noqa: N802 - NumPy's name.
        """The transpose of a matrix. A vector is its own."""
        if self.ndim > 2:
            raise ValueError("a batch has no .T; .mT transposes each of its matrices")
        return self.mT if self.ndim == 2 else self

    def conj(self) -> Self:
        """A view of the complex conjugate."""
        if self.dtype.kind != "c":
            return self
        return self._viewed(self._view._replace(conjugated=not self._view.conjugated))

    def astype(self, dtype: DTypeLike) -> Self:
        """A copy on the server, in another type. See `Client.convert`."""
        result: Self = self._operations().convert(self, dtype, keep=self._keeps())
        return result

    def __getitem__(self, index: Index) -> Self:
        return self._viewed(self._view.indexed(index))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array without axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        raise TypeError("an array on the server has no truth value; fetch it first")

    def __matmul__(self, other: Operand) -> Self:
        return self._combine(self._operations().matmul, self, other)

    def __rmatmul__(self, other: Operand) -> Self:
        return self._combine(self._operations().matmul, other, self)

    def __add__(self, other: Operand) -> Self:
        return self._combine(self._operations().add, self, other)

    def __radd__(self, other: Operand) -> Self:
        return self._combine(self._operations().add, other, self)

    def __sub__(self, other: Operand) -> Self:
        return self._combine(self._operations().subtract, self, other)

    def __rsub__(self, other: Operand) -> Self:
        return self._combine(self._operations().subtract, other, self)

    def __mul__(self, other: Operand) -> Self:
        return self._combine(self._operations().multiply, self, other)

    def __rmul__(self, other: Operand) -> Self:
        return self._combine(self._operations().multiply, other, self)

    def __truediv__(self, other: Operand) -> Self:
        return self._combine(self._operations().divide, self, other)

    def __rtruediv__(self, other: Operand) -> Self:
        return self._combine(self._operations().divide, other, self)

    def __neg__(self) -> Self:
        return self * -1

    def _viewed(self, view: View) -> Self:
        array = copy.copy(self)
        array._view = view
        return array

    def _keeps(self) -> bool:
        """Whether the results of operators need a buffer."""
        return isinstance(self, RemoteArray)

    def _combine(self, operation: Callable[..., Self], x: Operand, y: Operand) -> Self:
        if self._keeps() and isinstance(y, Value):
            return NotImplemented  # type: ignore[no-any-return]  # The value's program records it.
        return operation(x, y, keep=self._keeps())

    @abc.abstractmethod
    def _operations(self) -> Operations[Any]:
        """What the operators call."""


class RemoteArray(Array):
    """An array in a buffer on the server. Its operators run at once, and keep their results there.

    An unnamed array keeps its lease while it or a view of it lives, and is then deleted. A named
    one is read-only, stays until it is deleted, and stands for whatever has the name at each use.
    """

    def __init__(self, client: Client, buffer: Buffer, view: View) -> None:
        super().__init__(view)
        self._client = client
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
            return np.asarray(self._client.dequantize(self))
        return np.asarray(self._client.fetch(self))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("an array on the server cannot be read without a copy")
        return np.asarray(self.numpy(), dtype)

    def __float__(self) -> float:
        return float(self.numpy().item())

    def __setitem__(self, index: Index, values: Operand) -> None:
        target = self[index]
        if not isinstance(values, Array):
            values = np.broadcast_to(as_numpy(values).astype(self.dtype), target.shape)
        elif isinstance(values, RemoteArray) and values._is(target):
            return  # The second half of `x[i] += y`.
        self._client.convert(values, out=target)

    def __iadd__(self, other: Operand) -> Self:
        self._client.add(self, other, out=self)
        return self

    def __isub__(self, other: Operand) -> Self:
        self._client.subtract(self, other, out=self)
        return self

    def __imul__(self, other: Operand) -> Self:
        self._client.multiply(self, other, out=self)
        return self

    def __itruediv__(self, other: Operand) -> Self:
        self._client.divide(self, other, out=self)
        return self

    def __repr__(self) -> str:
        key = f"name={self.name!r}" if self.name else f"id={self.id!r}"
        return f"RemoteArray(shape={self.shape}, dtype={self.dtype}, {key})"

    def _is(self, other: RemoteArray) -> bool:
        return self._buffer is other._buffer and self._view == other._view

    def _operations(self) -> Operations[Any]:
        return self._client


class Value(Array):
    """The result of a step in a `Program`. Its operators record more steps."""

    def __init__(
        self, operations: Operations[Any], slot: Slot, view: View, out: Destination | None
    ) -> None:
        super().__init__(view)
        self._recorded_by = operations
        self._slot = slot
        self._out = out

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        raise TypeError("a Value has no elements yet; pass it to its program's run()")

    def __repr__(self) -> str:
        return f"Value(shape={self.shape}, dtype={self.dtype})"

    def _viewed(self, view: View) -> Self:
        return type(self)(self._recorded_by, self._slot, view, None)

    def _operations(self) -> Operations[Any]:
        return self._recorded_by
