"""Runs a function on `Traced` tensors, and turns each ATen op that it calls into nodes."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gemmd.torch._lowering import algebra
from gemmd.torch._lowering.calls import Call, functional_form, mapped, tensors_in
from gemmd.torch._lowering.nodes import Node, constant, folded, known, make
from gemmd.torch._lowering.rules import VIEW_RULES, UnsupportedError, decomposition_of, rule_for
from gemmd.torch._lowering.traced import LocalView, Traced, UntraceableError, on_meta
from gemmd.torch._tensors import CPU

aten = torch.ops.aten

_MOST_AXES = 8  # Of a `View`.
_SERVER_TYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
}
# They check what was true of the example, such as its device.
_IGNORED = (aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)
# Their results depend on where elements lie in memory, which is not the same on the server.
_BY_STRIDES = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


class Tracer(TorchDispatchMode):
    """Use it in inference mode, where ops such as attention arrive before they are decomposed.

    Attributes:
        effects: The local ops that must run even if nothing uses their results.
    """

    def __init__(self) -> None:
        super().__init__()
        self.effects: list[Node] = []
        self._decomposing: list[object] = []  # The ops whose decompositions are being tried.
        self._literals: dict[int, tuple[Tensor, Traced]] = {}
        self._likes: dict[str, Any] = {}

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), settings: Any = None
    ) -> Any:
        if operator in _IGNORED:
            return None
        if operator is aten.detach_.default or _keeps_layout(operator, arguments):
            return arguments[0]
        if torch.Tag.inplace_view in operator.tags or operator.overloadpacket in _BY_STRIDES:
            raise UntraceableError(f"{operator} depends on how a tensor lies in memory")
        given = mapped(lambda _: CPU, torch.device, (arguments, settings or {}))
        arguments, settings = mapped(self._traced, Tensor, given)
        call, tensors = Call.of(operator, arguments, settings), tensors_in((arguments, settings))
        if operator in VIEW_RULES:
            return self._view(call, tensors[0])
        for attempt in (
            self._by_rule,
            self._composite,
            self._in_place,
            self._fold,
            self._decompose,
        ):
            if (results := attempt(call, tensors)) is not NotImplemented:
                return results
        if self._decomposing:
            raise UnsupportedError
        return self._local(call, tensors)

    def _traced(self, tensor: Tensor) -> Traced:
        """Any other tensor is a literal of the function's."""
        if isinstance(tensor, Traced):
            return tensor
        if id(tensor) not in self._literals:
            traced = Traced.holding(constant(tensor.clone()), on_meta(tensor))
            self._literals[id(tensor)] = tensor, traced
        return self._literals[id(tensor)][1]

    def _like(self, call: Call, tensors: list[Traced]) -> Any:
        """The results on the meta device. Finding them is slow, and layers repeat."""
        key = repr((call, [(one.shape, one.stride(), one.dtype) for one in tensors]))
        if key not in self._likes:
            try:
                self._likes[key] = call.on_meta(*(on_meta(one) for one in tensors))
            except RuntimeError as error:
                message = f"the results of {call.operator} cannot be told from shapes: {error}"
                raise UntraceableError(message) from error
        return self._likes[key]

    def _view(self, call: Call, x: Traced) -> Any:
        arguments, settings = call.filled([x.like])
        # Strides here may differ from those for which the function was written.
        like = x.like.reshape(arguments[1]) if call.operator in _RESHAPES else call(x.like)
        path = VIEW_RULES[call.operator](like, tuple(x.shape), *arguments[1:], **settings)
        if isinstance(like, Tensor):
            return Traced(like, x.memory, x.path + path)
        return [Traced(one, x.memory, x.path + way) for one, way in zip(like, path, strict=True)]

    def _by_rule(self, call: Call, tensors: list[Traced]) -> Any:
        rule = rule_for(call.operator)
        if rule is None or call.written:
            return NotImplemented
        nodes = [one.read() for one in tensors]
        if rule.reads and call.is_pure and known(*nodes):
            return self._fold(call, tensors)
        like = self._like(call, tensors)
        outs = tensors_in(like)
        if all(not one.numel() for one in outs):
            return mapped(lambda one: Traced.holding(_empty(one), one), Tensor, like)
        takes_empty = not rule.reads or call.operator.overloadpacket is aten.cat
        if not takes_empty and not all(node.size for node in nodes):
            return NotImplemented
        if not all(_fits_server(one) for one in (*tensors, *outs)):
            return NotImplemented
        arguments, settings = call.filled(nodes)
        try:
            lowered = rule.lower(like, *arguments, **settings)
        except UnsupportedError:
            return NotImplemented
        return _holding([lowered] if isinstance(lowered, Node) else lowered, like)

    def _composite(self, call: Call, tensors: list[Traced]) -> Any:
        """For the ops that PyTorch itself runs as other ops."""
        arguments, settings = call.filled(tensors)
        with self:
            return call.operator.decompose(*arguments, **settings)

    def _in_place(self, call: Call, tensors: list[Traced]) -> Any:
        functional = functional_form(call.operator) if call.written == (0,) else None
        if functional is None:
            return NotImplemented
        arguments, settings = call.filled(tensors)
        with self:
            result = functional(*arguments, **settings)
        tensors[0].write(algebra.convert(result.read(), tensors[0].dtype))
        return tensors[0]

    def _fold(self, call: Call, tensors: list[Traced]) -> Any:
        nodes = [one.read() for one in tensors]
        if not call.is_pure or call.operator.is_view or not known(*nodes):
            return NotImplemented
        if [str(one.type) for one in call.operator._schema.returns] == ["Tensor"]:
            node = folded(f"{call} {torch.get_default_dtype()}", call, *nodes)
            assert node.tensor is not None
            return Traced.holding(node, on_meta(node.tensor))
        weight = any(node.is_weight for node in nodes)
        results = call(*(node.tensor for node in nodes if node.tensor is not None))
        return mapped(
            lambda one: Traced.holding(constant(one, weight=weight), on_meta(one)), Tensor, results
        )

    def _decompose(self, call: Call, tensors: list[Traced]) -> Any:
        """Writes the op as others, if all of those can run on the server."""
        operator = call.operator
        function = decomposition_of(operator)
        if not function or not call.is_pure or operator.is_view:
            return NotImplemented
        if self._decomposing.count(operator) >= _MOST_AXES:  # Some call themselves for each axis.
            return NotImplemented
        arguments, settings = call.filled(tensors)
        self._decomposing.append(operator)
        try:
            with self:
                results = function(*arguments, **settings)
        except (UnsupportedError, UntraceableError):
            return NotImplemented
        finally:
            self._decomposing.pop()
        # The op's results are new tensors, even if they are an operand or a view of one here.
        return mapped(lambda x: Traced.holding(x.read(), torch.empty_like(x.like)), Traced, results)

    def _local(self, call: Call, tensors: list[Traced]) -> Any:
        like = self._like(call, tensors)
        if call.operator.is_view:
            if not isinstance(like, Tensor) or len(tensors) != 1:
                raise UntraceableError(f"{call.operator} is a view that gemmd cannot follow")
            return Traced(like, tensors[0].memory, (*tensors[0].path, LocalView(call, like)))
        nodes = tuple(one.read() for one in tensors)
        if call.is_pure and like is not None:
            local = make("local", nodes, (), torch.bool, call=call)
        else:
            local = Node("local", nodes, (), torch.bool, {"call": call})
            self.effects.append(local)
        written = [tensors[index] for index in call.written]
        outs = [*written, *tensors_in(like)]
        results = [algebra.result(local, i, one.shape, one.dtype) for i, one in enumerate(outs)]
        for tensor, node in zip(written, results, strict=False):
            tensor.write(node)
        if any(one.alias_info for one in call.operator._schema.returns):
            if [one.shape for one in tensors_in(like)] != [one.shape for one in written]:
                raise UntraceableError(f"{call.operator} resizes its argument")
            return written[0] if isinstance(like, Tensor) else written
        return _holding(results[len(written) :], like)


def _holding(nodes: list[Node], like: Any) -> Any:
    """Results in the form of `like`."""
    remaining = iter(nodes)

    def holding(one: Tensor) -> Traced:
        node = algebra.convert(next(remaining), one.dtype)
        return Traced.holding(algebra.reshape(node, one.shape), one)

    return mapped(holding, Tensor, like)


def _keeps_layout(operator: Any, arguments: Any) -> bool:
    """Whether it only gives other strides to axes of length 1, as pooling does to its result."""
    if operator is not aten.as_strided_.default or len(arguments) != 3:
        return False
    x, shape, strides = arguments
    axes = zip(shape, strides, x.stride(), strict=False)
    return tuple(shape) == x.shape and all(length == 1 or new == old for length, new, old in axes)


def _empty(like: Tensor) -> Node:
    return constant(torch.empty(like.shape, dtype=like.dtype))


def _fits_server(tensor: Tensor) -> bool:
    return tensor.dtype in _SERVER_TYPES and tensor.dim() <= _MOST_AXES
