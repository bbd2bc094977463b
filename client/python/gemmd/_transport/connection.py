"""What a client holds for one replica: channels, threads and buffers."""

import functools
import threading
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from google.protobuf.duration_pb2 import Duration

from gemmd import _reasons
from gemmd._buffer import Buffer
from gemmd._errors import ResourceExhaustedError
from gemmd._transport.cancellation import shielded
from gemmd._transport.endpoint import Endpoint, new_request_id
from gemmd._transport.leases import Leases
from gemmd._transport.prepared import Handles
from gemmd._transport.stream import Stream
from gemmd._transport.submissions import Submission
from gemmd._transport.transfer import Transfers
from gemmd.v1 import buffer_pb2, service_pb2

_T = TypeVar("_T")
_Arguments = TypeVarTuple("_Arguments")
_IDS_PER_RENEWAL = 1000
_TEMPORARY_LEASE_SECONDS = 30


class Connection:
    """Thread-safe."""

    def __init__(
        self, endpoint: Endpoint, limits: service_pb2.Limits, *, lease: float, progress: bool
    ) -> None:
        self.endpoint = endpoint
        self._max_message_bytes = limits.max_message_bytes
        self._lease = lease
        self.leases = Leases(
            endpoint,
            min(lease, _TEMPORARY_LEASE_SECONDS),
            min(_IDS_PER_RENEWAL, limits.max_list_entries),
            limits.max_tenant_resident_bytes,
        )
        self.transfers = Transfers(endpoint, limits.max_message_bytes, progress)
        self.handles = Handles(endpoint)
        self._lock = threading.Lock()
        self._stream: Stream | None = None

    def create_buffer(
        self,
        request: buffer_pb2.CreateBufferRequest,
        timeout: float | None,
        temporary: bool = False,
    ) -> buffer_pb2.CreateBufferResponse:
        """The caller must `adopt` the new buffer."""
        set_lease(request.lease, self._lease, temporary)
        request.options.request_id = new_request_id()
        call = functools.partial(
            self.endpoint.call, request, buffer_pb2.CreateBufferResponse, timeout
        )
        return shielded(self.allocating, call)

    def adopt(self, buffer_id: str) -> Buffer:
        """Keeps a new buffer alive, until the result is collected."""
        return Buffer(buffer_id, keeper=self.leases)

    def allocating(self, call: Callable[[*_Arguments], _T], *arguments: *_Arguments) -> _T:
        """Makes a call that may need the memory of arrays that were only just dropped."""
        try:
            return call(*arguments)
        except ResourceExhaustedError as error:
            if error.reason != _reasons.OUT_OF_MEMORY:
                raise
        self.leases.flush()
        return call(*arguments)

    def submit(self, submission: Submission) -> None:
        """As `Stream.submit`, on a new stream if the last one has ended."""
        self.endpoint.check_usable()
        stream = self._stream
        if stream and stream.submit(submission):
            return
        with self._lock:
            if self._stream is None or self._stream is stream:
                self._stream = Stream(self.endpoint, self._max_message_bytes, submission)
                return
        self.submit(submission)

    def close(self) -> None:
        """Fails the futures that are still here, deletes the unnamed buffers and disconnects."""
        if self._stream:
            self._stream.close()
        self.transfers.close()
        self.leases.close()
        self.endpoint.close()


def set_lease(field: Duration, lease: float, temporary: bool) -> None:
    """A temporary buffer serves one call, so it need not outlive a dead client for long."""
    field.FromNanoseconds(int((min(lease, _TEMPORARY_LEASE_SECONDS) if temporary else lease) * 1e9))
