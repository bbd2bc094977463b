"""What all arrays on the server share: views, operators and NumPy's methods."""

import abc
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, ClassVar, Protocol, Self, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from gemmd._dtypes import DType
from gemmd._graph.numpy_api import dispatch, indexing
from gemmd._graph.numpy_api.base import is_numeric
from gemmd._graph.view import OPEN, Shape, View

_Array = TypeVar("_Array", bound="Array")


class Operators(Protocol):
    """What an array's operators call: a client, which runs them, or a program, which records."""

    def matmul(self, a: Any, b: Any, /, *, keep: bool = ..., out: Any = ...) -> Any: ...

    def convert(self, x: Any, dtype: Any = ..., /, *, keep: bool = ..., out: Any = ...) -> Any: ...


def _unary(ufunc: np.ufunc) -> Callable[[_Array], _Array]:
    return lambda self: dispatch.call_ufunc(ufunc, "__call__", (self,), {})


def _binary(ufunc: np.ufunc) -> Callable[[_Array, object], _Array]:
    return lambda self, other: dispatch.call_ufunc(ufunc, "__call__", (self, other), {})


def _reflected(ufunc: np.ufunc) -> Callable[[_Array, object], _Array]:
    return lambda self, other: dispatch.call_ufunc(ufunc, "__call__", (other, self), {})


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: "Array", *arguments: Any, **settings: Any) -> Any:
        return dispatch.call_function(function, (self, *arguments), settings, keep=True)

    method.__name__ = function.__name__
    method.__doc__ = f"`numpy.{function.__name__}` of this array, as an array on the server."
    return method


class Array(abc.ABC):
    """What `RemoteArray` and `Value` share. It behaves as a NumPy array does, views included."""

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
        return self._viewed(self._view.turned())

    def transpose(self, *axes: Any) -> Self:
        """A view with the axes in the given order; by default, in reverse."""
        if not axes or axes[0] is None:
            return self.T
        order = _unpacked(axes)
        if len(order) != self.ndim:
            raise ValueError(f"axes {order} do not match an array of shape {self.shape}")
        return self._viewed(self._view.permuted(normalize_axis_tuple(order, self.ndim)))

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

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Self:
        """A copy on the server, in another type. See `Client.convert`."""
        if not copy and self.dtype == dtype:
            return self
        result: Self = self._owner.convert(self, dtype, keep=self._resident)
        return result

    def copy(self) -> Self:
        """A new array on the server with the same values."""
        return self.astype(self.dtype)

    def flatten(self) -> Self:
        """A copy with one axis."""
        packed = self._view.reshaped((-1,)) is not None
        return self.ravel().copy() if packed else self.ravel()

    sum, prod, mean, cumsum = (
        _method(np.sum),
        _method(np.prod),
        _method(np.mean),
        _method(np.cumsum),
    )
    max, min = _method(np.max), _method(np.min)
    argmax, argmin = _method(np.argmax), _method(np.argmin)
    any, all = _method(np.any), _method(np.all)
    var, std = _method(np.var), _method(np.std)
    clip, round = _method(np.clip), _method(np.round)
    take, dot = _method(np.take), _method(np.dot)

    def __getitem__(self, index: object) -> Self:
        keys = indexing.keys_of(index)
        if indexing.is_basic(keys):
            return self._viewed(self._view.indexed(keys))
        taken: Self = dispatch.evaluate(
            lambda steps: indexing.take(steps, self, keys), (self, keys)
        )
        return taken

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array without axes has no length")
        return self._known(self.shape[0])

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __matmul__, __rmatmul__ = _binary(np.matmul), _reflected(np.matmul)
    __add__, __radd__ = _binary(np.add), _reflected(np.add)
    __sub__, __rsub__ = _binary(np.subtract), _reflected(np.subtract)
    __mul__, __rmul__ = _binary(np.multiply), _reflected(np.multiply)
    __truediv__, __rtruediv__ = _binary(np.divide), _reflected(np.divide)
    __floordiv__, __rfloordiv__ = _binary(np.floor_divide), _reflected(np.floor_divide)
    __mod__, __rmod__ = _binary(np.remainder), _reflected(np.remainder)
    __pow__, __rpow__ = _binary(np.power), _reflected(np.power)
    __and__, __rand__ = _binary(np.bitwise_and), _reflected(np.bitwise_and)
    __or__, __ror__ = _binary(np.bitwise_or), _reflected(np.bitwise_or)
    __xor__, __rxor__ = _binary(np.bitwise_xor), _reflected(np.bitwise_xor)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)

    def __eq__(self, other: object) -> Any:
        return _binary(np.equal)(self, other) if is_numeric(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return _binary(np.not_equal)(self, other) if is_numeric(other) else NotImplemented

    def __contains__(self, other: object) -> bool:
        return is_numeric(other) and bool(np.any(self == other))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **settings: Any) -> Any:
        return dispatch.call_ufunc(ufunc, method, inputs, settings)

    def __array_function__(
        self,
        function: Callable[..., Any],
        types: Collection[type],
        arguments: tuple[Any, ...],
        settings: dict[str, Any],
    ) -> Any:
        if not all(issubclass(kind, Array | np.ndarray) for kind in types):
            return NotImplemented
        return dispatch.call_function(function, arguments, settings, keep=False)

    def _known(self, length: int) -> int:
        if length is OPEN:
            raise TypeError(f"the size of a value of shape {self.shape} is not known until a call")
        return length

    @abc.abstractmethod
    def _viewed(self, view: View) -> Self:
        """Another view of the same elements."""


def _unpacked(arguments: tuple[Any, ...]) -> Shape:
    """Integers that came as arguments of their own, or in one sequence."""
    if len(arguments) == 1 and arguments[0] is not OPEN and np.iterable(arguments[0]):
        arguments = tuple(arguments[0])
    return tuple([OPEN if one is OPEN else operator.index(one) for one in arguments])
