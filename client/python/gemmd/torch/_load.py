"""Exported programs that run on the server as a whole."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

import gemmd
from gemmd._ops.products import Precision
from gemmd.torch import _checkpoint, _inference, _report
from gemmd.torch._lowering.function import Lowered
from gemmd.torch._lowering.nodes import Node
from gemmd.torch._lowering.store import Store
from gemmd.torch._modes import refuse_forward_mode
from gemmd.torch._programs import Programs
from gemmd.torch._tensors import current_client, numpy_type
from gemmd.torch._watched import Watched

_HELD = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def load(
    exported: ExportedProgram,
    client: gemmd.Client | None = None,
    *,
    weights: str | Callable[[str], str] | None = None,
    buffers: Mapping[str, Tensor] | None = None,
    quantize: gemmd.Recipe | None = None,
    precision: Precision = "split",
) -> "RemoteModel":
    """Puts an exported program on the server, where each pass is one call. It is for inference.

    Buffers that the program changes, such as a key-value cache, stay on the server. One that is on
    the meta device starts as zeros.

    Args:
        exported: From `torch.export.export`, perhaps with dynamic shapes.
        client: The server. The default is the one that the operators use.
        weights: Takes the parameters from preloaded or published arrays, so that the model may be
            on the meta device. It is what their names have in front of those in the model, or a
            function from the one name to the other. Buffers that are found there are used too.
        buffers: By name, values for buffers that have none on the meta device or the server.
        quantize: Without `weights`, stores the weights of products in this recipe.
        precision: Of float32 products, as in `Client.matmul`. The default is no less accurate
            than "full", and faster on large ones.

    Raises:
        NotImplementedError: The server lacks an op. The message names it.
        NotFoundError: The server lacks one of the `weights`.
        ValueError: One has another shape or type there, or a tensor has no values anywhere.
    """
    if not isinstance(exported, ExportedProgram):
        raise TypeError(f"pass what torch.export.export returns, not a {type(exported).__name__}")
    if weights is not None and quantize:
        raise ValueError("pass weights or quantize, not both; named arrays are used as they are")
    store = Store(client or current_client(), quantize, precision)
    naming = functools.partial("{}{}".format, weights) if isinstance(weights, str) else weights
    return RemoteModel(exported, store, naming, buffers or {})


class RemoteModel:
    """What `load` returns. Call it as the exported module is called.

    Attributes:
        state: By name, the arrays on the server that hold the buffers which a call changes. They
            can be read, and assigned to as in `state[name][...] = 0`.
    """

    def __init__(
        self,
        exported: ExportedProgram,
        store: Store,
        naming: Callable[[str], str] | None,
        buffers: Mapping[str, Tensor],
    ) -> None:
        self._exported = exported
        self._call_spec = exported.call_spec  # It is slow to get.
        self._store = store
        self._specs = exported.graph_signature.input_specs
        for spec in self._specs:
            if spec.kind not in (*_HELD, InputKind.USER_INPUT):
                raise NotImplementedError(f"gemmd cannot hold {spec.arg.name}, a {spec.kind.name}")
        self._given = [i for i, spec in enumerate(self._specs) if spec.kind == InputKind.USER_INPUT]
        self._guards = getattr(exported.module(), "_guards_fn", None)
        self._placeholders = exported.graph.find_nodes(op="placeholder")
        self._arguments = [_example(node.meta.get("val")) for node in self._placeholders]

        held = {i: str(spec.target) for i, spec in enumerate(self._specs) if spec.kind in _HELD}
        tensors: dict[str, Any] = {**exported.state_dict, **exported.constants}
        _checkpoint.check_buffers(buffers, {name: tensors[name] for name in held.values()})
        written = Lowered(self._function, self._arguments, {}).written
        self._finders: dict[int, Callable[[], gemmd.RemoteArray]] = {}
        state = {}
        for index, name in held.items():
            tensor = buffers.get(name, tensors[name]).detach()
            find = None
            required = self._specs[index].kind == InputKind.PARAMETER
            if naming and name not in buffers and (required or self._specs[index].persistent):
                tied = [other for other, one in tensors.items() if one is tensors[name]]
                find = _checkpoint.finder(store.client, [name, *tied], naming, tensor, required)
            if index in written:
                state[name] = _initial(store.client, tensor, find)
                find = functools.partial(state.__getitem__, name)
            elif tensor.is_meta and not find:
                find = functools.partial(_checkpoint.refuse_meta, name)
            if find:
                self._finders[index] = find
            else:
                self._arguments[index] = tensor.cpu()
        self.state: Mapping[str, gemmd.RemoteArray] = types.MappingProxyType(state)
        self._watched = Watched()
        self._programs: Programs[Lowered] = Programs(
            self._watched, held.keys() - self._finders.keys(), self._given
        )
        self._programs.get(self._arguments, self._lower)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs one pass, and returns tensors on the CPU."""
        refuse_forward_mode()
        given = self._flattened(args, kwargs)
        arguments = self._arguments.copy()
        for index, one in zip(self._given, given, strict=True):
            if isinstance(one, Tensor) and not one.is_cpu:
                raise ValueError(f"{self._specs[index].arg.name} is on {one.device}, not the CPU")
            arguments[index] = one
        lowered = self._programs.get(arguments, self._lower)
        for report in _report.active():
            report.graphs += 1
        sources = _inference.needing_gradients(given)
        if sources and lowered.written:
            raise RuntimeError(_inference.MESSAGE)
        results = lowered(arguments)
        floats = [i for i, x in enumerate(results) if torch.is_tensor(x) and x.is_floating_point()]
        _inference.refuse_backward(results, floats, sources)
        return pytree.tree_unflatten(results, self._call_spec.out_spec)

    def _flattened(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        expected = self._call_spec.in_spec
        names = expected.child(1).context
        if kwargs.keys() == set(names):
            given, found = pytree.tree_flatten((args, {name: kwargs[name] for name in names}))
            if found == expected:
                return given
        raise TypeError(
            f"the program was exported with {expected.child(0).num_children} positional arguments "
            f"and the keywords {names}; pass the same, nested in the same way"
        )

    def _lower(self, arguments: Sequence[Any], weights: dict[int, Node]) -> Lowered:
        self._check(arguments)
        resident = {
            index: Node("resident", (), tuple(like.shape), like.dtype, {"find": find})
            for index, find in self._finders.items()
            for like in [arguments[index]]
        }
        lowered = Lowered(self._function, arguments, weights | resident)
        if lowered.plan.local:
            raise NotImplementedError(
                f"gemmd cannot run {', '.join(lowered.plan.local)}; "
                "torch.compile with gemmd.torch.backend runs such ops in this process"
            )
        lowered.plan.prepare(self._store)
        return lowered

    def _check(self, arguments: Sequence[Any]) -> None:
        """The graph is right only for the types, shapes and numbers that it was exported for."""
        named: list[Any] = []
        for index in self._given:
            name, example = self._specs[index].arg.name, self._placeholders[index].meta.get("val")
            given = arguments[index]
            if isinstance(example, Tensor) and getattr(given, "dtype", None) != example.dtype:
                kind = given.dtype if isinstance(given, Tensor) else type(given).__name__
                raise TypeError(f"{name} is {kind}, but was exported as {example.dtype}")
            named.append(((pytree.SequenceKey(1), pytree.MappingKey(name)), given))
        try:
            self._exported._check_input_constraints(named)
            if self._guards:
                self._guards(*(given for _, given in named))
        except (RuntimeError, AssertionError) as error:
            raise ValueError(str(error)) from None

    def _function(self, *arguments: Any) -> list[Any]:
        """The graph, in which any changes that it only returns are made."""
        targets = {
            spec.target or spec.arg.name: one
            for spec, one in zip(self._specs, arguments, strict=True)
        }
        outputs = self._exported.graph_module(*arguments)
        pairs = list(zip(self._exported.graph_signature.output_specs, outputs, strict=True))
        # The copies come first, as an output may be a buffer that is about to change.
        results = [x.clone() if isinstance(x, Tensor) else x for _, x in pairs]
        for (spec, _), result in zip(pairs, results, strict=True):
            if spec.kind != OutputKind.USER_OUTPUT:
                targets[spec.target].copy_(result)
        kinds = (spec.kind for spec, _ in pairs)
        return [x for x, kind in zip(results, kinds, strict=True) if kind == OutputKind.USER_OUTPUT]


def _example(value: Any) -> Any:
    """An argument like the one that the program was exported with."""
    if isinstance(value, torch.SymInt):
        return value.node.hint
    if isinstance(value, Tensor):
        return torch.empty(list(map(_example, value.shape)), dtype=value.dtype, device="meta")
    return value


def _initial(
    client: gemmd.Client, tensor: Tensor, find: Callable[[], gemmd.RemoteArray] | None
) -> gemmd.RemoteArray:
    """A new array for a buffer that changes."""
    if not find and (tensor.is_meta or not tensor.any()):
        return client.zeros(tensor.shape, numpy_type(tensor.dtype))
    if find:
        return client.put(find().numpy().astype(numpy_type(tensor.dtype)).reshape(tensor.shape))
    return client.put(tensor.contiguous())
