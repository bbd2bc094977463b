"""The `torch.ops.gemmd` operators whose operands are all in this process."""

from typing import Any

import torch
from torch import Tensor

import gemmd
from gemmd._graph.host import as_numpy
from gemmd.torch._modes import follow_autocast, refuse_forward_mode
from gemmd.torch._tensors import as_rows, current_client, numpy_type, to_tensor

_Gradients = tuple[Tensor | None, ...]


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`torch.matmul` on the server."""
    return torch.ops.gemmd.matmul(a, b)  # type: ignore[no-any-return]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear` on the server. The weight is sent each time; see `offload`."""
    return torch.ops.gemmd.linear(x, weight, bias)  # type: ignore[no-any-return]


def scaled_matmul(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`(a * scale_a) @ (b * scale_b) + bias`, for matrices of FP8 or int8.

    Args:
        a: m x k.
        b: k x n.
        scale_a: float32: one element, or m x 1.
        scale_b: float32: one element, or 1 x n.
        bias: n elements.
        out_dtype: float32, float16 or bfloat16.
    """
    return torch.ops.gemmd.scaled_matmul(a, b, scale_a, scale_b, bias, out_dtype)  # type: ignore[no-any-return]


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """The RMS norm of `x + residual` along the last axis, times `weight`; and that sum."""
    return torch.ops.gemmd.add_rms_norm(x, residual, weight, eps)  # type: ignore[no-any-return]


def add_rms_norm_(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> None:
    """`add_rms_norm` in place: `x` becomes the norm, and `residual` the sum."""
    # PyTorch gives no autograd formula to an operator that writes its arguments.
    if torch.is_grad_enabled() and any(t.requires_grad for t in (x, residual, weight)):
        normalized, total = add_rms_norm(x, residual, weight, eps)
        x.copy_(normalized)
        residual.copy_(total)
    else:
        torch.ops.gemmd.add_rms_norm_(x, residual, weight, eps)


def _save_tensors(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*(x for x in inputs if x is None or isinstance(x, Tensor)))


@torch.library.custom_op("gemmd::matmul", mutates_args=())
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    refuse_forward_mode()
    dtype = numpy_type(torch.promote_types(a.dtype, b.dtype))
    return to_tensor(current_client().matmul(a, b, out_dtype=dtype), a.device)


@_matmul.register_fake
def _(a: Tensor, b: Tensor) -> Tensor:
    dtype = torch.promote_types(a.dtype, b.dtype)
    return torch.matmul(a.to(dtype), b.to(dtype)).contiguous()


def _matmul_backward(ctx: Any, grad: Tensor) -> _Gradients:
    a, b = ctx.saved_tensors
    left, right = a, b
    if b.dim() == 1:
        right, grad = b.unsqueeze(-1), grad.unsqueeze(-1)
    if a.dim() == 1:
        left, grad = a.unsqueeze(0), grad.unsqueeze(-2)
    grad_a = grad_b = None
    if ctx.needs_input_grad[0]:
        grad_a = _gradient_of(a, matmul(grad, right.mH).sum_to_size(left.shape))
    if ctx.needs_input_grad[1]:
        grad_b = _gradient_of(b, matmul(left.mH, grad).sum_to_size(right.shape))
    return grad_a, grad_b


def _gradient_of(x: Tensor, gradient: Tensor) -> Tensor:
    return (gradient if x.is_complex() else gradient.real).reshape(x.shape).to(x.dtype)


_matmul.register_autograd(_matmul_backward, setup_context=_save_tensors)
follow_autocast("matmul")


def apply_linear(
    client: gemmd.Client, x: Tensor, right: gemmd.Operand, bias: Tensor | None
) -> Tensor:
    """`x @ right + bias` in the type of `x`, as one product of all its rows."""
    refuse_forward_mode()
    rows = client.gemm(as_rows(x), right, bias=bias, out_dtype=numpy_type(x.dtype))
    return to_tensor(rows.reshape(*x.shape[:-1], rows.shape[-1]), x.device)


@torch.library.custom_op("gemmd::linear", mutates_args=())
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return apply_linear(current_client(), x, weight.t(), bias)


@_linear.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    torch._check(x.shape[-1] == weight.shape[1], lambda: "x and weight differ in their last axis")
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _linear_backward(ctx: Any, grad: Tensor) -> _Gradients:
    x, weight, bias = ctx.saved_tensors
    needs_x, needs_weight = ctx.needs_input_grad[:2]
    return (
        linear(grad, weight.mH) if needs_x else None,
        _gradient_of(weight, matmul(as_rows(grad).t(), as_rows(x).conj()))
        if needs_weight
        else None,
        bias_gradient(bias, grad),
    )


def bias_gradient(bias: Tensor | None, grad: Tensor) -> Tensor | None:
    if bias is None or not bias.requires_grad:
        return None
    return _gradient_of(bias, as_rows(grad).sum(0))


_linear.register_autograd(_linear_backward, setup_context=_save_tensors)
follow_autocast("linear")


@torch.library.custom_op("gemmd::scaled_matmul", mutates_args=())
def _scaled_matmul(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    _check_scaled_operands(a, b, scale_a, scale_b)
    refuse_forward_mode()
    left, right = _with_row_scales(a, scale_a), _with_row_scales(b.t(), scale_b).T
    product = current_client().gemm(left, right, bias=bias, out_dtype=numpy_type(out_dtype))
    return to_tensor(product, a.device)


@_scaled_matmul.register_fake
def _(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    _check_scaled_operands(a, b, scale_a, scale_b)
    return a.new_empty(a.shape[0], b.shape[1], dtype=out_dtype)


def _check_scaled_operands(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> None:
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    for name, scale, shape in (
        ("scale_a", scale_a, (a.shape[0], 1)),
        ("scale_b", scale_b, (1, b.shape[1])),
    ):
        if scale.shape != shape and (scale.numel() != 1 or scale.dim() > 2):
            raise ValueError(f"{name} has shape {scale.shape}; it needs one element or {shape}")


def _with_row_scales(elements: Tensor, scale: Tensor) -> gemmd.Quantized:
    recipe: gemmd.Recipe = "per_tensor" if scale.numel() == 1 else "per_line"
    return gemmd.Quantized(as_numpy(elements), as_numpy(scale.flatten()), recipe)


def _scaled_matmul_backward(ctx: Any, grad: Tensor) -> _Gradients:
    a, b, scale_a, scale_b, bias = ctx.saved_tensors
    needs_a, needs_b, needs_scale_a, needs_scale_b = ctx.needs_input_grad[:4]
    wide_a, wide_b, grad = a.float(), b.float(), grad.float()
    grad_a = grad_b = grad_scale_a = grad_scale_b = None
    if needs_a or needs_scale_a:
        of_values = matmul(grad, (wide_b * scale_b).t())
        grad_a = (of_values * scale_a).to(a.dtype) if needs_a else None
        grad_scale_a = (of_values * wide_a).sum_to_size(scale_a.shape)
    if needs_b or needs_scale_b:
        of_values = matmul((wide_a * scale_a).t(), grad)
        grad_b = (of_values * scale_b).to(b.dtype) if needs_b else None
        grad_scale_b = (of_values * wide_b).sum_to_size(scale_b.shape)
    return grad_a, grad_b, grad_scale_a, grad_scale_b, bias_gradient(bias, grad), None


_scaled_matmul.register_autograd(_scaled_matmul_backward, setup_context=_save_tensors)


@torch.library.custom_op("gemmd::add_rms_norm", mutates_args=())
def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    _check_norm_operands(x, residual)
    refuse_forward_mode()
    normalized, total = current_client().add_rms_norm(
        as_rows(x), as_rows(residual), weight, epsilon=eps
    )
    return to_tensor(normalized.reshape(x.shape), x.device), to_tensor(
        total.reshape(x.shape), x.device
    )


@_add_rms_norm.register_fake
def _(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    _check_norm_operands(x, residual)
    return x.new_empty(x.shape), x.new_empty(x.shape)


def _check_norm_operands(x: Tensor, residual: Tensor) -> None:
    if x.shape != residual.shape:
        raise ValueError(f"residual has shape {residual.shape} but x has {x.shape}")


def _save_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    # Only the sum is kept, because the in-place form overwrites both of its terms.
    _, residual, weight, ctx.eps = inputs
    ctx.residual_dtype = residual.dtype
    ctx.save_for_backward(output[1], weight)


def _add_rms_norm_backward(ctx: Any, grad_normalized: Tensor, grad_total: Tensor) -> _Gradients:
    total, weight = ctx.saved_tensors
    inverse_rms = torch.rsqrt(total.float().square().mean(-1, keepdim=True) + ctx.eps)
    unit = total.float() * inverse_rms
    weighted = grad_normalized.float() * weight.float()
    grad = (weighted - unit * (weighted * unit).mean(-1, keepdim=True)) * inverse_rms + grad_total
    grad_weight = _gradient_of(weight, as_rows(grad_normalized * unit).sum(0))
    return grad.to(total.dtype), grad.to(ctx.residual_dtype), grad_weight, None


_add_rms_norm.register_autograd(_add_rms_norm_backward, setup_context=_save_norm)


@torch.library.custom_op("gemmd::add_rms_norm_", mutates_args=("x", "residual"))
def _add_rms_norm_in_place(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    normalized, total = add_rms_norm(x, residual, weight, eps)
    x.copy_(normalized)
    residual.copy_(total)


@_add_rms_norm_in_place.register_fake
def _(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    _check_norm_operands(x, residual)
