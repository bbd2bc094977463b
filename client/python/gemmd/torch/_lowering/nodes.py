"""A computation as a graph of immutable values."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmd.torch._lowering.views import Shape, View

LEAVES = ("input", "constant", "resident")


@dataclasses.dataclass(eq=False, frozen=True, slots=True, weakref_slot=True, repr=False)
class Node:
    """A value, and how it is computed.

    Attributes:
        op: One of `LEAVES`; "view"; "local", for an op that PyTorch runs; "result", for one of the
            results of its argument; or a step that `emitter` records.
        args: Its operands. None stands for an optional one that is left out.
        settings: Its other arguments.
        tensor: Its elements, if they are the same in every call and this process has them.
    """

    op: str
    args: tuple[Any, ...]
    shape: Shape
    dtype: torch.dtype
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    tensor: Tensor | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def operands(self) -> list["Node"]:
        return [one for one in self.args if one is not None]

    @property
    def view(self) -> View | None:
        return self.settings.get("view")

    @property
    def base(self) -> "Node":
        """What it is a view of, or else itself."""
        node = self
        while node.view:
            node = node.args[0]
        return node

    @property
    def views(self) -> tuple[View, ...]:
        """What leads from `base` to it."""
        return (*self.args[0].views, self.view) if self.view else ()

    @property
    def is_weight(self) -> bool:
        """Whether it is a constant that comes from a model's parameters or buffers."""
        return bool(self.base.settings.get("weight"))

    def applies(self, *functions: str) -> bool:
        return self.op == "apply" and self.settings["function"] in functions

    def without(self, *kinds: type) -> "Node":
        """What is left when outer views of these kinds are taken off."""
        node = self
        while isinstance(node.view, kinds):
            node = node.args[0]
        return node


# Equal computations are one node. A node keeps alive those whose ids are in its key.
_existing: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()


def make(
    op: str,
    args: Sequence[Node | None],
    shape: Sequence[int],
    dtype: torch.dtype,
    tensor: Tensor | None = None,
    **settings: Any,
) -> Node:
    node = Node(op, tuple(args), tuple(shape), dtype, settings, tensor)
    return _existing.setdefault((op, *map(id, args), node.shape, dtype, repr(settings)), node)


def constant(tensor: Tensor, **settings: Any) -> Node:
    return Node("constant", (), tuple(tensor.shape), tensor.dtype, settings, tensor)


def folded(name: str, function: Callable[..., Tensor], *sources: Node) -> Node:
    """The constant that `function` makes of the tensors of `sources`. `name` identifies it."""
    key = (name, *map(id, sources))
    node = _existing.get(key)
    if node is None:
        tensor = function(*(one.tensor for one in sources))
        weight = any(one.is_weight for one in sources)
        node = _existing.setdefault(key, constant(tensor, sources=sources, weight=weight))
    return node


def known(*nodes: Node) -> bool:
    return all(node.tensor is not None for node in nodes)


def number_in(node: Node) -> Any:
    """The one number that fills a constant, or None. Weights are not looked into."""
    tensor = node.base.tensor
    if tensor is None or node.is_weight or not tensor.numel():
        return None
    first = tensor[(0,) * tensor.dim()]
    return first.item() if tensor.numel() == 1 or bool((tensor == first).all()) else None


def in_order(roots: Iterable[Node]) -> list[Node]:
    """All that the roots need, each after its operands."""
    order: dict[Node, None] = {}
    stack = list(roots)[::-1]
    while stack:
        waiting = [one for one in stack[-1].operands if one not in order]
        if waiting:
            stack += reversed(waiting)
        else:
            order[stack.pop()] = None
    return list(order)


def users_of(order: Sequence[Node], roots: Iterable[Node]) -> dict[Node, list[Node | None]]:
    """An entry for each use of each node. None stands for the caller, who uses the roots."""
    users: dict[Node, list[Node | None]] = {node: [] for node in order}
    for node in order:
        for operand in node.operands:
            users[operand].append(node)
    for root in roots:
        users[root].append(None)
    return users
