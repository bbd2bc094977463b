"""The modes of PyTorch that a custom operator would ignore."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_library = torch.library.Library("gemmd", "FRAGMENT")


def refuse_forward_mode() -> None:
    """A custom operator cannot have such a gradient, and PyTorch would take it to be zero."""
    if forward_ad._current_level >= 0:
        raise NotImplementedError(
            "gemmd's operators have no forward-mode gradients; use reverse mode, or call them "
            "outside torch.func.jvp and forward_ad.dual_level"
        )


def follow_autocast(name: str) -> None:
    """Makes an operator take the type that `torch.autocast` gives to PyTorch's own products."""
    for device in ("cpu", "cuda"):
        kernel = functools.partial(_call_narrowed, getattr(torch.ops.gemmd, name), device)
        _library.impl(name, kernel, f"Autocast{device.upper()}")


def _call_narrowed(operator: Any, device: str, *arguments: Any) -> Any:
    def narrowed(x: Any) -> Any:
        eligible = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
        return x.to(torch.get_autocast_dtype(device)) if eligible else x

    arguments = tuple(map(narrowed, arguments))
    with torch.autocast(device, enabled=False):
        return operator(*arguments)
