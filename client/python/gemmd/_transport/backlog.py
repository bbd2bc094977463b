"""The programs of a stream that have no result yet, and the order among them."""

import collections
from collections.abc import Callable

from gemmd._transport.prepared import Handles
from gemmd._transport.submissions import Access, Submission


class Backlog:
    """The server orders the programs that it receives, with two exceptions that are mended here.

    A server that has forgotten a handle cannot know what the call would have touched, and the call
    must be sent again. So a program waits here while it conflicts with an unanswered prepared call.
    And a new stream knows nothing of the writes that failed on the last.

    Not thread-safe.

    Attributes:
        unsent_bytes: The size of what has not been taken.
    """

    def __init__(self) -> None:
        self.unsent_bytes = 0
        self._unsent: collections.deque[Submission] = collections.deque()
        self._sent: dict[int, Submission] = {}  # By tag, in the order sent.
        self._sent_with_handles: collections.Counter[Access] = collections.Counter()
        self._next_tag = 0
        # Both count from the start of the present stream.
        self._failures = 0
        self._failures_to_last_write = 0

    def __bool__(self) -> bool:
        return bool(self._unsent or self._sent)

    def add(self, submission: Submission) -> None:
        submission.failures_seen = self._failures
        self._unsent.append(submission)
        self.unsent_bytes += submission.size

    def put_first(self, submission: Submission) -> None:
        """For one that comes back from `answered` or `take_next`."""
        self._unsent.appendleft(submission)
        self.unsent_bytes += submission.size

    def next_ready(self) -> Submission | None:
        """The first that is unsent, unless it must wait."""
        if not self._unsent:
            return None
        first = self._unsent[0]
        return None if any(map(first.access.conflicts_with, self._sent_with_handles)) else first

    def take_next(self) -> Submission:
        submission = self._unsent.popleft()
        self.unsent_bytes -= submission.size
        return submission

    def take_message(
        self, handles: Handles, size: int, unfit: Callable[[Submission], object]
    ) -> dict[int, list[Submission]]:
        """The entries of the next message, by their first tags.

        It ends before a prepared call that has no handle, and before a program that is `unfit`.
        """
        entries: dict[int, list[Submission]] = {}
        group: list[Submission] = []
        while (submission := self.next_ready()) and (submission.size <= size or not entries):
            if call := submission.prepared:
                submission.handle = handles.known(call.program)
                if submission.handle is None:
                    break
                if submission.access.uses:
                    self._sent_with_handles[submission.access] += 1
            elif unfit(submission):
                break
            if not (group and submission.joins(group[0])):
                group = entries[self._next_tag] = []
            group.append(self.take_next())
            self._sent[self._next_tag] = submission
            self._next_tag += 1
            size -= submission.size
        return entries

    def sent_with_handle(self, tag: int) -> bool:
        return self._sent[tag].handle is not None

    def answered(self, tag: int, failed: bool) -> Submission:
        submission = self._sent.pop(tag)
        self._failures += failed
        if submission.handle and submission.access.uses:
            self._sent_with_handles[submission.access] -= 1
            if not self._sent_with_handles[submission.access]:
                del self._sent_with_handles[submission.access]
        return submission

    def fail(self, submission: Submission, sent: bool = True) -> list[Submission]:
        """Notes a failure for good. Takes out those that need its writes, if the server may not."""
        spoiled = set(submission.access.writes)
        if spoiled:
            self._failures_to_last_write = self._failures
        if not spoiled or (sent and not submission.prepared):
            return []
        aborted = []
        for _ in range(len(self._unsent)):
            follower = self.take_next()
            if spoiled & follower.access.uses:
                spoiled |= follower.access.writes
                aborted.append(follower)
            else:
                self._unsent.append(follower)
                self.unsent_bytes += follower.size
        return aborted

    def take_all(self) -> list[Submission]:
        submissions = [*self._sent.values(), *self._unsent]
        self._sent.clear()
        self._sent_with_handles.clear()
        self._unsent.clear()
        self.unsent_bytes = 0
        return submissions

    def restart(self) -> list[Submission]:
        """Makes all unsent, for a new stream, but takes out those that may need a failed write."""
        needed, self._failures, self._failures_to_last_write = self._failures_to_last_write, 0, 0
        aborted = []
        aborted_write = False
        for submission in self.take_all():
            if submission.access.uses and (submission.failures_seen < needed or aborted_write):
                aborted.append(submission)
                aborted_write |= bool(submission.access.writes)
            else:
                self.add(submission)
        return aborted
