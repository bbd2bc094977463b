"""What a client holds for one server instance: channels, threads and buffers."""

import atexit
import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import grpc
from google.protobuf.duration_pb2 import Duration

from gemmd._endpoint import Endpoint, new_request_id
from gemmd._errors import DeadlineExceededError, ResourceExhaustedError, make_error
from gemmd._leases import Leases
from gemmd._stream import Outcome, Stream
from gemmd._transfer import Transfers
from gemmd.v1 import buffer_pb2, matrix_pb2, service_pb2

_T = TypeVar("_T")
_Arguments = TypeVarTuple("_Arguments")
_IDS_PER_RENEWAL = 1000
_DOWNLOADING_FUTURES = 2
_TEMPORARY_LEASE_SECONDS = 30


class Connection:
    """Thread-safe. It stays open until `close`, or until the interpreter exits."""

    def __init__(self, address: str, connect_timeout: float, lease: float, progress: bool) -> None:
        self.endpoint = Endpoint(address)
        try:
            self.limits = _first_contact(self.endpoint, connect_timeout).limits
        except BaseException:
            self.endpoint.close()
            raise
        self._lease = lease
        self._temporary_lease = min(lease, _TEMPORARY_LEASE_SECONDS)
        self.leases = Leases(
            self.endpoint,
            self._temporary_lease,
            min(_IDS_PER_RENEWAL, self.limits.max_list_entries),
        )
        self.transfers = Transfers(self.endpoint, self.limits.max_message_bytes, progress)
        # Finishes the futures whose results need a download, so that the stream keeps moving.
        self.finishers = concurrent.futures.ThreadPoolExecutor(_DOWNLOADING_FUTURES, "gemmd-finish")
        self._lock = threading.Lock()
        self._stream: Stream | None = None
        self._closing = threading.Lock()
        atexit.register(self.close)

    def set_lease(self, lease: Duration, temporary: bool) -> None:
        """A temporary buffer serves one call, so it need not outlive a dead client for long."""
        lease.FromNanoseconds(int((self._temporary_lease if temporary else self._lease) * 1e9))

    def create_buffer(
        self,
        request: buffer_pb2.CreateBufferRequest,
        timeout: float | None,
        temporary: bool = False,
    ) -> buffer_pb2.CreateBufferResponse:
        """The caller gives the new buffer to a `Buffer`."""
        self.set_lease(request.lease, temporary)
        request.options.request_id = new_request_id()
        return self.allocating(
            self.endpoint.call, request, buffer_pb2.CreateBufferResponse, timeout
        )

    def allocating(self, call: Callable[[*_Arguments], _T], *arguments: *_Arguments) -> _T:
        """Makes a call that may need the memory of arrays that were only just dropped."""
        try:
            return call(*arguments)
        except ResourceExhaustedError as error:
            if error.reason != "OUT_OF_MEMORY":
                raise
        self.leases.flush()
        return call(*arguments)

    def submit(
        self, program: bytes, timeout: float | None, done: Callable[[Outcome], None]
    ) -> None:
        """As `Stream.submit`, on a new stream if the last one has ended."""
        self.endpoint.check_usable()
        stream = self._stream
        if stream and stream.submit(program, timeout, done):
            return
        with self._lock:
            if self._stream is None or self._stream is stream:
                self._stream = Stream(self.endpoint, self.limits.max_message_bytes)
            stream = self._stream
        if not stream.submit(program, timeout, done):
            message = f"gemmd at {self.endpoint.address} is unavailable"
            done(make_error(grpc.StatusCode.UNAVAILABLE, message))

    def close(self) -> None:
        """Waits for the futures, deletes the unnamed buffers and disconnects."""
        if self.endpoint.inherited:
            return
        with self._closing:
            if self._stream:
                self._stream.close()
            self.finishers.shutdown()
            self.transfers.close()
            self.leases.close()
            self.endpoint.close()
        atexit.unregister(self.close)


class Buffer:
    """A buffer on the server. An unnamed one lives as long as this object."""

    def __init__(self, connection: Connection, buffer_id: str, name: str = "") -> None:
        self.id = buffer_id
        self.name = name
        self._leases = connection.leases
        if not name:
            self._leases.hold(buffer_id)

    def __del__(self) -> None:
        self._leases.release(self.id)

    def refer(self, reference: matrix_pb2.BufferRef) -> None:
        """A named buffer goes by its name, and so stands for whatever was published last."""
        if self.name:
            reference.name = self.name
        else:
            reference.id = self.id

    def mark_published(self, name: str) -> None:
        self.name = name
        self._leases.disown(self.id)


def _first_contact(endpoint: Endpoint, timeout: float) -> service_pb2.GetServerInfoResponse:
    request = service_pb2.GetServerInfoRequest()
    try:
        return endpoint.call(request, service_pb2.GetServerInfoResponse, timeout)
    except DeadlineExceededError:
        message = f"gemmd at {endpoint.address} did not answer within {timeout:g} s"
        raise make_error(grpc.StatusCode.UNAVAILABLE, message) from None
