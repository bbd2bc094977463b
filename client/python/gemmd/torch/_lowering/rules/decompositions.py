"""Ops written as other ops, where PyTorch has no reference that would do."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.nn import functional

from gemmd.torch._lowering.rules.table import aten

_PADDING_MASK = 1  # It is sequences x keys.
# PyTorch's decompositions of these do not always give what the ops themselves do.
_UNFAITHFUL = (aten.linspace, aten.multi_margin_loss, aten.multilabel_margin_loss_forward)


def decomposition_of(operator: Any) -> Callable[..., Any] | None:
    if operator.overloadpacket in _UNFAITHFUL:
        return None
    return _OWN.get(operator) or decomposition_table.get(operator)


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    epsilon: float,
) -> tuple[Tensor, ...]:
    """For inference. All but two steps are on weights, and are done once."""
    wide = torch.promote_types(x.dtype, torch.float32)
    factor = torch.rsqrt(variance.to(wide) + epsilon) * (1 if weight is None else weight)
    offset = (0 if bias is None else bias) - mean * factor
    by_channel = (-1, *[1] * (x.dim() - 2))
    y = x * factor.view(by_channel) + offset.view(by_channel)
    return y.to(x.dtype), x.new_empty(0), x.new_empty(0)


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """What `nn.MultiheadAttention` runs in inference. Its mask is not zero for hidden keys."""
    parts = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    q, k, v = (functional.linear(*one).unflatten(2, (heads, -1)).transpose(1, 2) for one in parts)
    seen = None
    if mask is not None:
        seen = (mask[:, None, None] if mask_type == _PADDING_MASK else mask) == 0
    mixed = functional.scaled_dot_product_attention(q, k, v, seen)
    y = functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return y, None
    scores = q @ k.mT / math.sqrt(width // heads)
    weights = (scores if seen is None else scores.where(seen, -math.inf)).softmax(-1)
    return y, weights.mean(1) if average_weights else weights


def _encoder_layer(x: Tensor, *arguments: Any) -> Tensor:
    """What `nn.TransformerEncoderLayer` runs in inference."""
    attention, (gelu, norm_first, epsilon) = arguments[:6], arguments[6:9]
    norms, first, second = (arguments[9:11], arguments[11:13]), arguments[13:15], arguments[15:17]
    mask, mask_type = (*arguments[17:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        given: list[Any] = [x, x, x, *attention, mask, False, False, mask_type]
        return _multi_head_attention(*given)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *first)
        return functional.linear(functional.gelu(hidden) if gelu else hidden.relu(), *second)

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        settings = x.shape[-1:], weight, bias, epsilon
        if norm_first:
            x = x + block(functional.layer_norm(x, *settings))
        else:
            x = functional.layer_norm(x + block(x), *settings)
    return x


_OWN: dict[object, Callable[..., Any]] = {
    aten._native_batch_norm_legit_no_training.default: _batch_norm,
    aten._native_multi_head_attention.default: _multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
