"""Moves bytes to and from buffers, in parallel chunks."""

import collections
import concurrent.futures
import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from gemmd._transport.endpoint import (
    BULK_CHANNELS,
    CONTROL_CHANNEL,
    Endpoint,
    new_request_id,
)
from gemmd._transport.messages import field_header
from gemmd._transport.workers import Workers
from gemmd.v1 import buffer_pb2, call_pb2, matrix_pb2

# grpcio copies each message twice while it holds the GIL. At this size the second copy comes
# from the cache, and the cost of a call is still small beside it.
_CHUNK_BYTES = 2 << 20
_CONTROL_CHUNK_BYTES = 64 << 10
_PROGRESS_DELAY_SECONDS = 0.5


def chunk_bytes(max_message_bytes: int) -> int:
    """The size of a chunk, and of the largest matrix that travels in its call's message."""
    return min(_CHUNK_BYTES, max_message_bytes // 4)


class Transfers:
    """The threads that carry chunks. Thread-safe."""

    def __init__(self, endpoint: Endpoint, max_message_bytes: int, progress: bool) -> None:
        self._endpoint = endpoint
        self._chunk_bytes = chunk_bytes(max_message_bytes)
        self._progress = progress
        self._pool = Workers(len(BULK_CHANNELS), "gemmd-transfer")

    def upload(
        self, data: NDArray[np.uint8], buffer_id: str, offset: int, timeout: float | None
    ) -> None:
        def write(start: int, chunk: NDArray[np.uint8], channel: int) -> None:
            request = buffer_pb2.WriteBufferRequest(
                buffer=matrix_pb2.BufferRef(id=buffer_id, offset=offset + start),
                options=call_pb2.CallOptions(request_id=new_request_id()),
            )
            header = field_header(request.DATA_FIELD_NUMBER, chunk.size)
            message = b"".join((request.SerializeToString(), header, chunk.data))
            self._endpoint.call_in_bulk("WriteBuffer", message, timeout, channel)

        self._for_each_chunk(data, write, "upload")

    def download(
        self, buffer_id: str, offset: int, size: int, timeout: float | None
    ) -> NDArray[np.uint8]:
        def read(start: int, chunk: NDArray[np.uint8], channel: int) -> None:
            request = buffer_pb2.ReadBufferRequest(
                buffer=matrix_pb2.BufferRef(id=buffer_id, offset=offset + start), bytes=chunk.size
            )
            reply = self._endpoint.call_in_bulk(
                "ReadBuffer", request.SerializeToString(), timeout, channel
            )
            header = field_header(buffer_pb2.ReadBufferResponse.DATA_FIELD_NUMBER, chunk.size)
            if not reply.startswith(header):  # Protobuf allows fields in any order.
                reply, header = buffer_pb2.ReadBufferResponse.FromString(reply).data, b""
            chunk[:] = np.frombuffer(reply, np.uint8, chunk.size, len(header))

        data = np.empty(size, np.uint8)
        self._for_each_chunk(data, read, "download")
        return data

    def close(self) -> None:
        self._pool.close()

    def _for_each_chunk(
        self,
        data: NDArray[np.uint8],
        move: Callable[[int, NDArray[np.uint8], int], None],
        verb: str,
    ) -> None:
        """Calls `move(start, chunk, channel)`. None is in flight once this returns or raises."""
        step = self._chunk_bytes
        if data.size <= step:
            if data.size:
                move(
                    0,
                    data,
                    BULK_CHANNELS[0] if data.size > _CONTROL_CHUNK_BYTES else CONTROL_CHANNEL,
                )
            return
        self._endpoint.check_usable()
        # No other variable holds a future. With its exception that would form a cycle, and keep the
        # callers' arrays on the server until the next garbage collection.
        moves: collections.deque[concurrent.futures.Future[None]] = collections.deque()
        starts = range(0, data.size, step)
        try:
            for start, channel in zip(starts, itertools.cycle(BULK_CHANNELS)):
                chunk = data[start : start + step]
                moves.append(self._pool.submit(functools.partial(move, start, chunk, channel)))
            with self._progress_bar(verb, data.size) as advance:
                for start in starts:
                    moves[0].result()
                    moves.popleft()
                    advance(min(step, data.size - start))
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
