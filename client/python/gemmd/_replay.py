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

from gemmd._calls.call import Call
from gemmd._calls.prepared import Form, Prepared, PreparedRun
from gemmd._calls.recording import is_small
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
    form: Form | None = None


class Replays:
    """The latest signatures of one connection's clients. Thread-safe; it keeps no array alive."""

    def __init__(self) -> None:
        self._entry = functools.lru_cache(_MOST_SIGNATURES, typed=True)(lambda *signature: _Entry())

    def call(
        self,
        session: Session,
        client: Owner,
        operation: Callable[..., Any],
        arguments: tuple[Any, ...],
        settings: dict[str, Any],
        deferred: bool,
    ) -> Call | None:
        """None if the operation is to be recorded and sent as usual."""
        # A reproducible call must not change its form between one time and the next.
        if session.reproducible or not session.fleet.limits.max_tenant_programs:
            return None
        values = (*arguments, *settings.values())
        signature: list[Hashable] = [operation, *settings]
        arrays = []
        for value in values:
            kind = type(value)
            if kind is np.ndarray:
                if value.size <= 1 or not is_small(session, value):  # One may be a coefficient.
                    return None
                signature += value.dtype, value.shape
                arrays.append(value)
            elif kind in _PLAIN:
                signature.append(value)
            elif (part := _signature_of(value, deferred)) is not None:
                signature.append(part)
            else:
                return None

        entry = self._entry(*signature)
        if entry.form:
            return PreparedRun(session, client, entry.form, [x.tobytes() for x in arrays], values)
        entry.calls += 1
        if entry.calls >= entry.prepares_at:
            entry.prepares_at *= 2
            program = _record(session, client, operation, arguments, settings)
            if program and (form := program.small_form(session, client, arrays)):
                session.fleet.finishers.submit(lambda: _adopt(session, program, form, entry))
        return None


def _signature_of(value: object, deferred: bool) -> Hashable:
    """For the arguments that become part of the program. None for one that cannot."""
    if type(value) is RemoteArray:
        buffer = value._buffer
        # A write would have to wait for the answer to each prepared read: see `Backlog`.
        if deferred and buffer.written_by_futures:
            return None
        return buffer.id, buffer.name, value._view
    if isinstance(value, float | complex | np.number):
        return type(value), np.asarray(value).tobytes()  # Unlike the number, this tells -0 from 0.
    if isinstance(value, type | np.dtype):
        return type(value), value
    return None


def _record(
    session: Session,
    client: Owner,
    operation: Callable[..., Any],
    arguments: tuple[Any, ...],
    settings: dict[str, Any],
) -> Prepared | None:
    """None if the operation writes to an argument, or will not take an input for an array."""
    program = Program(session, client)

    def stand_in(value: Any) -> Any:
        return program.input(value.shape, value.dtype) if type(value) is np.ndarray else value

    try:
        arguments = tuple(map(stand_in, arguments))
        result = operation(program, *arguments, **{k: stand_in(v) for k, v in settings.items()})
    except (TypeError, ValueError, IndexError):
        return None
    recording = program._recording
    if any(slot.out is not None for slot in recording.slots):
        return None
    return Prepared(recording, result if isinstance(result, tuple) else [result])


def _adopt(session: Session, program: Prepared, form: Form, entry: _Entry) -> None:
    """Calls go on as usual until a server has accepted the program."""
    with contextlib.suppress(Error):
        if program.check(session):
            entry.form = form
