"""The gRPC connections to one address."""

import dataclasses
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from gemmd import _reasons
from gemmd._errors import Error, NotFoundError, UnauthenticatedError, from_rpc_error
from gemmd._transport import cancellation, proxies, releases
from gemmd._transport.addresses import Target
from gemmd._transport.credentials import Credentials, Metadata
from gemmd._transport.retries import Retries, is_transient
from gemmd.v1 import service_pb2

CONTROL_CHANNEL = 0
BULK_CHANNELS = range(1, 9)

_Response = TypeVar("_Response", bound=Message)
_SERVICE = "/gemmd.v1.GemmService/"
# A silent server is pinged after the first, and given up when the second has passed too.
_KEEPALIVE_MS = (15_000, 10_000)
_FORK_CHECK_SECONDS = 1.0
_READY = grpc.ChannelConnectivity.READY.value[0]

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
    ("grpc.http2.max_pings_without_data", 0),
    # These let a chunk leave in one write and arrive in few reads.
    ("grpc.http2.max_frame_size", 4 << 20),
    ("grpc.http2.lookahead_bytes", 8 << 20),
    ("grpc.http2.write_buffer_size", 4 << 20),
    ("grpc.experimental.tcp_read_chunk_size", 1 << 20),
    ("grpc.experimental.tcp_max_read_chunk_size", 4 << 20),
)


@dataclasses.dataclass(slots=True)
class _Peer:
    """The server at the other end of one TCP connection."""

    old: bool | None = None  # Whether its release is 0.1.0, once it has said.


class _Channel:
    def __init__(self, target: Target, credentials: Credentials, proxy: str) -> None:
        options: list[tuple[str, int | str]] = [
            *_CHANNEL_OPTIONS,
            ("grpc.keepalive_time_ms", _KEEPALIVE_MS[0]),
            ("grpc.keepalive_timeout_ms", _KEEPALIVE_MS[1]),
            ("grpc.http2.ping_timeout_ms", _KEEPALIVE_MS[1]),  # Some releases heed only this.
            ("grpc.http_proxy", proxy) if proxy else ("grpc.enable_http_proxy", 0),
        ]
        # This is also the name that the server's certificate must have.
        if authority := credentials.server_name or target.authority:
            options.append(("grpc.default_authority", authority))
        if credentials.channel:
            self.grpc = grpc.secure_channel(target.address, credentials.channel, options)
        else:
            self.grpc = grpc.insecure_channel(target.address, options)
        self._methods: dict[str, grpc.UnaryUnaryMultiCallable[bytes, bytes]] = {}
        self._peer = _Peer()
        # gRPC's public way to a channel's state is a thread that polls it, and so hears too late.
        self._core: Any = getattr(self.grpc, "_channel", None)

    def peer(self) -> _Peer:
        """Whom a call would reach now. Every call must ask, since any may be what reconnects.

        gRPC reconnects in silence, perhaps to a server that has been rolled back.
        """
        if self._core and self._core.check_connectivity_state(False) != _READY:
            self._peer = _Peer()
        return self._peer

    def method(self, name: str) -> "grpc.UnaryUnaryMultiCallable[bytes, bytes]":
        if name not in self._methods:
            self._methods[name] = self.grpc.unary_unary(_SERVICE + name)
        return self._methods[name]


class Endpoint:
    """One channel carries calls, and others carry chunks, so that those never delay a call.

    Thread-safe. A channel connects when it is first used.
    """

    def __init__(self, target: Target, credentials: Credentials) -> None:
        self.address = target.address
        self.authority = target.authority or target.address
        self.name = f"{target.authority} ({target.address})" if target.authority else target.address
        self.credentials = credentials
        self._target = target
        self._proxy = proxies.proxy_for(target)
        if self._proxy:
            self.name += " " + proxies.describe(self._proxy)
        self._pid = os.getpid()
        self._closed = False
        self._dials = 0
        self._lock = threading.Lock()
        self._channels: dict[int, _Channel] = {}

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that connected."""
        return os.getpid() != self._pid

    def check_usable(self) -> None:
        if self._closed:
            raise RuntimeError(f"the connection to {self.name} is closed")
        if self.inherited:
            raise RuntimeError("a gemmd client does not survive fork(); connect in each process")

    def check_grpc_survived_fork(self) -> None:
        """Some builds of gRPC lose their threads in a fork, and then never end a call."""
        call = self._channel(CONTROL_CHANNEL).method("GetServerInfo")
        try:
            call.future(b"", 0.01, self.credentials.metadata).exception(_FORK_CHECK_SECONDS)
        except grpc.FutureTimeoutError:
            self._channels.clear()  # Closing one would hang too.
            raise RuntimeError(
                "this build of grpcio does not work after fork() in a process that has used it; "
                'start the process with "spawn", as in multiprocessing.get_context("spawn")'
            ) from None

    def identity(self) -> object:
        """Changes when new calls get another token or certificate."""
        return self.credentials.metadata, self._dials

    def is_old(self, timeout: float | None) -> bool:
        """Whether the server's release is 0.1.0. It is asked once on each connection."""
        peer = self._channel(CONTROL_CHANNEL).peer()
        if peer.old is None:
            question = service_pb2.GetServerInfoRequest()
            try:
                info = self.call_once(question, service_pb2.GetServerInfoResponse, timeout)
            except Error as error:
                error._lost = False  # The call that is waiting for this answer has not been sent.
                raise
            peer.old = releases.is_old(info.version)
        return peer.old

    def call(
        self, request: Message, response_type: type[_Response], timeout: float | None
    ) -> _Response:
        """Calls the RPC that takes `request`, as `call_raw` does."""
        reply = self.call_raw(_method_of(request), request.SerializeToString(), timeout)
        return response_type.FromString(reply)

    def call_once(
        self, request: Message, response_type: type[_Response], timeout: float | None
    ) -> _Response:
        reply = self.call_raw_once(_method_of(request), request.SerializeToString(), timeout)
        return response_type.FromString(reply)

    def call_raw_once(
        self, method: str, request: bytes, timeout: float | None, channel: int = CONTROL_CHANNEL
    ) -> bytes:
        way = self._channel(channel)
        if way.peer().old is not False and method in releases.REQUEST_TYPES:
            started = time.monotonic()
            if self.is_old(timeout) and (novelty := releases.novelty_in(method, request)):
                raise releases.too_old(novelty, self.name)
            timeout = timeout and max(timeout - (time.monotonic() - started), 1e-9)
        call, metadata = way.method(method), self.credentials.metadata
        try:
            if scope := cancellation.current():
                return scope.wait_for(functools.partial(call.future, request, timeout, metadata))
            return call(request, timeout, metadata)
        except grpc.RpcError as failure:
            errors = [from_rpc_error(failure, self.name)]
        if isinstance(errors[0], UnauthenticatedError) and self.credentials.has_token_after(
            metadata
        ):
            return self.call_raw_once(method, request, timeout, channel)
        # Raised here, it does not drag along gRPC's exception, which cannot be pickled. In a local
        # variable it would form a cycle with its traceback, and keep the callers' arrays on the
        # server until the next garbage collection.
        raise errors.pop()

    def call_raw(
        self, method: str, request: bytes, timeout: float | None, channel: int = CONTROL_CHANNEL
    ) -> bytes:
        """Calls `method`, again for a while if the server is unavailable or overloaded.

        A request that writes or creates buffers must have a request id.
        """
        retries = Retries(timeout)
        while True:
            try:
                return self.call_raw_once(method, request, timeout, channel)
            except Error as error:
                if not is_transient(error):
                    raise
                if not retries.allow(error):
                    error._lost, error._retried = False, True
                    raise
            timeout = retries.wait()

    def call_in_bulk(
        self, method: str, request: bytes, timeout: float | None, channel: int
    ) -> bytes:
        """Like `call_raw`, for a channel that a load balancer may have sent to another replica."""
        try:
            return self.call_raw(method, request, timeout, channel)
        except NotFoundError as error:
            if error.reason != _reasons.WRONG_INSTANCE or channel == CONTROL_CHANNEL:
                raise
        with self._lock:
            self._channels.pop(channel, None)  # It closes after its last call, and is dialed anew.
        return self.call_raw(method, request, timeout)

    def execute_stream(
        self, requests: Iterator[bytes], metadata: Metadata
    ) -> "grpc._CallIterator[bytes]":
        call: grpc.StreamStreamMultiCallable[bytes, bytes]
        channel = self._channel(CONTROL_CHANNEL)
        channel.peer()
        call = channel.grpc.stream_stream(_SERVICE + "ExecuteStream")
        return call(requests, metadata=metadata)

    def start(
        self, request: Message, response_type: type[_Response], timeout: float
    ) -> Callable[[], _Response | Error]:
        """Starts a call that is tried once, and returns a function that waits for its outcome."""
        channel = self._channel(CONTROL_CHANNEL)
        call, peer = channel.method(_method_of(request)), channel.peer()
        future = call.future(request.SerializeToString(), timeout, self.credentials.metadata)

        def outcome() -> _Response | Error:
            failure = future.exception()
            if isinstance(failure, grpc.RpcError):
                return from_rpc_error(failure, self.name)
            response = response_type.FromString(future.result())
            if isinstance(response, service_pb2.GetServerInfoResponse):
                peer.old = releases.is_old(response.version)
            return response

        return outcome

    def redial(self) -> None:
        """Later calls get new channels. The old ones close after their last calls."""
        with self._lock:
            self._channels.clear()
            self._dials += 1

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
                    self._channels[index] = _Channel(self._target, self.credentials, self._proxy)
                channel = self._channels[index]
        return channel


def new_request_id() -> str:
    return os.urandom(16).hex()


def _method_of(request: Message) -> str:
    return type(request).__name__.removesuffix("Request")
