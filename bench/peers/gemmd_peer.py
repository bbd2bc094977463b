"""gemmd's own Python client, measured by the same code as the services that it is compared with."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

import gemmd
from peer import Client

_WEIGHTS = "weights"
_TIMEOUT_SECONDS = 30


def _as_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)


def _as_torch(array: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)


class _Client:
    def __init__(self, gpu: gemmd.Client) -> None:
        self._gpu = gpu
        self._weights = gpu.get(_WEIGHTS)

    def multiply(self, a: torch.Tensor, b: torch.Tensor | None) -> torch.Tensor:
        return _as_torch(self._gpu.matmul(_as_numpy(a), self._right(b)))

    def start(self, a: torch.Tensor, b: torch.Tensor | None) -> Callable[[], torch.Tensor]:
        future = self._gpu.futures.matmul(_as_numpy(a), self._right(b))
        return lambda: _as_torch(future.result())

    def _right(self, b: torch.Tensor | None) -> NDArray[Any] | gemmd.RemoteArray:
        return self._weights if b is None else _as_numpy(b)


@dataclasses.dataclass(frozen=True)
class GemmdPeer:
    """See `peer.Peer`. The server at `address` is already running."""

    address: str
    name = "gemmd"
    crosses_tcp = True

    @contextlib.contextmanager
    def serve(self, folder: Path, clients: int, weights: torch.Tensor) -> Iterator[None]:
        """See `peer.Peer`."""
        with gemmd.connect(self.address, timeout=_TIMEOUT_SECONDS, progress=False) as gpu:
            gpu.put(_as_numpy(weights), name=_WEIGHTS)
        (folder / "ready").touch()
        yield

    @contextlib.contextmanager
    def connect(self, folder: Path, clients: int, index: int) -> Iterator[Client]:
        """See `peer.Peer`."""
        while not (folder / "ready").exists():
            time.sleep(0.05)
        with gemmd.connect(self.address, timeout=_TIMEOUT_SECONDS, progress=False) as gpu:
            yield _Client(gpu)
