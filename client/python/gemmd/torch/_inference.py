"""Results that have no gradient, and say so instead of leaving it out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

MESSAGE = (
    "gemmd.torch.backend and gemmd.torch.load are for inference only; call the model under "
    "torch.no_grad(), or use gemmd.torch.offload to train"
)


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        return tuple(one.detach() for one in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise RuntimeError(MESSAGE)


def needing_gradients(arguments: Sequence[Any]) -> list[Tensor]:
    if not torch.is_grad_enabled():
        return []
    return [one for one in arguments if isinstance(one, Tensor) and one.requires_grad]


def refuse_backward(results: list[Any], positions: Sequence[int], sources: list[Tensor]) -> None:
    """Makes a backward pass through the results at those positions raise an error."""
    if positions and sources:
        chosen = [results[index] for index in positions]
        guarded = _WithoutGradient.apply(chosen, *sources)  # type: ignore[no-untyped-call]
        for index, result in zip(positions, guarded, strict=True):
            results[index] = result
