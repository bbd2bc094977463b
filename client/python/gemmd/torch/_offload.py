"""Moving a model's linear layers to the server, and back."""

import collections
import sys
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

import gemmd
from gemmd.torch._linear import Origin, RemoteLinear
from gemmd.torch._tensors import current_client
from gemmd.torch._weights import Weights

_Module = TypeVar("_Module", bound=nn.Module)
_NAMES_SHOWN = 3


class OffloadWarning(UserWarning):
    """`offload` left some matrices in this process.

    Attributes:
        layers: Why each stayed, by the name of its module.
    """

    layers: Mapping[str, str] = {}


def offload(
    model: _Module, client: gemmd.Client | None = None, *, quantize: gemmd.Recipe | None = None
) -> _Module:
    """Moves the weights of the linear layers in `model` to the server, and returns the model.

    Each `nn.Linear`, and each `Conv1D` of Hugging Face's, is replaced in place by a `RemoteLinear`.
    Subclasses and layers with hooks stay, as they may compute something else. If some of the layers
    are frozen, the others stay too, so that they go on training. An `OffloadWarning` says what has
    stayed. If an upload fails, the model is unchanged. The weights are deleted from the server with
    the last layer that uses them.

    Args:
        model: The model. If it is itself such a layer, its replacement is returned.
        client: The server. The default is the one that the operators use.
        quantize: Stores the weights in this recipe, with blocks along the input features.
    """
    client = client or current_client()
    moving, staying = _sort_out(model)
    local = {
        parameter
        for module in model.modules()
        if module not in moving
        for parameter in module.parameters(recurse=False)
    }
    uploaded: dict[tuple[nn.Parameter, bool], Weights] = {}  # Tied weights go up once.
    replacements: dict[nn.Module, nn.Module] = {}
    for layer in moving:
        weight, transposed = layer.get_parameter("weight"), type(layer) is not nn.Linear
        if (weight, transposed) not in uploaded:
            matrix = weight.T if transposed else weight
            uploaded[weight, transposed] = Weights.upload(client, matrix, quantize)
        origin = Origin(layer, transposed, weight in local, quantize)
        replacements[layer] = RemoteLinear._replacing(layer, uploaded[weight, transposed], origin)
    if staying:
        warnings.warn(_report(len(moving), staying), stacklevel=2)
    return _replace(model, replacements)


def restore(model: _Module) -> _Module:
    """Undoes `offload`: downloads the weights, and puts local layers back in place.

    Weights that were quantized come back with their rounding. If a download fails, the model is
    unchanged. If `model` is itself a `RemoteLinear`, its replacement is returned.
    """
    downloaded: dict[Weights, nn.Parameter] = {}  # Tied weights come down once.
    replacements = {
        module: module._as_local(downloaded)
        for module in model.modules()
        if isinstance(module, RemoteLinear)
    }
    return _replace(model, replacements)


def _sort_out(model: nn.Module) -> tuple[dict[nn.Module, str], dict[str, str]]:
    """The layers that can move, with their names; and the names of those that stay, with why."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    candidates, staying = {}, {}
    for name, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False))
        if type(module) not in (nn.Linear, conv1d):
            has_matrix = any(one.dim() > 1 for one in own.values() if not nn.parameter.is_lazy(one))
            if has_matrix and not isinstance(module, nn.Embedding):
                staying[name] = f"of type {type(module).__name__}"
        elif _is_customized(module):
            staying[name] = "with hooks or a computed weight"
        else:
            candidates[module] = name
    frozen = {
        layer: name
        for layer, name in candidates.items()
        if not layer.get_parameter("weight").requires_grad
    }
    if not frozen and not any(isinstance(module, RemoteLinear) for module in model.modules()):
        return candidates, staying
    staying |= {name: "being trained" for layer, name in candidates.items() if layer not in frozen}
    return frozen, staying


def _is_customized(layer: nn.Module) -> bool:
    state = vars(layer)
    return (
        "forward" in state
        or type(layer._parameters.get("weight")) is not nn.Parameter
        or layer._parameters.keys() != {"weight", "bias"}
        or bool(layer._buffers or layer._modules)
        or any(hooks for name, hooks in state.items() if name.endswith("_hooks"))
    )


def _report(moved: int, staying: dict[str, str]) -> OffloadWarning:
    names = collections.defaultdict(list)
    for name, reason in staying.items():
        names[reason].append(repr(name))
    groups = []
    for reason, group in names.items():
        shown = group if len(group) <= _NAMES_SHOWN else [*group[:_NAMES_SHOWN], "..."]
        groups.append(f"{len(group)} {reason} ({', '.join(shown)})")
    warning = OffloadWarning(f"{moved} layers moved to the server; these stay: {'; '.join(groups)}")
    warning.layers = staying
    return warning


def _replace(model: _Module, replacements: Mapping[Any, nn.Module]) -> _Module:
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if path and module in replacements:
            model.set_submodule(path, replacements[module])
    return replacements.get(model, model)  # type: ignore[return-value]
