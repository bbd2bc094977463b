"""The lowerings of one graph, for the shapes and weights that it has met."""

import collections
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from gemmd.torch._lowering.nodes import Node
from gemmd.torch._watched import Stamp, Watched, Weight

_T = TypeVar("_T")

MOST_SHAPES = 64


class Programs(Generic[_T]):
    """Keeps what was made for the latest shapes, while its weights stay as they were. Thread-safe.

    Args:
        watched: Says when they change.
        weights: The positions of the arguments that stay on the server.
        varying: The positions of those that may differ in each call.

    Attributes:
        changes: By position, how many times a weight that is no parameter has changed or gone.
    """

    def __init__(self, watched: Watched, weights: Iterable[int], varying: Iterable[int]) -> None:
        self.weights = sorted(weights)
        self.changes: collections.Counter[int] = collections.Counter()
        self._varying = sorted(varying)
        self._watched = watched
        self._lock = threading.Lock()
        # By the ids of the weights' tensors.
        self._made: dict[tuple[int, ...], tuple[Stamp, collections.OrderedDict[Hashable, _T]]] = {}
        watched.dependents.add(self)

    def get(
        self,
        arguments: Sequence[Any],
        make: Callable[[Sequence[Any], dict[int, Node]], _T],
        *also: Hashable,
    ) -> _T:
        """`make` takes the arguments and the weights' nodes. It depends on these and on `also`."""
        autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        key = (autocast, *also, *[_form(arguments[index]) for index in self._varying])
        tensors = [arguments[index] for index in self.weights]
        ids = tuple(map(id, tensors))
        with self._lock:
            made = self._made.get(ids)
            if made is None or not made[0].describes(tensors):
                weights = [self._watched.current(one) for one in tensors]
                made = self._made[ids] = Stamp(weights), collections.OrderedDict()
                if not all(one.is_current for one in weights):  # `forget` came too soon to see it.
                    self._made.pop(ids, None)
            stamp, by_shape = made
            if key not in by_shape:
                nodes = (weight.node for weight in stamp.weights)
                by_shape[key] = make(arguments, dict(zip(self.weights, nodes, strict=True)))
                if len(by_shape) > MOST_SHAPES:
                    by_shape.popitem(last=False)
            by_shape.move_to_end(key)
            return by_shape[key]

    def forget(self, weight: Weight) -> None:
        """Takes no lock, as the garbage collector may call it at any point."""
        for ids, (stamp, _) in self._made.copy().items():
            if weight in stamp.weights:
                self._made.pop(ids, None)
                if not weight.is_parameter:
                    self.changes[self.weights[stamp.weights.index(weight)]] += 1


def _form(argument: object) -> Hashable:
    if isinstance(argument, Tensor):
        return argument.shape, argument.dtype, argument.is_contiguous()
    return repr(argument)
