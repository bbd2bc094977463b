"""How a shared table lies in buffers, and how it grows.

A table is a *head*, which counts the ids given out, and *segments*, each as large as all before it.
No row ever moves, so growing needs no lock and cannot lose a write. Clients that need the same new
segment race to publish it, and all use the winner's. A segment exists before any id in it does.

The buffers have names, to be found and to outlive their makers, but are used by id. So a client
that is left with a deleted table gets errors, and not parts of a new table with the same name.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

import grpc
import numpy as np

from gemmd import _dtypes
from gemmd._buffer import Buffer
from gemmd._calls import resident
from gemmd._errors import NotFoundError, ResourceExhaustedError, make_error
from gemmd._graph.recipes import RECIPES, Recipe, ScaleFormat
from gemmd._graph.remote_array import Owner, RemoteArray
from gemmd._graph.view import View
from gemmd._program import Program
from gemmd._transport import catalog
from gemmd._transport.cancellation import shielded
from gemmd._transport.router import Needs
from gemmd._transport.session import Session
from gemmd.v1 import buffer_pb2, matrix_pb2

# A head is the int64 row [count, _SIGNATURE, width, type, recipe, rows of the first segment].
_SIGNATURE = int.from_bytes(b"gemmdtb1", "little")
_HEAD = View.whole(_dtypes.I64, (6,))


class Client(Owner, Protocol):
    """What a table needs of its client."""

    @property
    def _session(self) -> Session: ...

    def program(self) -> Program: ...


class Format(NamedTuple):
    """What is fixed when a table is made."""

    width: int
    dtype: _dtypes.DType
    recipe: Recipe | None
    first_rows: int


class Segment(NamedTuple):
    """The rows with the ids from `start` up to `stop`.

    Attributes:
        rows: A matrix of them.
        squares: The squared length of each as it is stored, or NaN where there is no row.
    """

    start: int
    stop: int
    rows: RemoteArray
    squares: RemoteArray


@dataclasses.dataclass(eq=False)
class Segments:
    """One client's knowledge of a table. Thread-safe: a race only repeats a lookup.

    Attributes:
        count: At most the number of ids that have been given out.
    """

    client: Client
    name: str
    head_id: str
    format: Format
    count: int = 0
    _known: tuple[Segment, ...] = ()

    @staticmethod
    def find(client: Client, name: str, everywhere: bool = False) -> "Segments | None":
        """See `catalog.sole_copy`."""
        copy = catalog.sole_copy(client._session, _head_name(name), everywhere)
        if copy is None:
            return None
        matrix, fields = copy.buffer.matrix, [0] * _HEAD.shape[0]
        if (
            copy.buffer.writable
            and matrix.type
            and View.described_by(matrix).layout == _HEAD.layout
        ):
            fields = RemoteArray(client, Buffer(copy.buffer.id), _HEAD).numpy().tolist()
        count, signature, width, dtype, recipe, first_rows = fields
        if signature != _SIGNATURE:
            raise TypeError(f"the array {_head_name(name)!r} is not the head of a table")
        recipes = {int(wire): text for text, wire in RECIPES.items()}
        form = Format(width, _dtypes.FROM_WIRE[dtype], recipes.get(recipe), first_rows)  # type: ignore[index]
        return Segments(client, name, copy.buffer.id, form, count)

    @staticmethod
    def create(client: Client, name: str, form: Format) -> None:
        """Does nothing if another client is quicker."""
        session = client._session.confined_to(catalog.place_for(client._session, name))
        recipe = RECIPES[form.recipe] if form.recipe else 0
        fields = [0, _SIGNATURE, form.width, _dtypes.wire_type(form.dtype), recipe, form.first_rows]
        head = resident.upload(session, client, np.array(fields, np.int64))
        table = Segments(client, name, head.id, form)
        table.covering(0)  # If the server cannot hold such rows, no table is left behind.
        if shielded(_publish, session, {_head_name(name): head}) != [head.id]:
            table._delete_segments()

    @property
    def counter(self) -> RemoteArray:
        """The true `count`, as an array of one element."""
        return RemoteArray(self.client, Buffer(self.head_id), _HEAD)[:1]

    def note_count(self, count: int) -> None:
        self.count = max(self.count, count)

    def covering(self, count: int) -> tuple[Segment, ...]:
        """The fewest that have room for so many ids, but at least one. It makes what is missing."""
        segments = self._known
        while not segments or segments[-1].stop < count:
            if found := self._find(len(segments)):
                segments = self._known = (*segments, found)
            else:
                self._grow(len(segments), count)
        return tuple(one for one in segments if one.start < max(count, 1))

    def delete(self) -> None:
        try:
            catalog.delete(self.client._session, matrix_pb2.BufferRef(id=self.head_id))
        except NotFoundError:
            self._delete_segments()
            raise
        self._delete_segments()

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Rewords the error of a call that failed because the table is gone."""
        try:
            yield
        except NotFoundError as error:
            if not self._look_up(id=self.head_id):
                gone = f"the table {self.name!r} has been deleted, or its server has restarted"
                error.args = (f"{gone} ({error})",)
            raise

    @property
    def _prefix(self) -> str:
        return f"{_head_name(self.name)}/{self.head_id[-16:]}/"

    def _extent(self, number: int) -> tuple[int, int]:
        stop = self.format.first_rows << number
        return stop // 2 if number else 0, stop

    def _names(self, number: int) -> list[str]:
        return [f"{self._prefix}{number}/{part}" for part in ("rows", "squares")]

    def _find(self, number: int) -> Segment | None:
        form, (start, stop) = self.format, self._extent(number)
        had_rows = start < self.count
        rows, squares = (self._look_up(name=name) for name in self._names(number))
        if not (rows and squares):
            if had_rows:
                raise make_error(grpc.StatusCode.NOT_FOUND, f"{self._names(number)[0]!r} is gone")
            return None
        matrix = View.whole(form.dtype, (stop - start, form.width), form.recipe is not None)
        vector = View.whole(_dtypes.F64, (stop - start,))
        return Segment(
            start,
            stop,
            RemoteArray(self.client, Buffer(rows.id), matrix),
            RemoteArray(self.client, Buffer(squares.id), vector),
        )

    def _grow(self, number: int, count: int) -> None:
        """Makes segments from that one on: all that so many ids need, or none."""
        client, form = self.client, self.format
        session = client._session.confined_to(client._session.router.choose(Needs(self.head_id)))
        scales = ScaleFormat(form.recipe) if form.recipe else None
        arrays: dict[str, RemoteArray] = {}
        try:
            for one in itertools.count(number):
                start, stop = self._extent(one)
                rows, squares = self._names(one)
                shape = stop - start, form.width
                arrays[rows] = resident.zeros(session, client, shape, form.dtype, scales)
                arrays[squares] = resident.zeros(session, client, shape[:1], _dtypes.F64)
                arrays[squares][:] = np.nan
                if stop >= count:
                    break
            shielded(_publish, session, arrays)
        except ResourceExhaustedError:
            if not self._find(number):  # Or another client's copy may be what took the room.
                raise
        finally:
            arrays.clear()  # An exception would keep them on the server.
        if not self._look_up(id=self.head_id):  # Whoever deleted the table may have missed these.
            self._delete_segments()
            raise make_error(grpc.StatusCode.NOT_FOUND, f"{_head_name(self.name)!r} is gone")

    def _look_up(self, **key: str) -> buffer_pb2.Buffer | None:
        request = buffer_pb2.GetBufferRequest(buffer=key)
        with contextlib.suppress(NotFoundError):
            needs = Needs(self.head_id)
            return self.client._session.call(request, buffer_pb2.GetBufferResponse, needs).buffer
        return None

    def _delete_segments(self) -> None:
        session = self.client._session
        for buffer in catalog.buffers(session, self._prefix):
            with contextlib.suppress(NotFoundError):
                catalog.delete(session, matrix_pb2.BufferRef(id=buffer.id))


def _head_name(name: str) -> str:
    return f"{name}/table"


def _publish(session: Session, arrays: Mapping[str, RemoteArray]) -> list[str]:
    """Publishes those whose names are free, deletes the others, and gives the winners' ids."""
    # Even if the reply is lost, other clients may be using them, so they are no longer this one's.
    for name, array in arrays.items():
        array._buffer.mark_published(name, writable=True)
    own = {name: array.id for name, array in arrays.items()}
    winners = [buffer.id for buffer in catalog.publish_if_absent(session, own)]
    for loser in set(own.values()).difference(winners):
        catalog.delete(session, matrix_pb2.BufferRef(id=loser))
    return winners
