"""Linear layers whose weights live on the server."""

import itertools
import weakref
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor, nn

import gemmd
from gemmd.torch._operators import apply_linear, bias_gradient
from gemmd.torch._tensors import current_client

_Module = TypeVar("_Module", bound=nn.Module)


class _Weights:
    """Resident weights under a number, since an operator's arguments cannot be Python objects."""

    _numbers = itertools.count()
    by_number: "weakref.WeakValueDictionary[int, _Weights]" = weakref.WeakValueDictionary()

    def __init__(self, array: gemmd.RemoteArray) -> None:
        self.array = array
        self.number = next(self._numbers)
        self.by_number[self.number] = self

    def __deepcopy__(self, memo: object) -> Self:
        return self  # They are frozen, so copies of a model share them.


class RemoteLinear(nn.Module):
    """`nn.Linear` with frozen weights on the server. Gradients reach its input and its bias.

    Args:
        weight: out_features x in_features, perhaps quantized, such as `gpu.get("layer0")`.
        bias: Stays in this process.
    """

    def __init__(self, weight: gemmd.RemoteArray, bias: Tensor | None = None) -> None:
        super().__init__()
        if weight.ndim != 2:
            raise ValueError(f"weight has shape {weight.shape}; it must be a matrix")
        self.out_features, self.in_features = weight.shape
        self.bias = bias if bias is None or isinstance(bias, nn.Parameter) else nn.Parameter(bias)
        self._weights = _Weights(weight)

    @property
    def weight(self) -> gemmd.RemoteArray:
        """The weights on the server."""
        return self._weights.array

    def forward(self, x: Tensor) -> Tensor:
        """`x @ weight.T + bias`, in the type of `x`."""
        return _resident_linear(x, self._weights.number, self.out_features, self.bias, True)  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        """What `print(model)` shows."""
        return f"weight={self.weight}, bias={self.bias is not None}"


def offload(
    model: _Module, client: gemmd.Client | None = None, *, quantize: gemmd.Recipe | None = None
) -> _Module:
    """Moves the weights of every `nn.Linear` in `model` to the server, and returns the model.

    Each such layer is replaced in place by a `RemoteLinear`; subclasses of `nn.Linear` stay, as
    they may compute something else. If an upload fails, the model is unchanged. The weights are
    deleted from the server with the last layer that uses them.

    Args:
        model: The model. If it is itself an `nn.Linear`, its replacement is returned.
        client: The server. The default is the one that the operators use.
        quantize: Stores the weights in this recipe, with blocks along the input features.
    """
    client = client or current_client()
    arrays: dict[int, gemmd.RemoteArray] = {}  # Tied weights go up once.
    layers: dict[nn.Module, RemoteLinear] = {}
    for module in model.modules():
        if type(module) is nn.Linear:
            weight = module.weight
            if id(weight) not in arrays:
                arrays[id(weight)] = (
                    client.quantize(weight, quantize, keep=True) if quantize else client.put(weight)
                )
            layers[module] = RemoteLinear(arrays[id(weight)], module.bias).train(module.training)

    for path, module in list(model.named_modules(remove_duplicate=False)):
        if path and module in layers:
            model.set_submodule(path, layers[module])
        _disable_fused_path(module)
    return layers.get(model, model)  # type: ignore[return-value]


def _disable_fused_path(module: nn.Module) -> None:
    """PyTorch's encoder has an inference kernel that reads its layers' weights directly."""
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False


@torch.library.custom_op("gemmd::resident_linear", mutates_args=())
def _resident_linear(
    x: Tensor, weights: int, out_features: int, bias: Tensor | None, transpose: bool
) -> Tensor:
    found = _Weights.by_number.get(weights)
    if found is None:
        raise RuntimeError("the weights of this RemoteLinear were deleted with the layer")
    array = found.array
    return apply_linear(
        cast("gemmd.Client", array._owner), x, array.T if transpose else array.conj(), bias
    )


@_resident_linear.register_fake
def _(x: Tensor, weights: int, out_features: int, bias: Tensor | None, transpose: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], out_features)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.weights, _, bias, ctx.transpose = inputs
    ctx.in_features = x.shape[-1]
    ctx.save_for_backward(bias)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_x = None
    if ctx.needs_input_grad[0]:
        grad_x = _resident_linear(grad, ctx.weights, ctx.in_features, None, not ctx.transpose)
    return grad_x, None, None, bias_gradient(ctx.saved_tensors[0], grad), None


_resident_linear.register_autograd(_backward, setup_context=_save)
