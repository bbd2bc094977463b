"""A grpcio server that calls PyTorch.

A message is the raw bytes of its tensors, which spares this peer the copies that protobuf makes.
"""

import contextlib
import struct
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import torch

from peer import Client, Device

_HEADER = struct.Struct("<4I")  # The shapes of A and B. B has no rows if it is resident.
_OPTIONS = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]
_THREADS = 8

warnings.filterwarnings("ignore", "The given buffer is not writable")


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(torch.uint8).numpy().data


def _request(a: torch.Tensor, b: torch.Tensor | None) -> bytes:
    if b is None:
        return b"".join((_HEADER.pack(*a.shape, 0, 0), _bytes_of(a)))
    return b"".join((_HEADER.pack(*a.shape, *b.shape), _bytes_of(a), _bytes_of(b)))


def _answer(device: Device, request: bytes) -> bytes:
    m, k, b_rows, n = _HEADER.unpack_from(request)
    elements = torch.frombuffer(request, dtype=torch.bfloat16, offset=_HEADER.size)
    b = elements[m * k :].view(b_rows, n) if b_rows else None
    return bytes(_bytes_of(device.multiply(elements[: m * k].view(m, k), b)))


def _product(reply: bytes, rows: int) -> torch.Tensor:
    return torch.frombuffer(reply, dtype=torch.bfloat16).view(rows, -1)


class _Client:
    def __init__(self, channel: grpc.Channel) -> None:
        self._call: grpc.UnaryUnaryMultiCallable[bytes, bytes]
        self._call = channel.unary_unary("/Peer/Multiply")

    def multiply(self, a: torch.Tensor, b: torch.Tensor | None) -> torch.Tensor:
        return _product(self._call(_request(a, b)), len(a))

    def start(self, a: torch.Tensor, b: torch.Tensor | None) -> Callable[[], torch.Tensor]:
        future = self._call.future(_request(a, b))
        return lambda: _product(future.result(), len(a))


class GrpcPeer:
    """See `peer.Peer`."""

    name = "grpcio + PyTorch"
    crosses_tcp = True

    @contextlib.contextmanager
    def serve(self, folder: Path, clients: int, weights: torch.Tensor) -> Iterator[None]:
        """See `peer.Peer`."""
        device = Device(weights)
        multiply: grpc.RpcMethodHandler[bytes, bytes]
        multiply = grpc.unary_unary_rpc_method_handler(lambda request, _: _answer(device, request))
        handler = grpc.method_handlers_generic_handler("Peer", {"Multiply": multiply})
        server = grpc.server(ThreadPoolExecutor(_THREADS), [handler], options=_OPTIONS)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        (folder / "address.part").write_text(f"127.0.0.1:{port}")
        (folder / "address.part").rename(folder / "address")
        yield
        server.stop(grace=None).wait()

    @contextlib.contextmanager
    def connect(self, folder: Path, clients: int, index: int) -> Iterator[Client]:
        """See `peer.Peer`."""
        while not (folder / "address").exists():
            time.sleep(0.05)
        with grpc.insecure_channel((folder / "address").read_text(), _OPTIONS) as channel:
            yield _Client(channel)
