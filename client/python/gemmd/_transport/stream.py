"""Programs in flight on `ExecuteStream`."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator

import grpc

from gemmd import _reasons
from gemmd._errors import Error, UnauthenticatedError, from_rpc_error, make_error
from gemmd._transport import releases
from gemmd._transport.backlog import Backlog
from gemmd._transport.credentials import Metadata
from gemmd._transport.endpoint import Endpoint
from gemmd._transport.messages import split
from gemmd._transport.prepared import MOST_MISSES, Handles, PreparedCall
from gemmd._transport.submissions import Submission, encode
from gemmd.v1 import program_pb2

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_MAX_UNSENT_BYTES = 32 << 20
_PACKED_BYTES = 256 << 10
_CLOSE_SECONDS = 1.0
_ASK_SECONDS = 5.0


@dataclasses.dataclass(eq=False)
class _Rpc:
    """One `ExecuteStream`. It has handles of its own, since the next may reach another server."""

    handles: Handles
    identity: object
    metadata: Metadata
    retired: bool = False  # It sends no more, because its credentials are out of date.
    ended: bool = False
    old: bool | None = None  # Whether its server's release is 0.1.0, once that is known.

    def novelty_in(self, submission: Submission) -> str:
        """What an ordinary program has that the server may lack."""
        return "" if self.old is False else releases.novelty_in("Execute", submission.ordinary)


class Stream:
    """Sends programs in the order submitted, packing what waits into one message. Thread-safe.

    The unanswered programs move to a new RPC when the server ends one for its age, and when the
    client's token or certificate changes.
    """

    def __init__(self, endpoint: Endpoint, max_message_bytes: int, first: Submission) -> None:
        self._endpoint = endpoint
        self._packed_bytes = min(_PACKED_BYTES, max_message_bytes)
        self._changed = threading.Condition()
        self._backlog = Backlog()
        self._backlog.add(first)
        self._open = True
        self._start_rpc()
        self._reader = threading.Thread(target=self._read, name="gemmd-stream", daemon=True)
        self._reader.start()

    def submit(self, submission: Submission) -> bool:
        """Queues a program, or returns False if the stream has ended.

        Blocks while too much is unsent, but not past the program's deadline.
        """
        with self._changed:
            # The server stops reading when the reader does, so the reader must never wait here.
            if not self._has_room() and threading.current_thread() is not self._reader:
                self._changed.wait_for(self._has_room, submission.time_left())
            if self._open:
                self._backlog.add(submission)
                self._changed.notify_all()
            return self._open

    def close(self) -> None:
        """Fails the programs that have no result yet."""
        with self._changed:
            self._open = False
            idle = not self._backlog
            self._changed.notify_all()
        if idle:
            self._reader.join(_CLOSE_SECONDS)
        self._replies.cancel()

    def _has_room(self) -> bool:
        return self._backlog.unsent_bytes < _MAX_UNSENT_BYTES or not self._open

    def _start_rpc(self) -> None:
        endpoint = self._endpoint
        handles = Handles(endpoint, for_stream=True)
        self._rpc = _Rpc(handles, endpoint.identity(), endpoint.credentials.metadata)
        self._replies = endpoint.execute_stream(self._messages(self._rpc), self._rpc.metadata)

    def _messages(self, rpc: _Rpc) -> Iterator[bytes]:
        """The requests, which gRPC takes on a thread of its own."""
        # The last two mean that the endpoint has been closed. After the first, `_vet` asks again.
        with contextlib.suppress(Error, RuntimeError, ValueError):
            rpc.old = self._endpoint.is_old(_ASK_SECONDS)
        while (message := self._next_message(rpc)) is not None:
            if message:
                yield message

    def _next_message(self, rpc: _Rpc) -> bytes | None:
        """None at the end, and empty if a program had to be prepared or refused first."""
        with self._changed:
            self._changed.wait_for(
                lambda: rpc.ended or not self._open or self._backlog.next_ready()
            )
            rpc.retired = rpc.identity != self._endpoint.identity()
            if rpc.ended or rpc.retired or not self._open:
                return None
            entries = self._backlog.take_message(rpc.handles, self._packed_bytes, rpc.novelty_in)
            if entries:
                self._changed.notify_all()
                return b"".join(encode(tag, group) for tag, group in entries.items())
            first = self._backlog.next_ready()
        if first and first.prepared:
            self._prepare(rpc, first, first.prepared)
        elif first:
            self._vet(rpc, first)
        return b""

    def _vet(self, rpc: _Rpc, first: Submission) -> None:
        """Fails the first program, which has something new, unless the server has that too."""
        try:
            rpc.old = rpc.old or self._endpoint.is_old(first.time_left())
        except Error as error:
            self._refuse(rpc, first, error.with_traceback(None))
        except RuntimeError:  # The endpoint has been closed, and this stream with it.
            return
        if rpc.old:
            self._refuse(rpc, first, releases.too_old(rpc.novelty_in(first), self._endpoint.name))

    def _prepare(self, rpc: _Rpc, first: Submission, call: PreparedCall) -> None:
        """Gets the first program a handle. Failing that, it goes without one or fails."""
        try:
            if rpc.handles.get(call.program, first.time_left(), call.needs_handle):
                return
        except Error as error:
            if call.needs_handle:  # Without that, any error will come from the server.
                self._refuse(rpc, first, error.with_traceback(None))
                return
        except RuntimeError:  # The endpoint has been closed, and this stream with it.
            return
        with self._changed:
            if not rpc.ended and self._backlog.next_ready() is first:
                self._backlog.take_next().do_without_handle(call)
                self._backlog.put_first(first)

    def _refuse(self, rpc: _Rpc, first: Submission, error: Error) -> None:
        """Fails the first program without sending it, unless it has left that place meanwhile."""
        with self._changed:
            if rpc.ended or self._backlog.next_ready() is not first:
                return
            aborted = self._backlog.fail(self._backlog.take_next(), sent=False)
            self._changed.notify_all()
        first.done(error)
        _fail(aborted, _dependency_failed())

    def _read(self) -> None:
        while True:
            error, unanswered_did_not_run = self._read_to_end()
            with self._changed:
                self._rpc.ended = True
                goes_on = self._open = self._open and unanswered_did_not_run and bool(self._backlog)
                if goes_on:
                    orphans, error = self._backlog.restart(), _dependency_failed()
                    self._start_rpc()
                else:
                    orphans = self._backlog.take_all()
                self._changed.notify_all()
            _fail(orphans, error)
            if not goes_on:
                return

    def _read_to_end(self) -> tuple[Error, bool]:
        """Why the RPC ended, and whether a new one can take over its unanswered programs."""
        endpoint = self._endpoint
        try:
            for reply in self._replies:
                if not self._deliver(program_pb2.ExecuteStreamResponse.FromString(reply)):
                    self._replies.cancel()
                    message = (
                        f"the stream to {endpoint.name} has reached a server of release 0.1.0, "
                        "which does not run prepared calls"
                    )
                    return make_error(grpc.StatusCode.UNAVAILABLE, message), False
        except grpc.RpcError as failure:
            error = from_rpc_error(failure, endpoint.name)
            if isinstance(error, UnauthenticatedError):
                return error, endpoint.credentials.has_token_after(self._rpc.metadata)
            return error, error.reason == _reasons.STREAM_EXPIRED
        message = f"gemmd at {endpoint.name} ended the stream"
        return make_error(grpc.StatusCode.UNAVAILABLE, message), self._rpc.retired

    def _deliver(self, reply: program_pb2.ExecuteStreamResponse) -> bool:
        """Returns False if the server has taken a prepared call for an empty program."""
        for result in reply.results:
            tags = range(result.tag, result.tag + max(result.calls, 1))
            if result.HasField("error"):
                for tag in tags:
                    self._deliver_error(tag, _error_of(result.error))
                continue
            with self._changed:
                if not result.response.results and self._backlog.sent_with_handle(result.tag):
                    return False
                answered = [self._backlog.answered(tag, failed=False) for tag in tags]
                if self._backlog.unsent_bytes:
                    self._changed.notify_all()
            for one, response in zip(answered, split(result.response, len(tags)), strict=True):
                one.done(one.responses_in(response))
        return True

    def _deliver_error(self, tag: int, error: Error) -> None:
        with self._changed:
            self._changed.notify_all()
            submission = self._backlog.answered(tag, failed=True)
            call, handle = submission.prepared, submission.handle
            if call and handle and error.reason == _reasons.PROGRAM_NOT_FOUND:
                self._rpc.handles.forget(call.program, handle)
                submission.misses += 1
                if submission.misses == MOST_MISSES and not call.needs_handle:
                    submission.do_without_handle(call)
                if submission.misses < MOST_MISSES or submission.ordinary:
                    self._backlog.put_first(submission)
                    return
            aborted = self._backlog.fail(submission)
        submission.done(error)
        _fail(aborted, _dependency_failed())


def _fail(submissions: list[Submission], error: Error) -> None:
    submissions.reverse()
    while submissions:
        submissions.pop().done(error)


def _dependency_failed() -> Error:
    message = "an earlier write that this call may need has failed"
    return make_error(grpc.StatusCode.ABORTED, message, _reasons.DEPENDENCY_FAILED)


def _error_of(failure: program_pb2.ProgramError) -> Error:
    code = _CODES.get(failure.code, grpc.StatusCode.UNKNOWN)
    error = make_error(code, failure.message, _reasons.name_of(failure.reason))
    if failure.HasField("retry_delay"):
        error.retry_delay = failure.retry_delay.ToNanoseconds() / 1e9
    return error
