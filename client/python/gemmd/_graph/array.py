"""What all arrays on the server share: views and operators."""

import abc
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol, Self

from numpy.typing import DTypeLike

from gemmd._dtypes import DType
from gemmd._graph.view import OPEN, Index, Shape, View


class Operators(Protocol):
    """What an array's operators call: a client, which runs them, or a program, which records."""

    def matmul(self, a: Any, b: Any, /, *, keep: bool = ..., out: Any = ...) -> Any: ...

    def add(self, x: Any, y: Any, /, *, keep: bool = ..., out: Any = ...) -> Any: ...

    def subtract(self, x: Any, y: Any, /, *, keep: bool = ..., out: Any = ...) -> Any: ...

    def multiply(self, x: Any, y: Any, /, *, keep: bool = ..., out: Any = ...) -> Any: ...

    def divide(self, x: Any, y: Any, /, *, keep: bool = ..., out: Any = ...) -> Any: ...

    def convert(self, x: Any, dtype: Any = ..., /, *, keep: bool = ..., out: Any = ...) -> Any: ...


class Array(abc.ABC):
    """What `RemoteArray` and `Value` share. Transposes and slices are views; they copy nothing."""

    __array_ufunc__ = None  # Makes `ndarray @ array` call `__rmatmul__`.

    _resident: ClassVar[bool]  # Whether it is in a buffer, as the results of its operators will be.

    def __init__(self, owner: Operators, view: View) -> None:
        self._owner = owner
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
        return math.prod(map(self._known, self.shape))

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
        result: Self = self._owner.convert(self, dtype, keep=self._resident)
        return result

    def __getitem__(self, index: Index) -> Self:
        return self._viewed(self._view.indexed(index))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array without axes has no length")
        return self._known(self.shape[0])

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        raise TypeError("an array on the server has no truth value; fetch it first")

    def __matmul__(self, other: object) -> Self:
        return self._combine(self._owner.matmul, self, other)

    def __rmatmul__(self, other: object) -> Self:
        return self._combine(self._owner.matmul, other, self)

    def __add__(self, other: object) -> Self:
        return self._combine(self._owner.add, self, other)

    def __radd__(self, other: object) -> Self:
        return self._combine(self._owner.add, other, self)

    def __sub__(self, other: object) -> Self:
        return self._combine(self._owner.subtract, self, other)

    def __rsub__(self, other: object) -> Self:
        return self._combine(self._owner.subtract, other, self)

    def __mul__(self, other: object) -> Self:
        return self._combine(self._owner.multiply, self, other)

    def __rmul__(self, other: object) -> Self:
        return self._combine(self._owner.multiply, other, self)

    def __truediv__(self, other: object) -> Self:
        return self._combine(self._owner.divide, self, other)

    def __rtruediv__(self, other: object) -> Self:
        return self._combine(self._owner.divide, other, self)

    def __neg__(self) -> Self:
        return self * -1

    def _known(self, length: int) -> int:
        if length is OPEN:
            raise TypeError(f"the size of a value of shape {self.shape} is not known until a call")
        return length

    @abc.abstractmethod
    def _viewed(self, view: View) -> Self:
        """Another view of the same elements."""

    def _combine(self, operation: Callable[..., Self], x: object, y: object) -> Self:
        if self._resident and isinstance(y, Array) and not y._resident:
            return NotImplemented  # type: ignore[no-any-return]  # The value's program records it.
        return operation(x, y, keep=self._resident)
