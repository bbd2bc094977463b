"""What a parent module finds when it reads the `weight` of a layer that has moved."""

import contextlib
from collections.abc import Callable
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import gemmd
from gemmd._graph import downloads
from gemmd._graph.array import Array
from gemmd._graph.host import as_numpy

_READ_ONLY = "the weight of a RemoteLinear is frozen; use load_state_dict, or gemmd.torch.restore"


class StandIn(Tensor):
    """A read-only tensor without memory, whose values come down each time that an op reads them.

    Args:
        like: A tensor on the meta device, with its shape, strides and type.
        device: Where it claims to be.
        read: Downloads it.
    """

    _read: Callable[[], Tensor]

    def __new__(cls, like: Tensor, device: torch.device, read: Callable[[], Tensor]) -> Self:
        self: Self = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        self._read = read
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"tensor(on a gemmd server, size={tuple(self.shape)}, dtype={self.dtype})"

    def numpy(self, *, force: bool = False) -> NDArray[Any]:
        return as_numpy(self._read())

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), settings: Any = None
    ) -> Any:
        """Having this also turns off PyTorch's fused kernels that would read the weights."""
        if function == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise RuntimeError(_READ_ONLY)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **settings or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, arguments: Any = (), settings: Any = None
    ) -> Any:
        settings = settings or {}
        for index, declared in enumerate(operator._schema.arguments):
            given = arguments[index] if index < len(arguments) else settings.get(declared.name)
            if declared.is_write and any(isinstance(one, StandIn) for one in tree_leaves(given)):
                raise RuntimeError(_READ_ONLY)

        def evaluate() -> Any:
            with downloads.caused_by("Reading the weight of a RemoteLinear"):
                local = tree_map_only(StandIn, lambda one: one._read(), (arguments, settings))
            return operator(*local[0], **local[1])

        if not operator.is_view:
            return evaluate()
        # A view stands in too, so that a write through it is refused rather than lost.
        base = arguments[0]
        like = torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device="meta")
        views = operator(like, *arguments[1:], **settings)
        if isinstance(views, Tensor):
            return StandIn(views, base.device, evaluate)
        return [
            StandIn(view, base.device, lambda index=index: evaluate()[index])  # type: ignore[misc]
            for index, view in enumerate(views)
        ]


class _Size(int):
    """NumPy's `size`, which can also be called as PyTorch's."""

    method: Callable[..., Any]

    def __call__(self, *arguments: Any, **settings: Any) -> Any:
        return self.method(*arguments, **settings)


@gemmd.RemoteArray.register
class RemoteWeight(StandIn):
    """The weight, its transpose or a slice. With NumPy and gemmd, it acts as its `RemoteArray`."""

    _remote_array: gemmd.RemoteArray

    @property
    def id(self) -> str:
        return self._remote_array.id

    @property
    def name(self) -> str | None:
        return self._remote_array.name

    @property
    def quantized(self) -> bool:
        return self._remote_array.quantized

    @property
    def size(self) -> _Size:
        size = _Size(self.numel())
        size.method = super().size
        return size

    @property
    def T(self) -> Tensor:  # type: ignore[override]  # noqa: N802 - NumPy's name.
        return _standing_for(self.t(), self._remote_array.T)

    @property
    def mT(self) -> Tensor:  # type: ignore[override]  # noqa: N802 - NumPy's name.
        return _standing_for(super().mT, self._remote_array.mT)

    def numpy(self, *, force: bool = False) -> NDArray[Any]:
        return self._remote_array.numpy()

    def astype(self, dtype: DTypeLike) -> gemmd.RemoteArray:
        return self._remote_array.astype(dtype)

    def __getitem__(self, index: Any) -> Tensor:
        part = super().__getitem__(index)
        if isinstance(part, StandIn):
            with contextlib.suppress(IndexError, TypeError, ValueError):  # Only PyTorch has it.
                return _standing_for(part, self._remote_array[index])
        return part

    def __setitem__(self, index: Any, values: Any) -> None:
        if not _is_array(values):
            raise RuntimeError(_READ_ONLY)
        self._remote_array[index] = values


def _is_array(value: object) -> bool:
    """Another weight counts as a tensor, since a parent module may combine two."""
    return isinstance(value, np.ndarray | Array | gemmd.Quantized) and not isinstance(value, Tensor)


def _standing_for(view: Tensor, array: gemmd.RemoteArray) -> RemoteWeight:
    weight = RemoteWeight(view, view.device, cast("StandIn", view)._read)
    weight._remote_array = array
    return weight


def _on_the_server_with_arrays(name: str) -> None:
    def method(self: RemoteWeight, other: object) -> Any:
        if _is_array(other):
            return getattr(self._remote_array, name)(other)
        of_tensors = getattr(Tensor, name, None)
        return of_tensors(self, other) if of_tensors else NotImplemented

    setattr(RemoteWeight, name, method)


for _name in ("add", "sub", "mul", "truediv", "matmul"):
    for _form in ("", "r", "i"):
        _on_the_server_with_arrays(f"__{_form}{_name}__")
