"""Finds a model's tensors among the server's named arrays."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import grpc
from torch import Tensor

import gemmd
from gemmd import _dtypes
from gemmd._errors import make_error
from gemmd.torch._tensors import numpy_type

_FLOATS = (_dtypes.F64, _dtypes.F32, _dtypes.F16, _dtypes.BF16)


def finder(
    client: gemmd.Client,
    names: Sequence[str],
    naming: Callable[[str], str],
    like: Tensor,
    required: bool,
) -> Callable[[], gemmd.RemoteArray] | None:
    """What gives the array, or None if an optional one is not there.

    It raises any error only when it is called, as the model may never use the tensor.

    Args:
        client: The server.
        names: Those of the tensor in the model. A checkpoint has tied tensors under just one.
        naming: Gives the name on the server.
        like: The tensor.
        required: Whether nothing else can stand in for it.
    """
    tried = list(dict.fromkeys(map(naming, names)))
    for name in tried:
        try:
            return functools.partial(_checked, client.get(name), like)
        except gemmd.NotFoundError:
            continue

    def missing() -> NoReturn:
        message = f"the server has no array named {' or '.join(map(repr, tried))}, for {names[0]}"
        raise make_error(grpc.StatusCode.NOT_FOUND, message)

    return missing if required else None


def refuse_meta(name: str) -> NoReturn:
    raise ValueError(
        f"{name} is on the meta device, so it has no values; "
        "say where the server has it with `weights`, or pass it in `buffers`"
    )


def check_buffers(buffers: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> None:
    for name, given in buffers.items():
        if name not in tensors:
            raise ValueError(f"buffers has {name!r}, but the program has no tensor of that name")
        if (given.shape, given.dtype) != (tensors[name].shape, tensors[name].dtype):
            raise ValueError(
                f"buffers[{name!r}] is {given.dtype} of shape {tuple(given.shape)}, but the "
                f"program has {tensors[name].dtype} of shape {tuple(tensors[name].shape)}"
            )


def _checked(array: gemmd.RemoteArray, like: Tensor) -> gemmd.RemoteArray:
    shape, dtype = tuple(like.shape), numpy_type(like.dtype)
    if _as_batch(array.shape) != _as_batch(shape):
        raise ValueError(f"{array.name!r} has shape {array.shape}, but the model has {shape}")
    # Converting a vector in each call costs little, but a matrix would cost more than its product.
    convertible = array.quantized or (like.dim() < 2 and array.dtype in _FLOATS)
    if array.dtype != dtype and not (convertible and dtype in _FLOATS):
        raise ValueError(
            f"{array.name!r} is {array.dtype}, but the model has {dtype}; "
            "export the model in the type of its weights"
        )
    return array


def _as_batch(shape: tuple[int, ...]) -> tuple[int, ...]:
    """As the server keeps it."""
    return math.prod(shape[:-2]), *(1, 1, *shape)[-2:]
