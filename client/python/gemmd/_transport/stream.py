"""Programs in flight on `ExecuteStream`."""

import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Iterator

import grpc

from gemmd import _reasons
from gemmd._errors import Error, from_rpc_error, make_error
from gemmd._transport.endpoint import Endpoint, field_header
from gemmd.v1 import program_pb2

Outcome = program_pb2.ExecuteResponse | Error

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_MAX_UNSENT_BYTES = 32 << 20
_PACKED_BYTES = 256 << 10


@dataclasses.dataclass(slots=True)
class Submission:
    """A program for a stream.

    Attributes:
        program: A serialized `ExecuteRequest`.
        deadline: By `time.monotonic`.
        done: Called once, on the stream's thread.
        ordered: Whether it uses buffers that other programs can write.
        writes: Whether it writes such buffers.
        failures_seen: How many programs had failed when it was submitted.
    """

    program: bytes
    deadline: float | None
    done: Callable[[Outcome], None]
    ordered: bool
    writes: bool
    failures_seen: int = 0


class Stream:
    """Sends programs in the order submitted, packing what waits into one message. Thread-safe.

    When the server ends the call for its age, the unanswered programs move to a new call.
    """

    def __init__(self, endpoint: Endpoint, max_message_bytes: int, first: Submission) -> None:
        self._endpoint = endpoint
        self._packed_bytes = min(_PACKED_BYTES, max_message_bytes)
        self._tags = itertools.count()

        self._changed = threading.Condition()
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0
        self._unanswered: dict[int, Submission] = {}  # In the order submitted.
        self._open = True
        self._calls = 0
        # Both count from the start of the present call.
        self._failures = 0
        self._failures_to_last_write = 0

        with self._changed:
            self._enqueue(first)
        replies = endpoint.execute_stream(self._messages(0))
        self._reader = threading.Thread(
            target=self._read, args=(replies,), name="gemmd-stream", daemon=True
        )
        self._reader.start()

    def submit(self, submission: Submission) -> bool:
        """Queues a program, or returns False if the stream has ended.

        Blocks while too much is unsent.
        """
        with self._changed:
            # The server stops reading when the reader does, so the reader must never wait here.
            if threading.current_thread() is not self._reader:
                self._changed.wait_for(
                    lambda: self._unsent_bytes < _MAX_UNSENT_BYTES or not self._open
                )
            if self._open:
                self._enqueue(submission)
            return self._open

    def close(self) -> bool:
        """Waits for every program that was submitted, and returns whether it had to."""
        running = self._reader.is_alive()
        with self._changed:
            self._open = False
            self._changed.notify_all()
        self._reader.join()
        return running

    def _enqueue(self, submission: Submission) -> None:
        tag, program = next(self._tags), submission.program
        submission.failures_seen = self._failures
        tagged = program_pb2.TaggedProgram(tag=tag, failures_seen=self._failures)
        if submission.deadline is not None:
            left = submission.deadline - time.monotonic()
            tagged.timeout.FromNanoseconds(max(int(left * 1e9), 1))
        head = tagged.SerializeToString() + field_header(tagged.PROGRAM_FIELD_NUMBER, len(program))
        number = program_pb2.ExecuteStreamRequest.PROGRAMS_FIELD_NUMBER
        entry = b"".join((field_header(number, len(head) + len(program)), head, program))
        self._unanswered[tag] = submission
        self._unsent.append(entry)
        self._unsent_bytes += len(entry)
        self._changed.notify_all()

    def _messages(self, call: int) -> Iterator[bytes]:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._unsent or not self._open or self._calls != call
                )
                if not self._unsent or self._calls != call:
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
        while True:
            error = self._read_to_end(replies)
            with self._changed:
                self._calls += 1
                self._unsent.clear()
                self._unsent_bytes = 0
                self._changed.notify_all()
                orphans = list(self._unanswered.values())
                self._unanswered.clear()
                goes_on = error.reason == _reasons.STREAM_EXPIRED and bool(orphans)
                if goes_on:
                    orphans = self._requeue(orphans)
                    message = "an earlier write that this call may need has failed"
                    error = make_error(grpc.StatusCode.ABORTED, message, _reasons.DEPENDENCY_FAILED)
                    replies = self._endpoint.execute_stream(self._messages(self._calls))
                else:
                    self._open = False
            while orphans:
                orphans.pop().done(error)
            if not goes_on:
                return

    def _read_to_end(self, replies: Iterator[bytes]) -> Error:
        try:
            for reply in replies:
                self._deliver(program_pb2.ExecuteStreamResponse.FromString(reply))
        except grpc.RpcError as failure:
            return from_rpc_error(failure, self._endpoint.name)
        message = f"gemmd at {self._endpoint.name} ended the stream"
        return make_error(grpc.StatusCode.UNAVAILABLE, message)

    def _requeue(self, submissions: list[Submission]) -> list[Submission]:
        """Returns those that may need a failed write, of which the new call would not know."""
        needed, self._failures, self._failures_to_last_write = self._failures_to_last_write, 0, 0
        aborted = []
        aborted_write = False
        for submission in submissions:
            if submission.ordered and (submission.failures_seen < needed or aborted_write):
                aborted.append(submission)
                aborted_write |= submission.writes
            else:
                self._enqueue(submission)
        return aborted

    def _deliver(self, reply: program_pb2.ExecuteStreamResponse) -> None:
        for result in reply.results:
            submission = self._unanswered.pop(result.tag)
            if not result.HasField("error"):
                submission.done(result.response)
                continue
            with self._changed:
                self._failures += 1
                if submission.writes:
                    self._failures_to_last_write = self._failures
            submission.done(_error_of(result.error))


def _error_of(failure: program_pb2.ProgramError) -> Error:
    reason = _reasons.name_of(failure.reason)
    error = make_error(_CODES.get(failure.code, grpc.StatusCode.UNKNOWN), failure.message, reason)
    if failure.HasField("retry_delay"):
        error.retry_delay = failure.retry_delay.ToNanoseconds() / 1e9
    return error
