"""Programs in flight on one `ExecuteStream`."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator

import grpc

from gemmd._endpoint import Endpoint, field_header
from gemmd._errors import Error, from_rpc_error, make_error
from gemmd.v1 import call_pb2, program_pb2

Outcome = program_pb2.ExecuteResponse | Error

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_MAX_UNSENT_BYTES = 32 << 20
_PACKED_BYTES = 256 << 10


class Stream:
    """Sends programs in the order submitted, packing what waits into one message. Thread-safe."""

    def __init__(self, endpoint: Endpoint, max_message_bytes: int) -> None:
        self._address = endpoint.address
        self._packed_bytes = min(_PACKED_BYTES, max_message_bytes)
        self._tags = itertools.count()
        self._failures_seen = 0

        self._changed = threading.Condition()
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0
        self._callbacks: dict[int, Callable[[Outcome], None]] = {}
        self._open = True

        replies = endpoint.execute_stream(self._messages())
        self._reader = threading.Thread(
            target=self._read, args=(replies,), name="gemmd-stream", daemon=True
        )
        self._reader.start()

    def submit(
        self, program: bytes, timeout: float | None, done: Callable[[Outcome], None]
    ) -> bool:
        """Queues a serialized `ExecuteRequest`, or returns False if the stream has ended.

        Blocks while too much is unsent. `done` is called once, on the stream's thread.
        """
        tag = next(self._tags)
        tagged = program_pb2.TaggedProgram(tag=tag, failures_seen=self._failures_seen)
        if timeout is not None:
            tagged.timeout.FromNanoseconds(int(timeout * 1e9))
        head = tagged.SerializeToString() + field_header(tagged.PROGRAM_FIELD_NUMBER, len(program))
        number = program_pb2.ExecuteStreamRequest.PROGRAMS_FIELD_NUMBER
        entry = b"".join((field_header(number, len(head) + len(program)), head, program))
        with self._changed:
            # The server stops reading when the reader does, so the reader must never wait here.
            if threading.current_thread() is not self._reader:
                self._changed.wait_for(
                    lambda: self._unsent_bytes < _MAX_UNSENT_BYTES or not self._open
                )
            if not self._open:
                return False
            self._callbacks[tag] = done
            self._unsent.append(entry)
            self._unsent_bytes += len(entry)
            self._changed.notify_all()
        return True

    def close(self) -> None:
        """Waits for every program that was submitted."""
        with self._changed:
            self._open = False
            self._changed.notify_all()
        self._reader.join()

    def _messages(self) -> Iterator[bytes]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unsent or not self._open)
                if not self._unsent:
                    return
                sizes = itertools.accumulate(map(len, self._unsent))
                fitting = itertools.takewhile(lambda size: size <= self._packed_bytes, sizes)
                count = max(len(list(fitting)), 1)
                message = b"".join(self._unsent[:count])
                del self._unsent[:count]
                self._unsent_bytes -= len(message)
                self._changed.notify_all()
            yield message

    def _read(self, replies: Iterator[bytes]) -> None:
        try:
            for reply in replies:
                self._deliver(program_pb2.ExecuteStreamResponse.FromString(reply))
            error = make_error(
                grpc.StatusCode.UNAVAILABLE, f"gemmd at {self._address} ended the stream"
            )
        except grpc.RpcError as failure:
            error = from_rpc_error(failure, self._address)
        with self._changed:
            self._open = False
            self._unsent.clear()
            self._changed.notify_all()
        while self._callbacks:
            self._callbacks.popitem()[1](error)

    def _deliver(self, reply: program_pb2.ExecuteStreamResponse) -> None:
        for result in reply.results:
            done = self._callbacks.pop(result.tag)
            if result.HasField("error"):
                self._failures_seen += 1
                done(_error_of(result.error))
            else:
                done(result.response)


def _error_of(error: program_pb2.ProgramError) -> Error:
    reason = ""
    with contextlib.suppress(ValueError):  # A newer server may have more reasons.
        if error.reason:
            reason = call_pb2.ErrorReason.Name(error.reason).removeprefix("ERROR_REASON_")
    return make_error(_CODES.get(error.code, grpc.StatusCode.UNKNOWN), error.message, reason)
