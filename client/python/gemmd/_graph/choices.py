"""Arguments that are strings in Python, and enums on the wire."""

import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def wire_values(names: Any, enum: Any, unspecified: str | None = None) -> dict[Any, Any]:
    """For each string of the `Literal` type `names`, the value of that name in the proto's `enum`.

    The name `unspecified` stands for the enum's zero.
    """
    wrapper: EnumTypeWrapper = enum
    prefix = wrapper.Name(0).removesuffix("UNSPECIFIED")
    return {
        name: 0 if name == unspecified else wrapper.Value(prefix + name.upper())
        for name in typing.get_args(names)
    }


def all_wire_values(enum: Any) -> dict[str, Any]:
    """Each value of the proto's `enum` but zero, by its name in lower case, less its prefix."""
    prefix = enum.Name(0).removesuffix("UNSPECIFIED")
    return {name.removeprefix(prefix).lower(): value for name, value in enum.items() if value}


def choose(argument: str, choices: Mapping[_Key, _Value], name: _Key) -> _Value:
    """Looks up the wire's constant for a name that the caller passed."""
    if name not in choices:
        raise ValueError(f"{argument} is {name!r}; it must be one of {list(choices)}")
    return choices[name]
