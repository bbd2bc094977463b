"""Frozen weights on the server, and the operator that multiplies by them."""

import itertools
import weakref
from typing import Any, Self, cast

import torch
from torch import Tensor

import gemmd
from gemmd._graph import downloads
from gemmd.torch._modes import follow_autocast
from gemmd.torch._operators import apply_linear, bias_gradient
from gemmd.torch._tensors import numpy_type, to_tensor


class Weights:
    """An out_features x in_features array under a number, as an operator cannot take an object.

    Attributes:
        handle: The number as a tensor. To the compiler that is data, so like layers share a graph.
    """

    _numbers = itertools.count()
    by_number: "weakref.WeakValueDictionary[int, Weights]" = weakref.WeakValueDictionary()

    def __init__(self, array: gemmd.RemoteArray) -> None:
        self.array = array
        number = next(self._numbers)
        with torch.inference_mode(False):  # A backward pass could not save it otherwise.
            self.handle = torch.tensor(number, device="cpu")
        self._conversions: weakref.WeakValueDictionary[torch.dtype, Weights]
        self._conversions = weakref.WeakValueDictionary()
        self.by_number[number] = self

    @staticmethod
    def upload(client: gemmd.Client, matrix: Tensor, recipe: gemmd.Recipe | None) -> "Weights":
        return Weights(client.quantize(matrix, recipe, keep=True) if recipe else client.put(matrix))

    @property
    def client(self) -> gemmd.Client:
        return cast("gemmd.Client", self.array._owner)

    def converted(self, dtype: torch.dtype) -> "Weights":
        """In another type, unless they are quantized. Layers that shared them still do."""
        if self.array.quantized or self.array.dtype == numpy_type(dtype):
            return self
        weights = self._conversions.get(dtype)
        if weights is None:
            weights = self._conversions[dtype] = Weights(self.array.astype(numpy_type(dtype)))
        return weights

    def download(self, transposed: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
        values, _ = downloads.download(self.array, self.array.numpy)
        matrix = values.T if transposed else values
        return to_tensor(matrix.astype(numpy_type(dtype), order="C", copy=False), device)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # They are frozen, so copies of a model share them.

    def __reduce__(self) -> tuple[Any, ...]:
        return Weights, (self.array,)


@torch.library.custom_op("gemmd::resident_linear", mutates_args=())
def resident_linear(
    x: Tensor, handle: Tensor, out_features: int, bias: Tensor | None, transpose: bool
) -> Tensor:
    weights = Weights.by_number.get(int(handle))
    if weights is None:
        raise RuntimeError("the weights of this RemoteLinear were deleted with the layer")
    array = weights.array
    return apply_linear(weights.client, x, array.T if transpose else array.conj(), bias)


@resident_linear.register_fake
def _(x: Tensor, handle: Tensor, out_features: int, bias: Tensor | None, transpose: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], out_features)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, handle, _, bias, ctx.transpose = inputs
    ctx.in_features = x.shape[-1]
    ctx.save_for_backward(handle, bias)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    handle, bias = ctx.saved_tensors
    grad_x = None
    if ctx.needs_input_grad[0]:
        grad_x = resident_linear(grad, handle, ctx.in_features, None, not ctx.transpose)
    return grad_x, None, None, bias_gradient(bias, grad), None


resident_linear.register_autograd(_backward, setup_context=_save)
follow_autocast("resident_linear")
