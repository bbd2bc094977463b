"""A table that many processes update and search."""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any, NoReturn

import grpc
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from gemmd import _dtypes, _reasons
from gemmd._errors import make_error
from gemmd._graph.array import Array
from gemmd._graph.host import as_numpy
from gemmd._graph.operands import Operand, as_plain
from gemmd._graph.recipes import Recipe, ScaleFormat
from gemmd._ops.search import squares_of
from gemmd._segments import Client, Format, Segment, Segments

_PLAIN_TYPES = (_dtypes.F64, _dtypes.F32, _dtypes.F16, _dtypes.BF16)
_RECIPES = ("per_line", "block_1d", "mxfp8", "mxfp4")  # Those whose rows share no scale.


class Table:
    """Rows on the server that all of a tenant's clients can change and `search`. Thread-safe.

    `Client.table` makes or opens one. Each row has an id, which a search gives as its index. Each
    change is atomic: a search sees all of it or none. `len(table)` counts the rows.

    A table can be pickled. It stays until `Client.delete`, or until the server restarts.
    """

    def __init__(self, segments: Segments) -> None:
        self._segments = segments

    @property
    def name(self) -> str:
        """What `Client.table` finds it by."""
        return self._segments.name

    @property
    def width(self) -> int:
        """The length of a row."""
        return self._segments.format.width

    @property
    def dtype(self) -> _dtypes.DType:
        """The type of the elements; the narrow one, if the table is quantized."""
        return self._segments.format.dtype

    def add(self, rows: Operand) -> Any:
        """Adds a matrix of rows and returns their ids, or one vector and returns its id.

        The ids are consecutive, and higher than all earlier ones. The first is 0.
        """
        matrix, shape = self._checked_rows(rows)
        with self._segments.explained():
            ids = np.arange(len(matrix), dtype=np.int64) + self._reserve(len(matrix))
            self._write(ids, matrix)
        return ids.reshape(shape)[()]

    def replace(self, ids: ArrayLike, rows: Operand) -> None:
        """Stores rows under ids that `add` has given. That also brings back a removed id."""
        matrix, shape = self._checked_rows(rows)
        if np.shape(ids) != shape:
            raise ValueError(f"ids has shape {np.shape(ids)}, but these rows need {shape}")
        with self._segments.explained():
            self._write(self._checked_ids(ids), matrix)

    def remove(self, ids: ArrayLike) -> None:
        """Takes rows out, if they are still there. Their memory stays, for `replace` to use."""
        with self._segments.explained():
            program = self._segments.client.program()
            for segment, _, places in self._by_segment(self._checked_ids(ids)):
                absent = np.full(len(places), np.nan)
                program.scatter(segment.squares, places, absent, 0, out=segment.squares)
            program.run()

    def __len__(self) -> int:
        table = self._segments
        with table.explained():
            while True:
                program, segments = table.client.program(), table.covering(table.count)
                squares = program.concatenate([one.squares for one in segments], 0)
                present = program.reduce("sum", program.apply("equal", squares, squares), 0)
                rows, count = program.run(present, program.convert(table.counter))
                table.note_count(count.item())
                if count.item() <= segments[-1].stop:
                    return int(rows)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(
            "a Table is not an array: it serves only as the table of a search, outside a program"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (dataclasses.replace(self._segments, _known=()),)

    def __repr__(self) -> str:
        return f"Table({self.name!r}, width={self.width}, dtype={self.dtype})"

    def _checked_rows(self, rows: Operand) -> tuple[NDArray[Any] | Array, tuple[int, ...]]:
        """As a matrix, and the shape of their ids."""
        given = as_plain("rows", rows)
        if given.ndim not in (1, 2) or given.shape[-1] != self.width:
            raise ValueError(
                f"rows has shape {given.shape}; for this table it must be ({self.width},) "
                f"or (any, {self.width})"
            )
        if not _dtypes.holds_kind(_dtypes.F64, _dtypes.native(given.dtype)):
            raise TypeError(f"rows is {given.dtype}; a table holds real numbers")
        matrix = given if given.ndim == 2 else given[None]
        if isinstance(matrix, np.ndarray):
            with np.errstate(over="ignore"):
                matrix = matrix.astype(self._input_type, copy=False)
            if not (finite := np.isfinite(matrix).all(axis=1)).all():
                raise ValueError(f"row {finite.argmin()} of rows is not finite in {matrix.dtype}")
        return matrix, given.shape[:-1]

    def _checked_ids(self, ids: ArrayLike) -> NDArray[np.int64]:
        given, table = as_numpy(ids).ravel(), self._segments
        if not given.size:
            return given.astype(np.int64)
        if given.dtype.kind not in "iu":
            raise TypeError(f"ids is {given.dtype}; it must hold integers")
        if given.max() >= table.count:
            table.note_count(table.counter.numpy().item())
        for extreme in (given.min(), given.max()):
            if not 0 <= extreme < table.count:
                raise IndexError(
                    f"{extreme} is no id of {self.name!r}, which has given {table.count}"
                )
        return given.astype(np.int64)

    @property
    def _input_type(self) -> _dtypes.DType:
        return _dtypes.F32 if self._segments.format.recipe else self.dtype

    def _reserve(self, wanted: int) -> int:
        """The first of so many new ids. None is given out before there is room for its row."""
        table = self._segments
        while True:
            room = table.covering(table.count + wanted)[-1].stop
            program = table.client.program()
            before = program.convert(table.counter)
            after = program.add(before, wanted)
            fits = program.apply("less_equal", after, room)
            program.where(fits, after, before, out=table.counter)
            first = int(program.run(before).item())
            if first + wanted <= room:
                table.note_count(first + wanted)
                return first
            table.note_count(first)

    def _write(self, ids: NDArray[np.int64], rows: NDArray[Any] | Array) -> None:
        program = self._segments.client.program()
        if rows.dtype != self._input_type:
            rows = program.convert(rows, self._input_type)
        for segment, chosen, places in self._by_segment(ids):
            if len(chosen) == len(ids):
                part = rows
            else:
                part = (
                    rows[chosen] if isinstance(rows, np.ndarray) else program.take(rows, chosen, 0)
                )
            program.scatter(segment.rows, places, part, 0, out=segment.rows)
            squares = squares_of(program, program.take(segment.rows, places, 0))
            program.scatter(segment.squares, places, squares, 0, out=segment.squares)
        program.run()

    def _by_segment(
        self, ids: NDArray[np.int64]
    ) -> Iterator[tuple[Segment, NDArray[np.intp], NDArray[np.int64]]]:
        """Each segment that has some of the ids, with their positions in `ids` and in itself."""
        for segment in self._segments.covering(int(ids.max(initial=0)) + 1):
            chosen = np.flatnonzero((segment.start <= ids) & (ids < segment.stop))
            if chosen.size:
                yield segment, chosen, ids[chosen] - segment.start


def open_table(
    client: Client,
    name: str,
    width: int | None,
    dtype: DTypeLike | None,
    recipe: Recipe | None,
    capacity: int,
) -> Table:
    """See `Client.table`."""
    element = None if dtype is None else _dtypes.native(dtype)
    while not (found := Segments.find(client, name)):
        if width is None:
            message = f"there is no table {name!r}; pass its width to make it"
            raise make_error(grpc.StatusCode.NOT_FOUND, message, _reasons.BUFFER_NOT_FOUND)
        form = _format(operator.index(width), element, recipe, operator.index(capacity))
        if not Segments.find(client, name, everywhere=True):
            Segments.create(client, name, form)
    asked = {"width": width, "dtype": element, "quantize": recipe}
    for (argument, given), actual in zip(asked.items(), found.format, strict=False):
        if given is not None and given != actual:
            raise ValueError(f"the table {name!r} exists with {argument}={actual}, not {given}")
    return Table(found)


def _format(
    width: int, dtype: _dtypes.DType | None, recipe: Recipe | None, capacity: int
) -> Format:
    if min(width, capacity) < 1:
        raise ValueError(f"width is {width} and capacity {capacity}; each must be at least 1")
    if recipe is not None and recipe not in _RECIPES:
        raise ValueError(f"quantize is {recipe!r}; a table takes one of {_RECIPES}")
    if dtype is None:
        dtype = ScaleFormat(recipe).default_element_type if recipe else _dtypes.F32
    if recipe is None and dtype not in _PLAIN_TYPES:
        names = ", ".join(one.name for one in _PLAIN_TYPES)
        raise TypeError(f"dtype is {dtype}; without quantize, a table holds {names}")
    return Format(width, dtype, recipe, capacity)
