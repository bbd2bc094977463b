"""What all arrays on the server share: views and operators."""

import abc
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from gemmd._dtypes import TO_WIRE, DType
from gemmd._graph import downloads, numpy_products
from gemmd._graph.view import OPEN, Shape, View


class Operators(Protocol):
    """What an array's operators call: a client, which runs them, or a program, which records."""

    def matmul(self, a: Any, b: Any, /, *, keep: bool = ..., out: Any = ...) -> Any: ...

    def add(self, x: Any, y: Any, /, *, keep: bool = ..., out: Any = ...) -> Any: ...

    def subtract(self, x: Any, y: Any, /, *, keep: bool = ..., out: Any = ...) -> Any: ...

    def multiply(self, x: Any, y: Any, /, *, keep: bool = ..., out: Any = ...) -> Any: ...

    def divide(self, x: Any, y: Any, /, *, keep: bool = ..., out: Any = ...) -> Any: ...

    def convert(self, x: Any, dtype: Any = ..., /, *, keep: bool = ..., out: Any = ...) -> Any: ...


# The ufuncs that are operators, by the name that those have in Python, and in reflection.
_OPERATORS = {
    np.matmul: ("__matmul__", "__rmatmul__"),
    np.add: ("__add__", "__radd__"),
    np.subtract: ("__sub__", "__rsub__"),
    np.multiply: ("__mul__", "__rmul__"),
    np.divide: ("__truediv__", "__rtruediv__"),
    np.equal: ("__eq__", "__eq__"),
    np.not_equal: ("__ne__", "__ne__"),
    np.less: ("__lt__", "__gt__"),
    np.less_equal: ("__le__", "__ge__"),
    np.greater: ("__gt__", "__lt__"),
    np.greater_equal: ("__ge__", "__le__"),
}


class Array(abc.ABC):
    """What `RemoteArray` and `Value` share. Transposes and slices are views; they copy nothing."""

    __hash__ = object.__hash__  # Although `==` compares elements.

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
        """A view with the axes in reverse order."""
        return self.transpose()

    def transpose(self, *axes: Any) -> Self:
        """A view with the axes in the given order; by default, in reverse."""
        order = _unpacked(axes) if axes and axes[0] is not None else range(self.ndim)[::-1]
        if len(order) != self.ndim:
            raise ValueError(f"axes {tuple(order)} do not match an array of shape {self.shape}")
        return self._viewed(self._view.permuted(normalize_axis_tuple(tuple(order), self.ndim)))

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        """A view with two axes exchanged."""
        order = list(range(self.ndim))
        a, b = normalize_axis_tuple((axis1, axis2), self.ndim, allow_duplicate=True)
        order[a], order[b] = b, a
        return self._viewed(self._view.permuted(order))

    def reshape(self, *shape: Any) -> Self:
        """The elements in another shape, in row-major order: a view if strides allow, else a copy.

        One length may be -1.
        """
        lengths = _unpacked(shape)
        view = self._view.reshaped(lengths)
        return self.astype(self.dtype).reshape(lengths) if view is None else self._viewed(view)

    def ravel(self) -> Self:
        """`reshape(-1)`."""
        return self.reshape(-1)

    def squeeze(self, axis: int | Sequence[int] | None = None) -> Self:
        """A view without the given axes of length 1; by default, without any."""
        ones = [index for index, length in enumerate(self.shape) if length == 1]
        axes = ones if axis is None else normalize_axis_tuple(axis, self.ndim)
        if not set(axes) <= set(ones):
            raise ValueError(f"axis {axis} of shape {self.shape} does not have a length of 1")
        return self.reshape([x for index, x in enumerate(self.shape) if index not in axes])

    def broadcast_to(self, shape: int | Sequence[int]) -> Self:
        """A read-only view that repeats the elements, by NumPy's rules."""
        return self._viewed(self._view.broadcast_to(_unpacked((shape,))))

    def conj(self) -> Self:
        """A view of the complex conjugate."""
        if self.dtype.kind != "c":
            return self
        return self._viewed(self._view._replace(conjugated=not self._view.conjugated))

    def astype(self, dtype: DTypeLike) -> Self:
        """A copy on the server, in another type. See `Client.convert`."""
        result: Self = self._owner.convert(self, dtype, keep=self._resident)
        return result

    def __getitem__(self, index: Any) -> Self:
        keys = index if isinstance(index, tuple) else (index,)
        if any(isinstance(key, bool | list | np.ndarray | Array) for key in keys):
            raise IndexError("an array on the server takes only integers, slices, ... and None")
        return self._viewed(self._view.indexed(keys))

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

    def __eq__(self, other: object) -> Any:
        return self._compare("==", operator.eq, other)

    def __ne__(self, other: object) -> Any:
        return self._compare("!=", operator.ne, other)

    def __lt__(self, other: object) -> Any:
        return self._compare("<", operator.lt, other)

    def __le__(self, other: object) -> Any:
        return self._compare("<=", operator.le, other)

    def __gt__(self, other: object) -> Any:
        return self._compare(">", operator.gt, other)

    def __ge__(self, other: object) -> Any:
        return self._compare(">=", operator.ge, other)

    def __contains__(self, other: object) -> bool:
        return bool(self._compare("in", operator.contains, other))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **settings: Any) -> Any:
        if ufunc not in _OPERATORS or method != "__call__" or settings:
            return NotImplemented
        reflected = inputs[0] is not self
        return getattr(self, _OPERATORS[ufunc][reflected])(inputs[not reflected])

    def __array_function__(
        self,
        function: Callable[..., Any],
        types: Collection[type],
        arguments: tuple[Any, ...],
        settings: dict[str, Any],
    ) -> Any:
        """Products run on the server. NumPy computes anything else, and downloads what it reads."""
        factors = numpy_products.factors(function, arguments, settings)
        if factors and all(map(_is_operand, factors)):
            arrays = [one for one in factors if isinstance(one, Array)]
            return min(arrays, key=lambda one: one._resident)._owner.matmul(*factors)
        others = tuple(kind for kind in types if not issubclass(kind, Array))
        with downloads.caused_by(f"{function.__module__}.{function.__name__}"):
            return np.empty(0).__array_function__(function, others, arguments, settings)

    def _compare(self, symbol: str, compare: Callable[[Any, Any], Any], other: object) -> Any:
        with downloads.caused_by(f"`{symbol}`"):
            return compare(
                np.asarray(self), np.asarray(other) if isinstance(other, Array) else other
            )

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


def _unpacked(arguments: tuple[Any, ...]) -> Shape:
    """Integers that came as arguments of their own, or in one sequence."""
    if len(arguments) == 1 and arguments[0] is not OPEN and np.iterable(arguments[0]):
        arguments = tuple(arguments[0])
    return tuple([OPEN if one is OPEN else operator.index(one) for one in arguments])


def _is_operand(factor: object) -> bool:
    if isinstance(factor, Array):
        return True
    return type(factor) is np.ndarray and factor.dtype in TO_WIRE
