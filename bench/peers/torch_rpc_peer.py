"""torch.distributed.rpc, on each of TensorPipe's ways to move host tensors."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

import torch
from torch.distributed import rpc

from peer import Client, Device

warnings.filterwarnings("ignore", "You are using a Backend")  # PyTorch, about its own call.

_device: Device  # In the server. Remote functions are found by name, so it cannot be passed in.


def _multiply(a: torch.Tensor, b: torch.Tensor | None) -> torch.Tensor:
    return _device.multiply(a, b)


class _Client:
    def multiply(self, a: torch.Tensor, b: torch.Tensor | None) -> torch.Tensor:
        return cast("torch.Tensor", rpc.rpc_sync("rank0", _multiply, (a, b)))

    def start(self, a: torch.Tensor, b: torch.Tensor | None) -> Callable[[], torch.Tensor]:
        return cast("Callable[[], torch.Tensor]", rpc.rpc_async("rank0", _multiply, (a, b)).wait)


@dataclasses.dataclass(frozen=True)
class TorchRpcPeer:
    """See `peer.Peer`. TensorPipe takes the first transport and channel that the host allows."""

    transports: tuple[str, ...]
    channels: tuple[str, ...]

    @property
    def name(self) -> str:
        """See `peer.Peer`."""
        return f"torch.distributed.rpc ({self.transports[0]}, {self.channels[0]})"

    @property
    def crosses_tcp(self) -> bool:
        """See `peer.Peer`."""
        return self.transports == ("uv",)

    @contextlib.contextmanager
    def serve(self, folder: Path, clients: int, weights: torch.Tensor) -> Iterator[None]:
        """See `peer.Peer`."""
        global _device
        _device = Device(weights)
        with self._joined(folder, clients, rank=0):
            yield

    @contextlib.contextmanager
    def connect(self, folder: Path, clients: int, index: int) -> Iterator[Client]:
        """See `peer.Peer`."""
        with self._joined(folder, clients, rank=index + 1):
            yield _Client()

    @contextlib.contextmanager
    def _joined(self, folder: Path, clients: int, rank: int) -> Iterator[None]:
        os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=(folder / "store").as_uri(),
            _transports=list(self.transports),
            _channels=list(self.channels),
        )
        rpc.init_rpc(f"rank{rank}", rank=rank, world_size=clients + 1, rpc_backend_options=options)
        yield
        rpc.shutdown()


VARIANTS = (
    TorchRpcPeer(("shm", "uv"), ("cma", "basic")),
    TorchRpcPeer(("uv",), ("mpt_uv", "basic")),
    TorchRpcPeer(("uv",), ("basic",)),
)
