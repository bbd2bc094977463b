"""Tensors that stand for nodes, and that share and change memory as PyTorch's do."""

import dataclasses
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

from gemmd.torch._lowering import algebra
from gemmd.torch._lowering.calls import Call
from gemmd.torch._lowering.nodes import Node, folded, known, make
from gemmd.torch._lowering.views import Expand, Permute, Reshape, Slice, View
from gemmd.torch._tensors import CPU


class UntraceableError(NotImplementedError):
    """The function cannot be turned into a graph of fixed shapes."""


@dataclasses.dataclass(frozen=True)
class LocalView:
    """A view that only PyTorch can make, such as a diagonal."""

    call: Call
    like: Tensor

    def of_tensor(self, x: Tensor) -> Tensor:
        view: Tensor = self.call(x)
        return view

    def of_node(self, x: Node) -> Node:
        if known(x):
            return folded(repr(self.call), lambda tensor: self.call.results(tensor)[0], x)
        local = make("local", [x], (), x.dtype, call=self.call)
        return algebra.result(local, 0, self.like.shape, self.like.dtype)


Path: TypeAlias = tuple[View | LocalView, ...]


@dataclasses.dataclass(eq=False)
class Memory:
    """What a tensor and its views share.

    Attributes:
        node: What that tensor holds now.
        like: Its shape and strides, on the meta device.
    """

    node: Node
    like: Tensor


class Traced(Tensor):
    """A tensor without elements, which claims to be on the CPU.

    Attributes:
        like: Its shape and strides, on the meta device.
        path: The views that lead to it from its memory.
    """

    like: Tensor
    memory: Memory
    path: Path

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, memory: Memory, path: Path = ()) -> Self:
        self: Self = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=CPU
        )
        self.like, self.memory, self.path = like, memory, path
        return self

    @classmethod
    def holding(cls, node: Node, like: Tensor) -> Self:
        return cls(like, Memory(node, like))

    @classmethod
    def __torch_dispatch__(cls, operator: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise UntraceableError(f"{operator} ran outside the trace")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Traced(size={tuple(self.shape)}, dtype={self.dtype})"

    def data_ptr(self) -> int:
        raise UntraceableError("it reads the address of a tensor")

    def read(self) -> Node:
        return self._along_path()[-1]

    def write(self, node: Node) -> None:
        for view, before in zip(self.path[::-1], self._along_path()[-2::-1], strict=True):
            if isinstance(view, Permute):
                node = algebra.viewed(node, view.inverse())
            elif isinstance(view, Slice) and node.shape != before.shape:
                places = algebra.counting(view.positions)
                node = algebra.scatter(before, places, node, view.axis) if node.size else before
            elif isinstance(view, Reshape | Slice | Expand) and node.size == before.size:
                node = algebra.reshape(node, before.shape)
            else:
                name = view.call.operator if isinstance(view, LocalView) else "aten.expand"
                raise UntraceableError(f"a result of {name} is changed in place")
        self.memory.node = node

    def _along_path(self) -> list[Node]:
        nodes = [self.memory.node]
        for view in self.path:
            x = nodes[-1]
            nodes.append(
                view.of_node(x) if isinstance(view, LocalView) else algebra.viewed(x, view)
            )
        return nodes


def on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
