"""A function of tensors, lowered for one set of shapes."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmd.torch._lowering.nodes import Node
from gemmd.torch._lowering.plan import Plan
from gemmd.torch._lowering.traced import Memory, Path, Traced, on_meta
from gemmd.torch._lowering.tracer import Tracer


@dataclasses.dataclass(frozen=True)
class _Output:
    """A result: views of an argument, or of one of the plan's values."""

    is_argument: bool
    index: int
    path: Path


class Lowered:
    """Takes and returns flat lists. Its results share memory where the function's would.

    Args:
        function: Runs once, now, on tensors without elements.
        arguments: Examples. Of a tensor, only the shape, strides and type count.
        leaves: By position, the constant or resident nodes that some arguments are.

    Attributes:
        written: The positions of the arguments that it changes.
        plan: To be prepared before the first call.
    """

    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], leaves: dict[int, Node]
    ) -> None:
        self._inputs = {
            index: Node("input", (), tuple(one.shape), one.dtype)
            for index, one in enumerate(arguments)
            if isinstance(one, Tensor) and index not in leaves
        }
        leaves = leaves | self._inputs
        # Leaving these undoes any change of mode that the function has not undone.
        autocast = torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu"))
        with torch.inference_mode():
            traced = {i: Traced.holding(x, on_meta(arguments[i])) for i, x in leaves.items()}
            with autocast, Tracer() as tracer:
                results = function(*(traced.get(i, one) for i, one in enumerate(arguments)))
            self.written = [i for i, one in traced.items() if one.memory.node is not leaves[i]]
            local = {one.memory: i for i, one in traced.items() if leaves[i].op != "resident"}
            self._wanted: list[Memory] = []
            self._outputs = self._arrange(results, local)
            self._copied_back = [
                (index, self._want(traced[index].memory))
                for index in self.written
                if traced[index].memory in local
            ]
            updates = {
                leaves[index]: traced[index].memory.node
                for index in self.written
                if traced[index].memory not in local
            }
            self.plan = Plan([one.node for one in self._wanted], tracer.effects, updates)
        bases = [node.base for node in self.plan.wanted]
        self._shared = [_is_borrowed(x) or x in bases[:index] for index, x in enumerate(bases)]

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        values = self.plan.run({node: arguments[index] for index, node in self._inputs.items()})
        for index, (value, memory) in enumerate(zip(values, self._wanted, strict=True)):
            like = memory.like
            same = like.is_contiguous() and value.is_contiguous()
            if self._shared[index] or not (same or value.stride() == like.stride()):
                values[index] = torch.empty_like(like, device="cpu").copy_(value.detach())
        for index, position in self._copied_back:
            arguments[index].detach().copy_(values[position])
        results = []
        for output in self._outputs:
            result = output
            if isinstance(output, _Output):
                result = (arguments if output.is_argument else values)[output.index]
                for view in output.path:
                    result = view.of_tensor(result)
            results.append(result)
        return results

    def _arrange(self, results: Sequence[Any], arguments: dict[Memory, int]) -> list[Any]:
        sharing = collections.Counter(one.memory for one in results if isinstance(one, Traced))
        outputs = []
        for one in results:
            if not isinstance(one, Traced):
                outputs.append(one)
            elif one.memory in arguments:
                outputs.append(_Output(True, arguments[one.memory], one.path))
            elif sharing[one.memory] > 1 or one.numel() >= one.memory.node.size:
                outputs.append(_Output(False, self._want(one.memory), one.path))
            else:
                part = Memory(one.read(), torch.empty_like(one.like))
                outputs.append(_Output(False, self._want(part), ()))
        return outputs

    def _want(self, memory: Memory) -> int:
        if memory not in self._wanted:
            self._wanted.append(memory)
        return self._wanted.index(memory)


def _is_borrowed(node: Node) -> bool:
    """Whether the plan gives it in memory that something else has too."""
    source = node.args[0] if node.op == "result" else node
    is_view = source.op == "local" and source.settings["call"].operator.is_view
    return is_view or node.op in ("input", "constant")
