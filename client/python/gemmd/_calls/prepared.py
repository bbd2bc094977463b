"""A recording that is sent once, after which a call brings only its inputs."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmd import _dtypes
from gemmd._calls.arguments import as_stored
from gemmd._calls.call import Call, Plan, arranged
from gemmd._calls.recording import Recording, is_small
from gemmd._calls.results import Results, set_destination
from gemmd._calls.run import Run
from gemmd._graph.operands import Operand
from gemmd._graph.recorder import transpose_of
from gemmd._graph.remote_array import Owner, RemoteArray
from gemmd._graph.value import Slot, Value
from gemmd._transport.connection import Connection
from gemmd._transport.messages import Responses, find
from gemmd._transport.prepared import Blank, Preparation, PreparedCall
from gemmd._transport.session import Session
from gemmd._transport.uploads import Upload, places_in
from gemmd.v1 import call_pb2, matrix_pb2, prepared_pb2, program_pb2

_MOST_FORMS = 1024


class _Variants:
    """The requests that prepare one recording. Thread-safe.

    A request says where each result goes, and names the buffers of large constants. The first
    depends on how many rows a call has, and the second on its replica, so there can be a few.
    """

    def __init__(self, recording: Recording, fetched: Sequence[Slot]) -> None:
        self._names = {slot: recording.name(slot) for slot in fetched}
        self._uploads = dict(recording.uploads)
        self._made: dict[Hashable, Preparation] = {}
        self._request = prepared_pb2.PrepareProgramRequest()
        recording.copy_ops_to(self._request)
        for slot in recording.inputs:
            count, rows, cols = slot.view.stored
            self._request.inputs.add(
                name=slot.output.name,
                type=_dtypes.wire_type(slot.view.dtype),
                rows=recording.fewest_open_rows if slot.view.is_open else rows,
                cols=cols,
                batch_count=count,
                open_rows=slot.view.is_open,
            )

    def get(
        self, session: Session, connection: Connection, new_buffers: frozenset[Slot]
    ) -> Preparation:
        """The one for that replica, which gets the large constants first."""
        ids = {key: one.on(connection, session.timeout).id for key, one in self._uploads.items()}
        return self.with_uploads_at(ids, new_buffers, session.lease)

    def with_uploads_at(
        self, ids: dict[str, str], new_buffers: frozenset[Slot], lease: float
    ) -> Preparation:
        """`ids` has the buffer of each large constant, by its stand-in id."""
        key = (new_buffers, *ids.values())
        if key not in self._made:
            request = copy.copy(self._request)
            for reference, _ in places_in(request, self._uploads):
                reference.id = ids[reference.id]
            ops = (request.ops[step] for step in {slot.step for slot in self._names})
            outputs = {one.name: one for op in ops for one in find(op, matrix_pb2.Output)}
            for slot, name in self._names.items():
                set_destination(outputs[name], slot, slot in new_buffers, lease)
            self._made.setdefault(key, Preparation(request))
        return self._made[key]


class Form(NamedTuple):
    """A call, less the elements of its inputs."""

    variants: _Variants
    plan: Plan
    blank: Blank
    uploads: dict[str, Upload]


class Prepared:
    """A recording as it is now, which gives `values`. Thread-safe.

    It keeps neither the session nor the recording's operands alive.
    """

    def __init__(self, recording: Recording, values: Sequence[Value]) -> None:
        self._inputs = [slot.view for slot in recording.inputs]
        self._results = Results(recording, values)
        self._variants = _Variants(recording, self._results.fetched)
        self._footprint = recording.footprint.copy()
        self._uploads = dict(recording.uploads)
        self._forms: dict[Hashable, Form | None] = {}

    def check(self, session: Session) -> bool:
        """Prepares it on one replica. Raises if it is wrong, and says whether it was kept."""
        new_buffers = self._results.in_new_buffers(session, open_rows=1)
        plan = Plan.of(self._results, new_buffers, self._footprint, self._uploads.values())

        def attempt(connection: Connection, timeout: float | None) -> bool:
            variant = self._variants.get(session, connection, new_buffers)
            return connection.handles.get(variant, timeout, required=False) is not None

        return session.run(plan.needs, attempt)

    def call(
        self,
        session: Session,
        client: Owner,
        operands: Sequence[Operand],
        *,
        repeat: int = 1,
        deferred: bool,
        keep_alive: object,
    ) -> Call:
        """With `deferred`, the call runs after the caller may have changed the operands."""
        small = [one for one in operands if type(one) is np.ndarray and is_small(one)]
        if len(small) == len(operands) and not session.shared_memory.holds_any(small):
            form = self.small_form(session, client, small, repeat)
            if form:
                return PreparedRun(session, client, form, [x.tobytes() for x in small], keep_alive)
        recording = Recording(session, client, deferred)
        form, payloads = self._form(recording, client, operands, repeat)
        return PreparedRun(session, client, form, payloads, (keep_alive, recording))

    def small_form(
        self, session: Session, client: Owner, arrays: Sequence[NDArray[Any]], repeat: int = 1
    ) -> Form | None:
        """For all calls on `is_small` arrays like these, whose payloads are their `tobytes()`.

        None if they would not all travel in the request.
        """
        key = (repeat, *[(one.dtype, one.shape) for one in arrays])
        if key not in self._forms:
            if len(self._forms) >= _MOST_FORMS:
                self._forms.clear()
            stand_ins = [np.zeros(one.shape, one.dtype) for one in arrays]
            form, _ = self._form(Recording(session, client), client, stand_ins, repeat)
            self._forms[key] = None if form.uploads else form
        return self._forms.get(key)

    def _form(
        self, recording: Recording, client: Owner, operands: Sequence[Operand], repeat: int
    ) -> tuple[Form, list[bytes]]:
        """Also gives the payloads. The inputs' buffers are left in `recording`."""
        session = recording.session
        request = program_pb2.RunProgramRequest()
        if repeat != 1:
            request.repeat = repeat
        if session.reproducible:
            request.options.reproducible = True
        recording.footprint = self._footprint.copy()
        open_rows = 0
        for view, argument in zip(self._inputs, as_stored(self._inputs, operands), strict=True):
            matrix = request.inputs.add()
            if isinstance(argument, np.ndarray):
                recording.place_array(argument, matrix)
            else:
                plain = _as_window(session, client, argument, recording.deferred)
                recording.place_as_stored(plain, matrix)
                plain._view.describe(matrix)
            if view.is_open:
                open_rows = max(open_rows, argument.shape[-2])
        new_buffers = self._results.in_new_buffers(session, open_rows)
        uploads = (*self._uploads.values(), *recording.uploads.values())
        plan = Plan.of(self._results, new_buffers, recording.footprint, uploads)
        payloads = [_take_data(matrix) for matrix in request.inputs]
        blank = Blank(request, [len(payload) for payload in payloads])
        return Form(self._variants, plan, blank, recording.uploads), payloads


class PreparedRun(Call):
    def __init__(
        self,
        session: Session,
        client: Owner,
        form: Form,
        payloads: Sequence[bytes],
        operands: object,
    ) -> None:
        super().__init__(session, client, form.plan, operands)
        self._form = form
        self._payloads = payloads

    def encode(self, connection: Connection) -> PreparedCall:
        variants, plan, blank, uploads = self._form
        if uploads:
            request = copy.copy(blank.request)
            for reference, upload in places_in(request, uploads):
                reference.id = upload.on(connection, self._session.timeout).id
            blank = Blank(request, [len(payload) for payload in self._payloads])
        program = variants.get(self._session, connection, plan.new_buffers)
        return PreparedCall(program, blank, self._payloads)

    def _execute(
        self, connection: Connection, timeout: float | None
    ) -> tuple[Responses, call_pb2.CallStats]:
        return connection.handles.run(self.encode(connection), self._request_id, timeout)


def _as_window(session: Session, client: Owner, array: RemoteArray, deferred: bool) -> RemoteArray:
    """An input has a window at most, so any other view is copied, in order with the call."""
    if array._view.window and not transpose_of(array):
        return array
    recording = Recording(session, client, deferred)
    run = Run(client, recording, [recording.convert(array, keep=True)])
    copied: RemoteArray = run.start(arranged).result() if deferred else arranged(run.wait())
    return copied


def _take_data(matrix: matrix_pb2.Matrix) -> bytes:
    data = matrix.data
    matrix.ClearField("data")
    return data
