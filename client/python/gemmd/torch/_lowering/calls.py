"""An ATen op with its arguments, to be called on other tensors."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


def mapped(function: Callable[[Any], Any], kind: type, value: Any) -> Any:
    """`value` with `function` applied to each instance of `kind` in it."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple):
        return [mapped(function, kind, one) for one in value]
    if isinstance(value, dict):
        return {name: mapped(function, kind, one) for name, one in value.items()}
    return value


def tensors_in(value: Any) -> list[Any]:
    found: list[Tensor] = []
    mapped(found.append, Tensor, value)
    return found


class _Hole:
    def __repr__(self) -> str:
        return "tensor"


@dataclasses.dataclass(frozen=True)
class Call:
    """An op and its arguments, with holes for the tensors.

    Attributes:
        written: Which of the tensors the op changes.
    """

    operator: Any
    arguments: list[Any]
    settings: dict[str, Any]
    written: tuple[int, ...]

    @staticmethod
    def of(operator: Any, arguments: Any, settings: dict[str, Any]) -> "Call":
        schema = operator._schema.arguments
        declared = [*schema[: len(arguments)], *(_by_name(operator)[name] for name in settings)]
        given = zip(declared, [*arguments, *settings.values()], strict=True)
        writes = [one.is_write for one, value in given for _ in tensors_in(value)]
        written = tuple(index for index, flag in enumerate(writes) if flag)
        arguments, settings = mapped(lambda _: _Hole(), Tensor, (arguments, settings))
        return Call(operator, arguments, settings, written)

    @property
    def is_pure(self) -> bool:
        """Whether it is known to give the same results each time, and to do nothing else."""
        random = torch.Tag.nondeterministic_seeded in self.operator.tags
        return self.operator.namespace in ("aten", "prims") and not random and not self.written

    def values(self) -> list[Any]:
        """The arguments that are not tensors."""
        everything = [*self.arguments, *self.settings.values()]
        return [one for one in everything if not isinstance(one, _Hole)]

    def filled(self, operands: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
        remaining = iter(operands)
        both = self.arguments, self.settings
        arguments, settings = mapped(lambda _: next(remaining), _Hole, both)
        return arguments, settings

    def __call__(self, *tensors: Tensor) -> Any:
        arguments, settings = self.filled(tensors)
        return self.operator(*arguments, **settings)

    def on_meta(self, *tensors: Tensor) -> Any:
        arguments, settings = self.filled(tensors)
        if "device" in _by_name(self.operator) and _by_name(self.operator)["device"].kwarg_only:
            settings["device"] = "meta"
        return self.operator(*arguments, **settings)

    def results(self, *tensors: Tensor) -> list[Tensor]:
        """Changes no operand. Gives what it would have made of them, and then what it returns."""
        operands = list(tensors)
        for index in self.written:
            operands[index] = operands[index].clone(memory_format=torch.contiguous_format)
        returned = tensors_in(self(*operands))
        everything = [*(operands[index] for index in self.written), *returned]
        return [one.resolve_conj().resolve_neg() for one in everything]


@functools.cache
def _by_name(operator: Any) -> dict[str, Any]:
    return {one.name: one for one in operator._schema.arguments}


@functools.cache
def functional_form(operator: Any) -> Any:
    """The op that returns what this one writes into its first argument, or None."""

    def signature(overload: Any) -> list[tuple[str, bool]]:
        return [(str(one.type), one.kwarg_only) for one in overload._schema.arguments]

    name = operator.overloadpacket.__name__
    packet = getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") else None
    if packet is None or operator.namespace != "aten":
        return None
    overloads = (getattr(packet, one) for one in packet.overloads())
    alike = (one for one in overloads if signature(one) == signature(operator))
    return next((one for one in alike if not one._schema.is_mutable), None)
