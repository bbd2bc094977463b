"""Runs an operation that keeps coming back with small operands as a prepared program.

Checking the arguments and building the request is most of the client's work for such a call. So
the operation is recorded once, with an input for each NumPy array, and later calls with the same
signature only bring their arrays.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from gemmd._calls.prepared import Prepared
from gemmd._calls.recording import is_small
from gemmd._calls.replay import Replay
from gemmd._errors import Error
from gemmd._graph.remote_array import Owner, RemoteArray
from gemmd._program import Program
from gemmd._transport.session import Session

_MOST_SIGNATURES = 1024
# Preparing costs about what this many calls save. If it fails, it is tried again each time that
# the count has doubled.
_CALLS_BEFORE_PREPARING = 8
_PLAIN = frozenset((type(None), bool, int, str))


@dataclasses.dataclass(slots=True)
class _Entry:
    calls: int = 0
    prepares_at: int = _CALLS_BEFORE_PREPARING
    replay: Replay | None = None


class Replays:
    """The latest signatures of one connection's clients. Thread-safe; it keeps no array alive."""

    def __init__(self) -> None:
        self._entry = functools.lru_cache(_MOST_SIGNATURES, typed=True)(lambda *signature: _Entry())

    def find(
        self,
        session: Session,
        client: Owner,
        operation: Callable[..., Any],
        arguments: tuple[Any, ...],
        settings: dict[str, Any],
        deferred: bool,
    ) -> tuple[Replay, list[bytes]] | None:
        """The replay and its payloads, or None if the operation is to be recorded as usual."""
        # A reproducible call must not change its form between one time and the next.
        if session.reproducible or not session.fleet.limits.max_tenant_programs:
            return None
        # This is most of a small call's time in the client, so the common kinds come first, inline.
        values = (*arguments, *settings.values())
        signature: list[Hashable] = [operation, *settings]
        arrays = []
        for value in values:
            kind = type(value)
            if kind is np.ndarray:
                signature += value.dtype, value.shape
                arrays.append(value)
            elif kind is RemoteArray:
                buffer = value._buffer
                if deferred and buffer.written_by_futures:
                    return None  # Each write would wait for the reads before it: see `Backlog`.
                signature += buffer.id, buffer.name, value._view
            elif kind in _PLAIN:
                signature.append(value)
            elif isinstance(value, float | complex | np.number):
                signature.append((kind, np.asarray(value).tobytes()))  # This tells -0 from 0.
            elif isinstance(value, type | np.dtype):
                signature.append(value)
            else:
                return None
        if session.shared_memory.holds_any(arrays):
            return None

        entry = self._entry(*signature)
        if entry.replay:
            return entry.replay, list(map(np.ndarray.tobytes, arrays))
        entry.calls += 1
        # An array of one element may be a coefficient, which is recorded by its value.
        if entry.calls >= entry.prepares_at and all(x.size > 1 and is_small(x) for x in arrays):
            entry.prepares_at *= 2
            program = _record(session, client, operation.__name__, arguments, settings)
            if program and (replay := program.replay(session, client, arrays, deferred=True)):
                session.fleet.finishers.submit(lambda: _adopt(session, program, replay, entry))
        return None


def _record(
    session: Session,
    client: Owner,
    operation: str,
    arguments: tuple[Any, ...],
    settings: dict[str, Any],
) -> Prepared | None:
    """None if the operation writes to an argument, or will not take an input for an array."""
    program = Program(session, client)

    def stand_in(value: Any) -> Any:
        return program.input(value.shape, value.dtype) if type(value) is np.ndarray else value

    try:
        arguments = tuple(map(stand_in, arguments))
        result = getattr(program, operation)(
            *arguments, **{k: stand_in(v) for k, v in settings.items()}
        )
    except (TypeError, ValueError, IndexError):
        return None
    recording = program._recording
    if any(slot.out is not None for slot in recording.slots):
        return None
    return Prepared(recording, result if isinstance(result, tuple) else [result])


def _adopt(session: Session, program: Prepared, replay: Replay, entry: _Entry) -> None:
    """Calls go on as usual until a server has accepted the program."""
    with contextlib.suppress(Error):
        if program.check(session):
            entry.replay = replay
