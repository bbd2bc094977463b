"""Notices when a model's weights change or go."""

import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from gemmd.torch._lowering.nodes import constant

_SAMPLES_PER_AXIS = 3
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_version_of = operator.attrgetter("_version")
_shape_of = operator.attrgetter("shape")


class Weight:
    """A tensor as it was at one time. It does not keep the tensor alive.

    PyTorch counts the writes to a tensor, but not those through `.data` or NumPy, nor any to a
    tensor that was made in inference mode. So a few elements are compared too.

    Attributes:
        is_current: False once `Watched` has dropped it.
    """

    def __init__(self, tensor: Tensor) -> None:
        elements = tensor.detach()
        self.node = constant(elements, weight=True)
        self.is_parameter = isinstance(tensor, torch.nn.Parameter)
        self.is_current = True
        self.version = None if tensor.is_inference() else tensor._version
        self.address, self.shape, self.stride = tensor.data_ptr(), tensor.shape, tensor.stride()
        steps: list[Any] = [
            slice(None, None, max(-(-n // _SAMPLES_PER_AXIS), 1)) for n in tensor.shape
        ]
        bits = _BITS.get(tensor.itemsize, tensor.dtype)
        self.samples = elements.view(bits).numpy()[(*steps, ...)]
        self.sampled = self.samples.tobytes()


class Stamp:
    """Says whether tensors are still as some weights found them.

    Every pass asks that of hundreds, so it compares one property of them all at a time, in loops
    that run no Python.
    """

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.weights = weights
        self._addresses = [one.address for one in weights]
        self._counted = [one.version is not None for one in weights]
        self._versions = [one.version for one in weights if one.version is not None]
        self._shapes = [one.shape for one in weights]
        self._strides = [one.stride for one in weights]
        self._samples = [one.samples for one in weights]
        self._sampled = b"".join(one.sampled for one in weights)

    def describes(self, tensors: Sequence[Tensor]) -> bool:
        return (  # The addresses come first: the samples of a storage that has moved are gone.
            list(map(Tensor.data_ptr, tensors)) == self._addresses
            and list(map(_version_of, itertools.compress(tensors, self._counted))) == self._versions
            and list(map(_shape_of, tensors)) == self._shapes
            and list(map(Tensor.stride, tensors)) == self._strides
            and b"".join(map(np.ndarray.tobytes, self._samples)) == self._sampled
        )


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
        if entry and Stamp([entry[0]]).describes([tensor]):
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
            entry[0].is_current = False
            for dependent in list(self.dependents):
                dependent.forget(entry[0])
