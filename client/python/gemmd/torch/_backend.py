"""A backend for `torch.compile`."""

import collections
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

import gemmd
from gemmd._ops.products import Precision
from gemmd.torch import _inference, _report
from gemmd.torch._lowering.function import Lowered
from gemmd.torch._lowering.nodes import Node, constant
from gemmd.torch._lowering.store import Store
from gemmd.torch._modes import refuse_forward_mode
from gemmd.torch._offload import OffloadWarning
from gemmd.torch._programs import Programs
from gemmd.torch._tensors import current_client
from gemmd.torch._watched import Watched

_MOST_CHANGES = 2  # A buffer that changes more often is sent with each call.
# What `torch.func.grad`, `jvp` and their like leave in a graph.
_DIFFERENTIATING = {"_grad_increment_nesting", "_jvp_increment_nesting", "_make_dual", "grad"}


def backend(
    client: gemmd.Client | None = None,
    *,
    quantize: gemmd.Recipe | None = None,
    precision: Precision = "split",
) -> "Backend":
    """A backend for `torch.compile` that runs each graph on the server, for inference.

    Parameters and buffers go up at their first use, and again when they have changed. Ops that the
    server lacks run in this process; `report` shows which.

    Args:
        client: The server. The default is the one that the operators use.
        quantize: Stores the weights of products in this recipe, with blocks along the summed axis.
        precision: Of float32 products, as in `Client.matmul`. The default is no less accurate
            than "full", and faster on large ones.

    Example:
        fast = torch.compile(model, backend=gemmd.torch.backend(gpu))
    """
    return Backend(Store(client or current_client(), quantize, precision))


class Backend:
    """What `backend` returns. The graphs that it compiles share their weights on the server."""

    __name__ = "gemmd"

    def __init__(self, store: Store) -> None:
        self._store = store
        self._watched = Watched()

    def __call__(self, graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        """Called by `torch.compile`."""
        return _Compiled(graph, examples, self._store, self._watched).run

    def refresh(self) -> None:
        """Deletes the weights from the server, so that they go up again at their next use.

        That is needed after a write to a part of one through `.data` or NumPy, which PyTorch does
        not record.
        """
        self._watched.clear()


class _WritesWeightsError(Exception):
    """Its argument has their positions."""


class _Compiled:
    def __init__(
        self, graph: fx.GraphModule, examples: Sequence[Any], store: Store, watched: Watched
    ) -> None:
        self._graph = graph
        self._store = store
        self._watched = watched
        self._own = dict(graph.named_parameters()) | dict(graph.named_buffers())
        self._count = len(examples) + len(self._own)
        # A Python float that varies arrives as a tensor, which the graph reads back.
        self._numbers = [
            index
            for index, node in enumerate(graph.graph.find_nodes(op="placeholder"))
            if node.users and all(user.target == "item" for user in node.users)
        ]
        static = {index for index, one in enumerate(examples) if _is_static(one)}
        self._keep(static.union(range(len(examples), self._count)).difference(self._numbers))
        self._differentiable = [
            index
            for index, node in enumerate(graph.graph.output_node().args[0])  # type: ignore[arg-type]
            if getattr(getattr(node, "meta", {}).get("example_value"), "requires_grad", False)
        ]
        switches = graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
        self._final_grad_mode = switches[-1].args[0] if switches else None

    def run(self, *given: Any) -> Any:
        refuse_forward_mode()
        arguments = (*given, *self._own.values())
        for report in _report.active():
            report.graphs += 1
        lowered = self._lowered(arguments)
        if lowered is None or _overlap(arguments, lowered.written):
            return self._run_locally(given)
        if self._final_grad_mode is not None:
            torch.set_grad_enabled(self._final_grad_mode)
        if lowered.written and _inference.needing_gradients(arguments):
            raise RuntimeError(_inference.MESSAGE)
        results = lowered(arguments)
        if self._differentiable:
            with torch.enable_grad():
                sources = _inference.needing_gradients(arguments)
                _inference.refuse_backward(results, self._differentiable, sources)
        return results

    def _keep(self, weights: set[int]) -> None:
        """Says which arguments stay on the server."""
        varying = set(range(self._count)) - weights
        self._programs: Programs[Lowered | None] = Programs(self._watched, weights, varying)

    def _lowered(self, arguments: Sequence[Any]) -> Lowered | None:
        programs = self._programs
        restless = {index for index, count in programs.changes.items() if count > _MOST_CHANGES}
        if not restless:
            numbers = [repr(arguments[index].item()) for index in self._numbers]
            try:
                return programs.get(arguments, self._lower, *numbers)
            except _WritesWeightsError as error:
                restless = error.args[0]
        self._keep(set(programs.weights) - restless)
        return self._lowered(arguments)

    def _lower(self, arguments: Sequence[Any], weights: dict[int, Node]) -> Lowered | None:
        numbers = {index: constant(arguments[index].clone()) for index in self._numbers}
        try:
            _check_traceable(self._graph, arguments)
            lowered = Lowered(self._function, arguments, weights | numbers)
        except Exception as error:  # noqa: BLE001 - If the graph is at fault, it will raise it too.
            message = f"a whole graph runs in this process: {error}"
            warnings.warn(OffloadWarning(message), stacklevel=1)
            return None
        if written := weights.keys() & lowered.written:
            raise _WritesWeightsError(written)
        lowered.plan.prepare(self._store)
        return lowered

    def _function(self, *arguments: Any) -> Any:
        count = self._count - len(self._own)
        own = dict(zip(self._own, arguments[count:], strict=True))
        return torch.func.functional_call(self._graph, own, arguments[:count])

    def _run_locally(self, arguments: Sequence[Any]) -> Any:
        for report in _report.active():
            report.local += collections.Counter(_called_by(self._graph))
        return self._graph(*arguments)


def _called_by(graph: fx.GraphModule) -> list[str]:
    calls = (node for node in graph.graph.nodes if node.op.startswith("call"))
    return [getattr(node.target, "__name__", str(node.target)) for node in calls]


def _check_traceable(graph: fx.GraphModule, arguments: Sequence[Any]) -> None:
    for one in arguments:
        if isinstance(one, Tensor) and not _is_plain(one):
            raise TypeError(f"it takes a {one.layout} {type(one).__name__} on {one.device}")
    if not _DIFFERENTIATING.isdisjoint(_called_by(graph)):
        raise TypeError("it computes gradients, and the server is for inference only")


def _is_plain(tensor: Tensor) -> bool:
    ordinary = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_nested
    return ordinary and tensor.is_cpu and tensor.layout == torch.strided


def _is_static(example: object) -> bool:
    """Whether it is a parameter, or a tensor that the compiler found in a module."""
    marked = isinstance(example, nn.Parameter) or hasattr(example, "_dynamo_static_input_type")
    return marked and isinstance(example, Tensor) and _is_plain(example)


def _overlap(arguments: Sequence[Any], written: Sequence[int]) -> bool:
    """Whether writing one argument may change another."""
    if not written:
        return False
    tensors = (one for one in arguments if isinstance(one, Tensor) and one.numel())
    users = collections.Counter(one.untyped_storage().data_ptr() for one in tensors)
    return any(users[arguments[index].untyped_storage().data_ptr()] > 1 for index in written)
