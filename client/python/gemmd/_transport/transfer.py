"""Moves bytes to and from buffers, in parallel chunks."""

import collections
import concurrent.futures
import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmd._transport.endpoint import (
    BULK_CHANNELS,
    CONTROL_CHANNEL,
    Endpoint,
    new_request_id,
)
from gemmd._transport.framing import WIDEST_ELEMENT, Part, frame
from gemmd._transport.messages import field_header
from gemmd._transport.workers import Workers
from gemmd.v1 import buffer_pb2, call_pb2, matrix_pb2

_CHUNK_BYTES = 2 << 20
# Threads take turns at the GIL several times in a call, which costs as much as copying a megabyte.
# So chunks grow up to this size, once there is one for every channel.
_LARGEST_CHUNK_BYTES = 4 << 20
_CONTROL_CHUNK_BYTES = 64 << 10
_PROGRESS_DELAY_SECONDS = 0.5


def chunk_bytes(max_message_bytes: int) -> int:
    """The least size of a chunk, and of the largest matrix that protobuf is given to carry."""
    return min(_CHUNK_BYTES, max_message_bytes // 4)


class Transfers:
    """The threads that carry chunks. Thread-safe."""

    def __init__(self, endpoint: Endpoint, max_message_bytes: int, progress: bool) -> None:
        self._endpoint = endpoint
        self._least_chunk = chunk_bytes(max_message_bytes)
        self._largest_chunk = min(_LARGEST_CHUNK_BYTES, max_message_bytes // 4)
        self._progress = progress
        self._pool = Workers(len(BULK_CHANNELS), "gemmd-transfer")

    def upload(
        self, data: NDArray[Any], buffer_id: str, offset: int, timeout: float | None
    ) -> None:
        """Writes the elements in row-major order, whatever their strides."""

        def write(start: int, size: int, channel: int) -> None:
            request = buffer_pb2.WriteBufferRequest(
                buffer=matrix_pb2.BufferRef(id=buffer_id, offset=offset + start),
                options=call_pb2.CallOptions(request_id=new_request_id()),
            )
            head = request.SerializeToString() + field_header(request.DATA_FIELD_NUMBER, size)
            message = frame([head, Part(data, start, size)])
            self._endpoint.call_in_bulk("WriteBuffer", message, timeout, channel)

        self._for_each_chunk(data.nbytes, write, "upload")

    def download(
        self, buffer_id: str, offset: int, nbytes: int, timeout: float | None
    ) -> NDArray[np.uint8]:
        data = np.empty(nbytes, np.uint8)

        def read(start: int, size: int, channel: int) -> None:
            request = buffer_pb2.ReadBufferRequest(
                buffer=matrix_pb2.BufferRef(id=buffer_id, offset=offset + start), bytes=size
            )
            reply = self._endpoint.call_in_bulk(
                "ReadBuffer", request.SerializeToString(), timeout, channel
            )
            header = field_header(buffer_pb2.ReadBufferResponse.DATA_FIELD_NUMBER, size)
            if not reply.startswith(header):  # Protobuf allows fields in any order.
                reply, header = buffer_pb2.ReadBufferResponse.FromString(reply).data, b""
            data[start : start + size] = np.frombuffer(reply, np.uint8, size, len(header))

        self._for_each_chunk(nbytes, read, "download")
        return data

    def close(self) -> None:
        self._pool.close()

    def _for_each_chunk(self, size: int, move: Callable[[int, int, int], None], verb: str) -> None:
        """Calls `move(start, size, channel)`. None is in flight once this returns or raises."""
        step = min(max(size // len(BULK_CHANNELS), self._least_chunk), self._largest_chunk)
        step -= step % WIDEST_ELEMENT
        if size <= step:
            if size:
                move(0, size, BULK_CHANNELS[0] if size > _CONTROL_CHUNK_BYTES else CONTROL_CHANNEL)
            return
        self._endpoint.check_usable()
        # No other variable holds a future. With its exception that would form a cycle, and keep the
        # callers' arrays on the server until the next garbage collection.
        moves: collections.deque[concurrent.futures.Future[None]] = collections.deque()
        starts = range(0, size, step)
        try:
            for start, channel in zip(starts, itertools.cycle(BULK_CHANNELS)):
                chunk = functools.partial(move, start, min(step, size - start), channel)
                moves.append(self._pool.submit(chunk))
            with self._progress_bar(verb, size) as advance:
                for start in starts:
                    moves[0].result()
                    moves.popleft()
                    advance(min(step, size - start))
        except BaseException:
            concurrent.futures.wait([future for future in moves if not future.cancel()])
            moves.clear()
            raise

    @contextlib.contextmanager
    def _progress_bar(self, verb: str, total: int) -> Iterator[Callable[[int], object]]:
        if not (self._progress and sys.stderr and sys.stderr.isatty()):
            yield lambda _: None
            return
        from tqdm import tqdm  # noqa: PLC0415 - slow to import, and only terminals need it.

        with tqdm(
            desc=f"gemmd {verb}",
            total=total,
            unit="B",
            unit_scale=True,
            leave=False,
            delay=_PROGRESS_DELAY_SECONDS,
        ) as bar:
            yield bar.update
