"""What the peers share: the interface that they are measured through, and the arithmetic."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

import torch


class Client(Protocol):
    """A connection to a peer. With `b` left out, a product uses the resident weights."""

    def multiply(self, a: torch.Tensor, b: torch.Tensor | None) -> torch.Tensor:
        """Returns the product."""

    def start(self, a: torch.Tensor, b: torch.Tensor | None) -> Callable[[], torch.Tensor]:
        """Starts the product, and returns a function that awaits it."""


class Peer(Protocol):
    """A service. Its server and its clients each have a process, and meet through `folder`."""

    @property
    def name(self) -> str:
        """What the results are filed under."""

    @property
    def crosses_tcp(self) -> bool:
        """Whether tensors go through TCP sockets, as between hosts, and not shared memory."""

    def serve(
        self, folder: Path, clients: int, weights: torch.Tensor
    ) -> AbstractContextManager[None]:
        """Serves until the context ends, which is after every client is done."""

    def connect(self, folder: Path, clients: int, index: int) -> AbstractContextManager[Client]:
        """Connects client `index`."""


class Device:
    """Multiplies host tensors on the GPU if there is one, else on the CPU."""

    def __init__(self, weights: torch.Tensor) -> None:
        self._on_gpu = torch.cuda.is_available()
        self._name = "cuda" if self._on_gpu else "cpu"
        self._weights = weights.to(self._name)

    def multiply(self, a: torch.Tensor, b: torch.Tensor | None) -> torch.Tensor:
        """Returns `a @ b`, or `a @ weights`, on the host."""
        right = self._weights if b is None else b.to(self._name, non_blocking=True)
        # A non-blocking copy lands in PyTorch's cache of pinned memory.
        product = (a.to(self._name, non_blocking=True) @ right).to("cpu", non_blocking=True)
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()
        return product
