"""A program for a stream, and its form on the wire."""

import dataclasses
import time
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from gemmd._errors import Error
from gemmd._transport.framing import as_bytes
from gemmd._transport.messages import Responses, field_header, responses_of
from gemmd._transport.prepared import Handle, PreparedCall
from gemmd.v1 import program_pb2

Outcome: TypeAlias = Responses | Error

# More than an entry's tag, timeout, handle and framing take. It also keeps the calls that fit in a
# message far below the most that one entry may stand for.
_ENTRY_BYTES = 128


class Access(NamedTuple):
    """The ids of the buffers that a program uses, less those that are sealed."""

    uses: frozenset[str]
    writes: frozenset[str]

    def conflicts_with(self, other: "Access") -> bool:
        return bool(self.writes & other.uses or other.writes & self.uses)


@dataclasses.dataclass(slots=True, eq=False)
class Submission:
    """A program for a stream.

    Attributes:
        program: A serialized `ExecuteRequest`, or a call of a prepared program.
        access: What gives it an order among the others.
        deadline: By `time.monotonic`.
        done: Called once, on one of the stream's threads.
        failures_seen: How many programs had failed when it was submitted.
        ordinary: The serialized `ExecuteRequest` that is sent, unless a handle is.
        handle: The one that it was last sent with.
        misses: How many of its handles the server did not know.
        size: At least its bytes in a message.
    """

    program: bytes | PreparedCall
    access: Access
    deadline: float | None
    done: Callable[[Outcome], None]
    failures_seen: int = 0
    ordinary: bytes = b""
    handle: Handle | None = None
    misses: int = 0
    size: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.program, bytes):
            self.ordinary = self.program
            self.size = _ENTRY_BYTES + len(self.program)
        else:
            self.size = _ENTRY_BYTES + self.program.blank.size

    @property
    def prepared(self) -> PreparedCall | None:
        """Its call, if that is to be sent with a handle."""
        return None if self.ordinary or isinstance(self.program, bytes) else self.program

    def do_without_handle(self, call: PreparedCall) -> None:
        self.ordinary, self.handle = call.as_ordinary().SerializeToString(), None
        self.size = _ENTRY_BYTES + len(self.ordinary)

    def time_left(self) -> float | None:
        return None if self.deadline is None else max(self.deadline - time.monotonic(), 1e-6)

    def joins(self, other: "Submission") -> bool:
        """Whether one entry can stand for both."""
        mine, theirs = self.prepared, other.prepared
        return (
            mine is not None
            and theirs is not None
            and self.handle is other.handle
            and self.failures_seen == other.failures_seen
            and (self.deadline is None) == (other.deadline is None)
            and (mine.blank is theirs.blank or mine.blank.request == theirs.blank.request)
        )

    def responses_in(self, response: program_pb2.ExecuteResponse) -> Responses:
        if self.handle:
            return responses_of(response.results, self.handle.returning_ops)
        if isinstance(self.program, PreparedCall):
            return self.program.ordinary_responses(response)
        return responses_of(response.results, range(len(response.results)))


def encode(tag: int, group: list[Submission]) -> bytes:
    """One entry of an `ExecuteStreamRequest`, for submissions that join the first of them."""
    first = group[0]
    tagged = program_pb2.TaggedProgram(tag=tag, failures_seen=first.failures_seen)
    if seconds := max(group, key=lambda one: one.deadline or 0).time_left():
        tagged.timeout.FromNanoseconds(int(seconds * 1e9))
    if first.handle:
        calls = [call for one in group if (call := one.prepared)]
        inputs = zip(*(call.payloads for call in calls), strict=True)
        payloads = [b"".join(map(as_bytes, parts)) for parts in inputs]
        calls[0].blank.fill(tagged.prepared, payloads)
        tagged.prepared.handle, tagged.calls = first.handle.text, len(calls)
        head = tagged.SerializeToString()
    else:
        head = tagged.SerializeToString()
        head += field_header(tagged.PROGRAM_FIELD_NUMBER, len(first.ordinary))
    number = program_pb2.ExecuteStreamRequest.PROGRAMS_FIELD_NUMBER
    return b"".join((field_header(number, len(head) + len(first.ordinary)), head, first.ordinary))
