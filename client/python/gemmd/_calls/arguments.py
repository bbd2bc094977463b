"""Checking what a caller passes for the inputs of a prepared program."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gemmd import _dtypes
from gemmd._graph.operands import Operand, as_plain, dtype_of
from gemmd._graph.remote_array import RemoteArray
from gemmd._graph.view import OPEN, View

Argument: TypeAlias = NDArray[Any] | RemoteArray

_WITHOUT_A_TYPE = (list, tuple, bool, int, float, complex)


def as_stored(inputs: Sequence[View], operands: Sequence[Operand]) -> list[Argument]:
    """Each operand as the batch of matrices that its input is on the server."""
    if len(operands) != len(inputs):
        raise TypeError(f"the program has {len(inputs)} inputs, but {len(operands)} were given")
    arguments = []
    for index, (view, operand) in enumerate(zip(inputs, operands, strict=True)):
        argument = _checked(f"input {index}", view, operand)
        matrices = argument if argument.ndim >= 2 else argument[(None,) * (2 - argument.ndim)]
        arguments.append(matrices.mT if view.transposed else matrices)
    return arguments


def _checked(name: str, view: View, operand: Operand) -> Argument:
    argument = as_plain(name, operand)
    if not isinstance(argument, np.ndarray | RemoteArray):
        raise TypeError(f"{name} is a Value, which has no elements yet")
    if type(operand) in _WITHOUT_A_TYPE and _dtypes.holds_kind(view.dtype, argument.dtype):
        argument = np.array(operand, view.dtype)
    if dtype_of(argument) != view.dtype:
        raise TypeError(f"{name} is {argument.dtype}, but the program takes {view.dtype}")
    if len(argument.shape) != len(view.shape) or any(
        declared not in (given, OPEN)
        for given, declared in zip(argument.shape, view.shape, strict=True)
    ):
        raise ValueError(f"{name} has shape {argument.shape}, but the program takes {view.shape}")
    return argument
