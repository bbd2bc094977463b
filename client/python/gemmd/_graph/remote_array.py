"""Arrays in buffers on the server."""

from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from gemmd._buffer import Buffer
from gemmd._dtypes import F32, holds_kind
from gemmd._graph import downloads
from gemmd._graph.array import Array, Operators
from gemmd._graph.host import as_numpy
from gemmd._graph.host import unwrapped as unwrapped  # noqa: PLC0414
from gemmd._graph.numpy_api import dispatch, indexing
from gemmd._graph.numpy_api.base import stretched
from gemmd._graph.view import View

_Remote = TypeVar("_Remote", bound="RemoteArray")


class Owner(Operators, Protocol):
    """What a `RemoteArray` needs of its client."""

    def dequantize(self, q: Any, /) -> Any: ...

    def put(self, array: Any, /) -> Any: ...

    def program(self) -> Any: ...

    def fetch(self, array: "RemoteArray", /) -> Any: ...


def _in_place(ufunc: np.ufunc) -> Callable[[_Remote, object], _Remote]:
    return lambda self, other: dispatch.call_ufunc(
        ufunc, "__call__", (self, other), {"out": (self,)}
    )


class RemoteArray(Array):
    """An array in a buffer on the server. Its operators run at once, and keep their results there.

    An unnamed array keeps its lease while it or a view of it lives, and is then deleted. A named
    one stays until it is deleted, and stands for whatever has the name at each use.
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

    def item(self, *index: Any) -> Any:
        """The only element, or the one at `index`, as a Python number."""
        keys = index[0] if len(index) == 1 else index
        part = (self.ravel() if np.isscalar(keys) else self)[keys]
        if part.size != 1:
            raise ValueError(f"an array of shape {part.shape} is not one number")
        return part.numpy().item()

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers."""
        return self.numpy().tolist()

    def matvec(self, x: ArrayLike) -> NDArray[Any]:
        """`self @ x` as a NumPy array. With this, SciPy's solvers take a `RemoteArray`."""
        return np.asarray(self._owner.matmul(self, x))

    def rmatvec(self, x: ArrayLike) -> NDArray[Any]:
        """Likewise for the conjugate transpose."""
        return self.conj().mT.matvec(x)

    rmatmat = rmatvec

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

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(
                f"the truth value of an array of shape {self.shape} is ambiguous; "
                "use .any() or .all()"
            )
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(f"{self!r} is not one integer")
        return int(self)

    def __format__(self, specification: str) -> str:
        if specification and not self.shape:
            return format(self.item(), specification)
        return super().__format__(specification)

    def __setitem__(self, index: object, values: object) -> None:
        keys, source = indexing.keys_of(index), unwrapped(values)
        if not isinstance(source, Array):
            given = source if type(source) is int else as_numpy(source)  # An int must fit.
            source = np.asarray(given, F32 if self.quantized else self.dtype)
        elif not isinstance(source, RemoteArray):
            raise ValueError("a Value can only be used in the program that recorded it")
        if indexing.is_basic(keys):
            target = self[index]
            if not target._is(source):  # That is the second half of `x[i] += y`.
                self._owner.convert(stretched(source, target.shape), out=target)
            return
        program = self._owner.program()
        if source.dtype != self.dtype and not self.quantized:
            source = program.convert(source, self.dtype)
        indexing.assign(program, self, keys, source)
        program.run()

    __iadd__, __isub__ = _in_place(np.add), _in_place(np.subtract)
    __imul__, __itruediv__ = _in_place(np.multiply), _in_place(np.divide)
    __ifloordiv__, __imod__ = _in_place(np.floor_divide), _in_place(np.remainder)
    __ipow__, __ixor__ = _in_place(np.power), _in_place(np.bitwise_xor)
    __iand__, __ior__ = _in_place(np.bitwise_and), _in_place(np.bitwise_or)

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
        other = unwrapped(other)
        same = isinstance(other, RemoteArray) and self._shares_buffer(other)
        return same and self._view == cast("RemoteArray", other)._view

    def _viewed(self, view: View) -> Self:
        return type(self)(self._owner, self._buffer, view)
