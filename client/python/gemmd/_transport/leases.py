"""Keeps unnamed buffers alive while they are in use, and deletes them afterwards."""

import functools
import queue
import threading
import time

import grpc

from gemmd._errors import DeadlineExceededError, Error, UnavailableError
from gemmd._transport.endpoint import Endpoint
from gemmd._transport.spares import Spares
from gemmd.v1 import buffer_pb2, matrix_pb2

_CALL_SECONDS = 5.0
_RENEWALS_PER_LEASE = 4
_DELETIONS_AT_ONCE = 128
_FEW = 4  # So many deletions go as calls of their own, which every release knows.
_GATHER_SECONDS = 0.005  # The pause after a deletion, in which a loop's temporaries add up.


class Leases:
    """A thread that renews and deletes the buffers of one connection. Thread-safe.

    Attributes:
        spares: Buffers that nothing uses now. `quota` is the bytes that the tenant may hold.
    """

    def __init__(self, endpoint: Endpoint, lease: float, ids_per_call: int, quota: int) -> None:
        self._endpoint = endpoint
        self._interval = lease / _RENEWALS_PER_LEASE
        self._ids_per_call = ids_per_call
        self._held: set[str] = set()
        # An id to delete, "" just to wake up, an event to set, or None to stop. The garbage
        # collector can put to a SimpleQueue at any point of any thread, where taking a lock could
        # deadlock.
        self._requests: queue.SimpleQueue[str | threading.Event | None] = queue.SimpleQueue()
        self.spares = Spares(quota, wake=functools.partial(self._requests.put, ""))
        self._thread = threading.Thread(target=self._run, name="gemmd-leases", daemon=True)
        self._thread.start()

    def hold(self, buffer_id: str) -> None:
        self._held.add(buffer_id)

    def disown(self, buffer_id: str) -> None:
        """Stops renewing the buffer, and never deletes it."""
        self._held.discard(buffer_id)

    def release(self, buffer_id: str) -> None:
        """Deletes the buffer soon, if it is held. Safe in a finalizer."""
        self._requests.put(buffer_id)

    def flush(self) -> None:
        """Waits for the deletion of what has been released, and of the spares."""
        self.spares.clear()
        done = threading.Event()
        self._requests.put(done)
        done.wait(_CALL_SECONDS)

    def close(self) -> None:
        """Deletes every buffer that is held."""
        self._requests.put(None)
        self._thread.join()
        self.spares.clear()

    def _run(self) -> None:
        renew_at = time.monotonic() + self._interval
        while True:
            if time.monotonic() >= renew_at:
                renew_at = time.monotonic() + self._interval
                self._renew()
            wake_at = min(renew_at, self.spares.expire())
            try:
                requests = [self._requests.get(timeout=max(wake_at - time.monotonic(), 0))]
            except queue.Empty:
                continue
            requests += [self._requests.get() for _ in range(self._requests.qsize())]
            closing = None in requests
            self._delete(self._held.copy() if closing else self._held.intersection(requests))
            for request in requests:
                if isinstance(request, threading.Event):
                    request.set()
            if closing:
                return
            time.sleep(_GATHER_SECONDS)

    def _renew(self) -> None:
        ids = list(self._held.copy())
        for start in range(0, len(ids), self._ids_per_call):
            request = buffer_pb2.RenewBuffersRequest(ids=ids[start : start + self._ids_per_call])
            try:
                reply = self._endpoint.call(request, buffer_pb2.RenewBuffersResponse, _CALL_SECONDS)
            except Error:
                return  # The lease outlasts a few failed renewals.
            self._held.difference_update(reply.missing_ids)

    def _delete(self, released: set[str]) -> None:
        """If the server does not answer, the rest expire by themselves."""
        self._held -= released
        ids = list(released)
        while len(ids) > _FEW:
            request = buffer_pb2.DeleteBuffersRequest(ids=ids[-self._ids_per_call :])
            try:
                self._endpoint.call_once(request, buffer_pb2.DeleteBuffersResponse, _CALL_SECONDS)
            except Error as error:
                if error.code != grpc.StatusCode.UNIMPLEMENTED:
                    return
                break
            del ids[-self._ids_per_call :]
        self._delete_singly(ids)

    def _delete_singly(self, ids: list[str]) -> None:
        """Many calls share each round trip."""
        for start in range(0, len(ids), _DELETIONS_AT_ONCE):
            outcomes = [
                self._endpoint.start(
                    buffer_pb2.DeleteBufferRequest(buffer=matrix_pb2.BufferRef(id=one)),
                    buffer_pb2.DeleteBufferResponse,
                    _CALL_SECONDS,
                )
                for one in ids[start : start + _DELETIONS_AT_ONCE]
            ]
            answers = [outcome() for outcome in outcomes]
            if any(isinstance(one, UnavailableError | DeadlineExceededError) for one in answers):
                return
