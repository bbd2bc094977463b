"""The requests that prepare and call a program."""

import copy
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from gemmd import _dtypes
from gemmd._calls.call import Call, Plan
from gemmd._calls.recording import Recording
from gemmd._calls.results import set_destination
from gemmd._graph.remote_array import Owner
from gemmd._graph.value import Slot
from gemmd._transport.connection import Connection
from gemmd._transport.framing import Piece, size_of
from gemmd._transport.messages import Responses, find
from gemmd._transport.prepared import Blank, Preparation, PreparedCall
from gemmd._transport.session import Session
from gemmd._transport.uploads import Upload, places_in
from gemmd.v1 import call_pb2, matrix_pb2, prepared_pb2


class Variants:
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

    variants: Variants
    plan: Plan
    blank: Blank
    uploads: dict[str, Upload]


class PreparedRun(Call):
    def __init__(
        self,
        session: Session,
        client: Owner,
        form: Form,
        payloads: Sequence[Piece],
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
            blank = Blank(request, list(map(size_of, self._payloads)))
        program = variants.get(self._session, connection, plan.new_buffers)
        return PreparedCall(program, blank, self._payloads)

    def _execute(
        self, connection: Connection, timeout: float | None
    ) -> tuple[Responses, call_pb2.CallStats]:
        return connection.handles.run(self.encode(connection), self._request_id, timeout)
