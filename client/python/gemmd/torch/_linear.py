"""A linear layer whose weights live on the server."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

import gemmd
from gemmd._graph.remote_array import unwrapped
from gemmd.torch._stand_in import RemoteWeight
from gemmd.torch._weights import Weights, resident_linear

_PARAMETER_TYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")


class Origin:
    """What it takes to rebuild a layer that has moved. As no module, it hides this from PyTorch.

    Attributes:
        shell: The layer, without its parameters.
        transposed: Whether its weight is in_features x out_features.
        trainable: Whether its weight was.
        tied: Its weight, if a module that stayed has it too.
        recipe: How the weight was quantized.
    """

    def __init__(
        self, layer: nn.Module, transposed: bool, tied: bool, recipe: gemmd.Recipe | None
    ) -> None:
        weight = layer.get_parameter("weight")
        self.shell = copy.copy(layer)
        self.shell._parameters = {}
        self.transposed = transposed
        self.trainable = weight.requires_grad
        self.tied = weight if tied else None
        self.recipe = recipe


class RemoteLinear(nn.Module):
    """`nn.Linear` with frozen weights on the server. Gradients reach its input and its bias.

    The weights come down for its `state_dict`, go up in `load_state_dict`, and follow `half()` and
    the like.

    Args:
        weight: out_features x in_features, perhaps quantized, such as `gpu.get("layer0")`.
        bias: Stays in this process.
    """

    def __init__(self, weight: gemmd.RemoteArray, bias: Tensor | None = None) -> None:
        super().__init__()
        array = unwrapped(weight)
        if array.ndim != 2:
            raise ValueError(f"weight has shape {array.shape}; it must be a matrix")
        self.out_features, self.in_features = array.shape
        self.bias = bias if bias is None or isinstance(bias, nn.Parameter) else nn.Parameter(bias)
        self._weights = Weights(array)
        self._origin: Origin | None = None
        # What the weight would be as a parameter.
        plain = array.dtype.name in _PARAMETER_TYPES
        self._dtype: torch.dtype = getattr(torch, array.dtype.name) if plain else torch.float32
        self._device = torch.device("cpu") if bias is None else bias.device

    @property
    def remote_weight(self) -> gemmd.RemoteArray:
        """The out_features x in_features array on the server."""
        return self._weights.array

    @property
    def weight(self) -> Any:
        """`remote_weight`, which after `offload` is also a tensor, for parent modules to read.

        That tensor is read-only, and downloads the weights each time that PyTorch reads them.
        """
        if self._origin is None:
            return self.remote_weight
        like = torch.empty(self._shape(), dtype=self._dtype, device="meta")
        weight = RemoteWeight(like, self._device, self._downloader())
        weight._remote_array = self.remote_weight.T if self._transposed else self.remote_weight
        return weight

    def forward(self, x: Tensor) -> Tensor:
        """`x @ weight.T + bias`, in the type of `x`."""
        y: Tensor = resident_linear(x, self._weights.handle, self.out_features, self.bias, True)
        return y

    def extra_repr(self) -> str:
        """What `print(model)` shows."""
        return f"weight={self.remote_weight}, bias={self.bias is not None}"

    @classmethod
    def _replacing(cls, layer: nn.Module, weights: Weights, origin: Origin) -> Self:
        remote = cls(weights.array, layer._parameters["bias"])
        weight = layer.get_parameter("weight")
        remote._weights, remote._origin = weights, origin
        remote._dtype, remote._device = weight.dtype, weight.device
        return remote.train(layer.training)

    def _as_local(self, downloaded: dict[Weights, nn.Parameter]) -> nn.Module:
        """The layer that it replaced, or else an `nn.Linear`. It uses and adds to `downloaded`."""
        origin = self._origin
        if origin:
            layer, weight = copy.deepcopy(origin.shell), origin.tied
        else:
            layer, weight = nn.Linear(self.in_features, self.out_features, device="meta"), None
        if weight is None:
            if self._weights not in downloaded:
                trainable = origin is not None and origin.trainable
                downloaded[self._weights] = nn.Parameter(self._downloader()(), trainable)
            weight = downloaded[self._weights]
        layer.register_parameter("weight", weight)
        layer.register_parameter("bias", self.bias)
        return layer.train(self.training)

    @property
    def _transposed(self) -> bool:
        return self._origin is not None and self._origin.transposed

    def _shape(self) -> tuple[int, int]:
        shape = self.out_features, self.in_features
        return shape[::-1] if self._transposed else shape

    def _downloader(self) -> Callable[[], Tensor]:
        """Gives the weight as it is now, even if it is called after the layer has changed."""
        return functools.partial(
            self._weights.download, self._transposed, self._dtype, self._device
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        example = fn(torch.empty(0, dtype=self._dtype, device=self._device))
        if example.dtype != self._dtype:
            self._weights = self._weights.converted(example.dtype)
        self._dtype, self._device = example.dtype, example.device
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = self._downloader()()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A state without the weight leaves it as it is. The last argument collects errors."""
        key = prefix + "weight"
        weight = state_dict.pop(key, None)
        recipe = self._origin.recipe if self._origin else None
        if weight is not None and weight.shape != self._shape():
            rest[-1].append(f"size mismatch for {key}: {tuple(weight.shape)}, not {self._shape()}")
        elif weight is not None:
            matrix = (weight.T if self._transposed else weight).to(self._dtype)
            self._weights = Weights.upload(self._weights.client, matrix, recipe)
        super()._load_from_state_dict(state_dict, prefix, *rest)
