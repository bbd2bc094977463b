"""The rules, by ATen op."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import torch

aten = torch.ops.aten
_Function = TypeVar("_Function", bound=Callable[..., Any])


class UnsupportedError(Exception):
    """The server cannot do this op with these arguments."""


@dataclasses.dataclass(frozen=True)
class Rule:
    """Lowers an op.

    Attributes:
        lower: Takes the op's result on the meta device, and then its arguments with nodes for
            tensors. It returns a node for each result, with the right elements in any shape.
        reads: Whether the op computes, so that on constants PyTorch should run it at once.
    """

    lower: Callable[..., Any]
    reads: bool


_RULES: dict[object, Rule] = {}


def lowers(*operators: object, reads: bool = True) -> Callable[[_Function], _Function]:
    """Makes a function the rule of overloads, of whole ops, or of a library's ops by name."""

    def register(function: _Function) -> _Function:
        _RULES.update(dict.fromkeys(operators, Rule(function, reads)))
        return function

    return register


def rule_for(operator: Any) -> Rule | None:
    keys = operator, operator.overloadpacket, operator.name()
    return next((_RULES[key] for key in keys if key in _RULES), None)


def require(condition: object) -> None:
    if not condition:
        raise UnsupportedError
