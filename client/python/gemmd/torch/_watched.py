"""Notices when a model's weights change or go."""

import weakref
from typing import Any, Protocol

import torch
from torch import Tensor

from gemmd.torch._lowering.nodes import constant

_SAMPLES_PER_AXIS = 3
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Weight:
    """A tensor as it was at one time. It does not keep the tensor alive.

    PyTorch counts the writes to a tensor, but not those through `.data` or NumPy, nor any to a
    tensor that was made in inference mode. So a few elements are compared too.
    """

    def __init__(self, tensor: Tensor) -> None:
        elements = tensor.detach()
        self.node = constant(elements, weight=True)
        self.is_parameter = isinstance(tensor, torch.nn.Parameter)
        self._counted = not tensor.is_inference()
        steps: list[Any] = [
            slice(None, None, max(-(-n // _SAMPLES_PER_AXIS), 1)) for n in tensor.shape
        ]
        bits = _BITS.get(tensor.itemsize, tensor.dtype)
        self._samples = elements.view(bits).numpy()[(*steps, ...)]
        self._stamp = self._stamp_of(tensor)

    def describes(self, tensor: Tensor) -> bool:
        return self._stamp_of(tensor) == self._stamp

    def _stamp_of(self, tensor: Tensor) -> tuple[object, ...]:
        version = self._counted and tensor._version
        return version, tensor.data_ptr(), tensor.shape, tensor.stride(), self._samples.tobytes()


class Dependent(Protocol):
    def forget(self, weight: Weight) -> None: ...


class Watched:
    """The current `Weight` of each tensor.

    Attributes:
        dependents: They are told when one is current no longer.
    """

    def __init__(self) -> None:
        self.dependents: weakref.WeakSet[Dependent] = weakref.WeakSet()
        self._weights: dict[int, tuple[Weight, weakref.ref[Tensor]]] = {}

    def current(self, tensor: Tensor) -> Weight:
        key = id(tensor)
        entry = self._weights.get(key)
        if entry and entry[0].describes(tensor):
            return entry[0]
        self._drop(key)
        watched = weakref.ref(self)

        def gone(_: object) -> None:
            if alive := watched():
                alive._drop(key)

        weight = Weight(tensor)
        self._weights[key] = weight, weakref.ref(tensor, gone)
        return weight

    def clear(self) -> None:
        for key in list(self._weights):
            self._drop(key)

    def _drop(self, key: int) -> None:
        if entry := self._weights.pop(key, None):
            for dependent in list(self.dependents):
                dependent.forget(entry[0])
