"""What compiled and loaded models did."""

import collections
import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator


@dataclasses.dataclass
class Report:
    """What ran where, within `with gemmd.torch.report()`. Print it for a summary.

    Attributes:
        graphs: How many graphs ran. `torch.compile` ends one wherever it cannot follow the code.
        calls: How many calls to the server they made, not counting uploads and preparation.
        steps: The steps of those calls, by kind.
        local: The ops of those graphs that ran in this process, by name.
        prepared: How many programs were made, for new shapes or new weights.
        uploaded_bytes: The weights and other constants that went up for them.
    """

    graphs: int = 0
    calls: int = 0
    steps: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    local: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    prepared: int = 0
    uploaded_bytes: int = 0

    def __str__(self) -> str:
        def listed(counts: collections.Counter[str]) -> str:
            return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "nothing"

        return (
            f"graphs: {self.graphs}, calls: {self.calls}, programs prepared: {self.prepared}, "
            f"bytes uploaded: {self.uploaded_bytes:,}\n"
            f"on the server: {listed(self.steps)}\n"
            f"in this process: {listed(self.local)}"
        )


_active: contextvars.ContextVar[tuple[Report, ...]] = contextvars.ContextVar("reports", default=())
active = _active.get


@contextlib.contextmanager
def report() -> Iterator[Report]:
    """Counts what the models of `backend` and `load` do in this thread meanwhile."""
    counts = Report()
    token = _active.set((*active(), counts))
    try:
        yield counts
    finally:
        _active.reset(token)
