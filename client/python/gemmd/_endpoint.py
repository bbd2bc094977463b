"""The gRPC connections to one server instance, and which calls are tried again."""

import math
import os
import random
import threading
import time
from collections.abc import Iterator
from typing import TypeVar

import grpc
from google.protobuf.message import Message

from gemmd._errors import NotFoundError, from_rpc_error, reason_of

CONTROL_CHANNEL = 0
BULK_CHANNELS = range(1, 9)

_Response = TypeVar("_Response", bound=Message)
_SERVICE = "/gemmd.v1.GemmService/"
_RETRY_PAUSES = (0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64)

_CHANNEL_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # Without this, channels to one address share a connection.
    ("grpc.use_local_subchannel_pool", 1),
    # gRPC's own retries keep a copy of every message; `Endpoint.call_raw` has it anyway.
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.min_reconnect_backoff_ms", 5000),  # Despite its name: the time allowed to connect.
    ("grpc.keepalive_time_ms", 15000),
    ("grpc.keepalive_timeout_ms", 10000),
    ("grpc.http2.max_pings_without_data", 0),
    # These let a chunk leave in one write and arrive in few reads.
    ("grpc.http2.max_frame_size", 4 << 20),
    ("grpc.http2.lookahead_bytes", 8 << 20),
    ("grpc.http2.write_buffer_size", 4 << 20),
    ("grpc.experimental.tcp_read_chunk_size", 1 << 20),
    ("grpc.experimental.tcp_max_read_chunk_size", 4 << 20),
)


class _Channel:
    def __init__(self, address: str) -> None:
        self.grpc = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._methods: dict[str, grpc.UnaryUnaryMultiCallable[bytes, bytes]] = {}

    def method(self, name: str) -> "grpc.UnaryUnaryMultiCallable[bytes, bytes]":
        if name not in self._methods:
            self._methods[name] = self.grpc.unary_unary(_SERVICE + name)
        return self._methods[name]


class Endpoint:
    """One channel carries calls, and others carry chunks, so that those never delay a call.

    Thread-safe. A channel connects when it is first used.
    """

    def __init__(self, address: str) -> None:
        self.address = address
        self._pid = os.getpid()
        self._closed = False
        self._lock = threading.Lock()
        self._channels: dict[int, _Channel] = {}

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that connected."""
        return os.getpid() != self._pid

    def check_usable(self) -> None:
        if self._closed:
            raise RuntimeError(f"the connection to {self.address} is closed")
        if self.inherited:
            raise RuntimeError("a gemmd client does not survive fork(); connect in each process")

    def call(
        self, request: Message, response_type: type[_Response], timeout: float | None
    ) -> _Response:
        """Calls the RPC that takes `request`."""
        method = type(request).__name__.removesuffix("Request")
        return response_type.FromString(self.call_raw(method, request.SerializeToString(), timeout))

    def call_raw(
        self, method: str, request: bytes, timeout: float | None, channel: int = CONTROL_CHANNEL
    ) -> bytes:
        """Calls `method`, again for a while if the server is unavailable or overloaded.

        A request that writes or creates buffers must have a request id. `DeleteBuffer` cannot
        have one, and is tried once: a repeat could delete a newer buffer of the same name.
        """
        call = self._channel(channel).method(method)
        deadline = None if timeout is None else time.monotonic() + timeout
        pauses = iter(() if method == "DeleteBuffer" else _RETRY_PAUSES)
        while True:
            try:
                return call(request, timeout)
            except grpc.RpcError as failure:
                pause = next(pauses, math.inf) * random.uniform(0.8, 1.2)
                left = math.inf if deadline is None else deadline - time.monotonic()
                # An exception in a local variable would form a cycle with its traceback, and keep
                # the callers' arrays on the server until the next garbage collection.
                if 2 * pause >= left or not _is_transient(failure):
                    raise from_rpc_error(failure, self.address) from None
            time.sleep(pause)
            timeout = None if deadline is None else deadline - time.monotonic()

    def call_in_bulk(
        self, method: str, request: bytes, timeout: float | None, channel: int
    ) -> bytes:
        """Like `call_raw`, for a channel that a load balancer may have sent to another replica."""
        try:
            return self.call_raw(method, request, timeout, channel)
        except NotFoundError as error:
            if error.reason != "WRONG_INSTANCE" or channel == CONTROL_CHANNEL:
                raise
        with self._lock:
            self._channels.pop(channel, None)  # It closes after its last call, and is dialed anew.
        return self.call_raw(method, request, timeout)

    def execute_stream(self, requests: Iterator[bytes]) -> Iterator[bytes]:
        call: grpc.StreamStreamMultiCallable[bytes, bytes]
        call = self._channel(CONTROL_CHANNEL).grpc.stream_stream(_SERVICE + "ExecuteStream")
        return call(requests)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._channels:
                self._channels.popitem()[1].grpc.close()

    def _channel(self, index: int) -> _Channel:
        self.check_usable()
        channel = self._channels.get(index)
        if channel is None:
            with self._lock:
                self.check_usable()
                if index not in self._channels:
                    self._channels[index] = _Channel(self.address)
                channel = self._channels[index]
        return channel


def new_request_id() -> str:
    return os.urandom(16).hex()


def field_header(number: int, size: int) -> bytes:
    """What precedes the `size` bytes of a length-delimited protobuf field, numbered below 16.

    Framing a payload by hand saves the two copies that protobuf would make of it.
    """
    header = bytearray((number << 3 | 2,))
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    header.append(size)
    return bytes(header)


def _is_transient(failure: grpc.RpcError) -> bool:
    if failure.code() == grpc.StatusCode.ABORTED:
        return reason_of(failure) == "REPEATED_REQUEST"
    return failure.code() == grpc.StatusCode.UNAVAILABLE or reason_of(failure) == "OVERLOADED"
