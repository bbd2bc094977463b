"""A recording that is sent once, after which a call brings only its inputs."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmd._calls.arguments import as_stored
from gemmd._calls.call import Call, Plan, arranged
from gemmd._calls.forms import Form, PreparedRun, Variants
from gemmd._calls.recording import Recording, is_verbatim, payload_of
from gemmd._calls.replay import Replay
from gemmd._calls.results import Results
from gemmd._calls.run import Run
from gemmd._graph.operands import Operand
from gemmd._graph.recorder import transpose_of
from gemmd._graph.remote_array import Owner, RemoteArray
from gemmd._graph.value import Value
from gemmd._transport.connection import Connection
from gemmd._transport.framing import Piece, size_of
from gemmd._transport.prepared import Blank
from gemmd._transport.session import Session
from gemmd.v1 import program_pb2

_MOST_FORMS = 1024


class Prepared:
    """A recording as it is now, which gives `values`. Thread-safe.

    It keeps neither the session nor the recording's operands alive.
    """

    def __init__(self, recording: Recording, values: Sequence[Value]) -> None:
        self._inputs = [slot.view for slot in recording.inputs]
        self._results = Results(recording, values)
        self._variants = Variants(recording, self._results.fetched)
        self._footprint = recording.footprint.copy()
        self._uploads = dict(recording.uploads)
        self._replays: dict[Hashable, Replay | None] = {}

    def check(self, session: Session) -> bool:
        """Prepares it on one replica. Raises if it is wrong, and says whether it was kept."""
        new_buffers = self._results.in_new_buffers(session, open_rows=1)
        plan = Plan.of(self._results, new_buffers, self._footprint, self._uploads.values())

        def attempt(connection: Connection, timeout: float | None) -> bool:
            variant = self._variants.get(session, connection, new_buffers)
            return connection.handles.get(variant, timeout, required=False) is not None

        return session.run(plan.needs, attempt)

    def wait(
        self, session: Session, client: Owner, operands: Sequence[Operand], repeat: int
    ) -> Any:
        """Makes a unary call, and returns None, its one result or a tuple of them."""
        arrays: Any = operands
        if replay := self.replay(session, client, operands, repeat, deferred=False):
            return replay.wait(session, client, [payload_of(one, False) for one in arrays])
        recording = Recording(session, client)
        form, payloads = self._form(recording, client, operands, repeat, deferred=False)
        return arranged(PreparedRun(session, client, form, payloads, recording).wait())

    def deferred_call(
        self,
        session: Session,
        client: Owner,
        operands: Sequence[Operand],
        repeat: int,
        keep_alive: object,
    ) -> Call:
        """A call that may run after the caller has changed the operands."""
        arrays: Any = operands
        if replay := self.replay(session, client, operands, repeat, deferred=True):
            return replay.call(session, client, [one.tobytes() for one in arrays], keep_alive)
        recording = Recording(session, client, deferred=True)
        form, payloads = self._form(recording, client, operands, repeat, deferred=True)
        return PreparedRun(session, client, form, payloads, (keep_alive, recording))

    def replay(
        self,
        session: Session,
        client: Owner,
        operands: Sequence[Operand],
        repeat: int = 1,
        *,
        deferred: bool,
    ) -> Replay | None:
        """For all calls on arrays like these, whose payloads are their elements as they are.

        None unless they are NumPy arrays that would all travel in the request.
        """
        signature: list[Hashable] = [repeat, deferred]
        arrays: list[NDArray[Any]] = []
        for one in operands:
            if type(one) is not np.ndarray or not is_verbatim(one):
                return None
            signature += one.dtype, one.shape
            arrays.append(one)
        if session.shared_memory.holds_any(arrays):
            return None
        key = tuple(signature)
        try:
            return self._replays[key]
        except KeyError:
            pass
        if len(self._replays) >= _MOST_FORMS:
            self._replays.clear()
        packed = [one if one.flags.c_contiguous else one.copy() for one in arrays]
        form, _ = self._form(Recording(session, client), client, packed, repeat, deferred)
        replay = self._replays[key] = None if form.uploads else Replay(form, session.lease)
        return replay

    def _form(
        self,
        recording: Recording,
        client: Owner,
        operands: Sequence[Operand],
        repeat: int,
        deferred: bool,
    ) -> tuple[Form, list[Piece]]:
        """Also gives the payloads. The inputs' buffers are left in `recording`."""
        session = recording.session
        request = program_pb2.RunProgramRequest()
        if repeat != 1:
            request.repeat = repeat
        if session.reproducible:
            request.options.reproducible = True
        recording.footprint = self._footprint.copy()
        open_rows = 0
        payloads: list[Piece] = []
        for view, argument in zip(self._inputs, as_stored(self._inputs, operands), strict=True):
            matrix = request.inputs.add()
            if isinstance(argument, np.ndarray):
                payloads.append(recording.place_input(argument, matrix, blocking=not deferred))
            else:
                payloads.append(b"")
                plain = _as_window(session, client, argument, deferred)
                recording.place_as_stored(plain, matrix)
                plain._view.describe(matrix)
            if view.is_open:
                open_rows = max(open_rows, argument.shape[-2])
        new_buffers = self._results.in_new_buffers(session, open_rows)
        uploads = (*self._uploads.values(), *recording.uploads.values())
        plan = Plan.of(self._results, new_buffers, recording.footprint, uploads)
        blank = Blank(request, list(map(size_of, payloads)))
        return Form(self._variants, plan, blank, recording.uploads), payloads


def _as_window(session: Session, client: Owner, array: RemoteArray, deferred: bool) -> RemoteArray:
    """An input has a window at most, so any other view is copied, in order with the call."""
    if array._view.window and not transpose_of(array):
        return array
    recording = Recording(session, client, deferred)
    run = Run(client, recording, [recording.convert(array, keep=True)])
    copied: RemoteArray = run.start(arranged).result() if deferred else arranged(run.wait())
    return copied
