"""Records nodes as the steps of one program."""

import collections
from typing import Any

import torch

import gemmd
from gemmd._graph.host import as_numpy
from gemmd.torch._lowering.algebra import can_view
from gemmd.torch._lowering.nodes import Node
from gemmd.torch._lowering.store import Store
from gemmd.torch._lowering.views import Permute, Reshape
from gemmd.torch._tensors import numpy_type


class Emitter:
    """A program in the making.

    Attributes:
        steps: How many it has of each kind.
    """

    def __init__(self, store: Store) -> None:
        self.program = store.client.program()
        self.steps: collections.Counter[str] = collections.Counter()
        self._store = store
        self._values: dict[Node, Any] = {}

    def add_input(self, node: Node) -> None:
        self._values[node] = self.program.input(node.shape, numpy_type(node.dtype))

    def add_step(self, node: Node, out: gemmd.RemoteArray | None = None) -> None:
        """Its operands are steps or inputs that came before, or leaves, or views of these."""
        if node.op == "result":
            self._values[node] = self._values[node.args[0]][node.settings["index"]]
            return
        self.steps[node.settings.get("function") or node.settings.get("reduction") or node.op] += 1
        self._values[node] = self._record(node, out)

    def copy(self, value: Any, dtype: Any = None, out: gemmd.RemoteArray | None = None) -> Any:
        self.steps["convert"] += 1
        return self.program.convert(value, dtype, out=out)

    def value(self, node: Node) -> Any:
        is_number = node.tensor is not None and node.size == 1
        return as_numpy(node.tensor) if is_number else self._array(node)

    def _array(self, node: Node) -> Any:
        if node not in self._values:
            self._values[node] = self._leaf_or_view(node)
        return self._values[node]

    def _leaf_or_view(self, node: Node) -> Any:
        if node.view:
            source = self._array(node.args[0])
            if isinstance(node.view, Reshape) and not _is_free(node):
                source = self.copy(source)
            return node.view.of_array(source)
        if node.op == "constant":
            return self._store.array(node)
        array, dtype = node.settings["find"](), numpy_type(node.dtype)
        if array.quantized:
            self.steps["dequantize"] += 1
            array = self.program.dequantize(array, out_dtype=dtype)
        elif array.dtype != dtype:
            array = self.copy(array, dtype)
        return array.reshape(node.shape)

    def _perhaps_quantized(self, node: Node) -> Any:
        """For the steps that read a quantized array as it is."""
        swapped = node.rank >= 2 and node.view == Permute.swapping(node.rank)
        stored = node.args[0] if swapped else node
        if stored.op == "resident":
            array = stored.settings["find"]()
            if array.quantized and array.shape == stored.shape:
                return array.mT if swapped else array
        return self.value(node)

    def _factor(self, node: Node) -> Any:
        quantized = self._store.quantized(node)
        return self._perhaps_quantized(node) if quantized is None else quantized

    def _record(self, node: Node, out: gemmd.RemoteArray | None) -> Any:
        program, settings, dtype = self.program, node.settings, numpy_type(node.dtype)

        def values(start: int = 0) -> list[Any]:
            return [one and self.value(one) for one in node.args[start:]]

        match node.op:
            case "gemm":
                a, b = self._perhaps_quantized(node.args[0]), self._factor(node.args[1])
                c, bias = values(2)
                precision = self._store.precision if node.dtype == torch.float32 else "full"
                return program.gemm(
                    a, b, c, bias=bias, precision=precision, out_dtype=dtype, **settings
                )
            case "gemm_grouped":
                a, b = self.value(node.args[0]), self._factor(node.args[1])
                sizes, ids, weights = values(2)
                if sizes is not None and node.args[2].dtype.is_floating_point:
                    sizes = self.copy(sizes, "int64")
                return program.gemm_grouped(
                    a, b, group_sizes=sizes, expert_ids=ids, weights=weights, out_dtype=dtype
                )
            case "apply":
                return program.apply(settings["function"], *values(), out_dtype=dtype)
            case "reduce":
                return program.reduce(x=values()[0], keepdims=True, out_dtype=dtype, **settings)
            case "convert":
                return program.convert(values()[0], dtype)
            case "concatenate":
                return program.concatenate(values(), **settings)
            case "take":
                table = node.args[0]
                whole_rows = table.op == "resident" and (table.rank, settings["axis"]) == (2, 0)
                source = self._perhaps_quantized(table) if whole_rows else self.value(table)
                return program.take(source, *values(1), out_dtype=dtype, **settings)
            case "take_along_axis":
                source, indices = values()
                return program.take_along_axis(source, indices, wrap_negative=False, **settings)
            case "scatter" | "scatter_along_axis":
                settings = {"wrap_negative": False} | settings
                return getattr(program, node.op)(*values(), out=out, **settings)
            case "attention":
                query, key, value, mask = values()
                return program.attention(query, key, value, mask=mask, **settings)
            case "top_k" | "where":
                return getattr(program, node.op)(*values(), **settings)
            case _:  # The norms and softmaxes.
                return getattr(program, node.op)(*values(), out_dtype=dtype, **settings)


def _is_free(reshaped: Node) -> bool:
    """Whether strides can say it. A `RemoteArray` would otherwise be copied now, and just once."""
    tensor = torch.empty(reshaped.base.shape, device="meta")
    for view in reshaped.args[0].views:
        tensor = view.of_tensor(tensor)
    return can_view(tensor, reshaped.shape)
