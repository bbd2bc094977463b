"""How an array of any rank lies in a batch of matrices, which is all that the server knows."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from types import EllipsisType
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gemmd import _dtypes
from gemmd.v1 import matrix_pb2

Shape: TypeAlias = tuple[int, ...]
_Axis: TypeAlias = SupportsIndex | slice | EllipsisType | None
Index: TypeAlias = _Axis | tuple[_Axis, ...]

# In a shape: a length that each call of a prepared program chooses. Arithmetic on it fails.
OPEN: Any = None


class View(NamedTuple):
    """A window of a stored batch, perhaps transposed or conjugated, seen as an array of `shape`.

    `row`, `col`, `rows` and `cols` count after the transpose. A vector is always one row, so a
    stored column is a transposed view.
    """

    dtype: _dtypes.DType
    shape: Shape
    batch: Shape
    rows: int
    cols: int
    stored: tuple[int, int]
    quantized: bool = False
    row: int = 0
    col: int = 0
    transposed: bool = False
    conjugated: bool = False

    @staticmethod
    def whole(dtype: _dtypes.DType, shape: Shape, quantized: bool = False) -> "View":
        rows, cols = (1, 1, *shape)[-2:]
        return View(dtype, shape, shape[:-2], rows, cols, (rows, cols), quantized)

    @staticmethod
    def of_input(dtype: _dtypes.DType, lengths: int | Sequence[int | None]) -> "View":
        """Only the rows of a matrix can be open, so a vector of open length is a stored column."""
        given = lengths if isinstance(lengths, Iterable) else (lengths,)
        shape = tuple(OPEN if length is None else operator.index(length) for length in given)
        if shape == (OPEN,):
            return View.whole(dtype, (OPEN, 1)).indexed((slice(None), 0))
        if OPEN in (*shape[:-2], *shape[-1:]):
            raise ValueError(f"shape is {shape}, but only the number of rows can be None")
        if any(length is not OPEN and length < 0 for length in shape):
            raise ValueError(f"shape {shape} has a negative length; None leaves the rows open")
        return View.whole(dtype, shape)

    @staticmethod
    def described_by(matrix: matrix_pb2.Matrix) -> "View":
        batch = (batch_count(matrix),) if batch_count(matrix) != 1 else ()
        dtype = _dtypes.FROM_WIRE[matrix.type]
        return View.whole(dtype, (*batch, matrix.rows, matrix.cols), matrix.HasField("scales"))

    @property
    def batch_count(self) -> int:
        return math.prod(self.batch)

    @property
    def layout(self) -> tuple[object, ...]:
        """What all views of one stored array have in common."""
        return self.dtype, self.batch_count, self.stored, self.quantized

    @property
    def is_open(self) -> bool:
        return OPEN in self.stored

    @property
    def windowed(self) -> bool:
        return (
            (self.cols, self.rows) if self.transposed else (self.rows, self.cols)
        ) != self.stored

    @property
    def is_whole(self) -> bool:
        """Whether it has the stored elements, in their stored places."""
        return not (self.transposed or self.conjugated or self.windowed)

    @property
    def is_matrix(self) -> bool:
        """Whether the server can take it as an operand: a batch of vectors has no such form."""
        return not self.batch or len(self.shape) == len(self.batch) + 2

    def as_matrix(self) -> "View":
        """The view with at least two axes, as NumPy's broadcasting would add them."""
        if len(self.shape) == len(self.batch) + 2:
            return self
        if not self.is_matrix:
            raise ValueError(
                "the product of a batch and a vector can only be fetched; "
                "to use it on the server, multiply by a matrix, such as `v[:, None]`"
            )
        return self._replace(shape=(self.rows, self.cols))

    def swapped(self) -> "View":
        """With the last two axes exchanged."""
        view = self.as_matrix()
        return view._replace(
            shape=(*view.batch, view.cols, view.rows),
            rows=view.cols,
            cols=view.rows,
            row=view.col,
            col=view.row,
            transposed=not view.transposed,
        )

    def indexed(self, index: Index) -> "View":
        """NumPy's basic indexing, as far as a window can express it."""
        view = self.as_matrix()
        keys = _one_key_per_axis(index, len(self.shape))
        if None in keys:
            return self._with_new_axis(keys)
        row_key, col_key = (0, 0, *keys)[-2:]
        row, rows = _range_of(row_key, view.rows)
        col, cols = _range_of(col_key, view.cols)
        has_rows, has_cols = isinstance(row_key, slice), isinstance(col_key, slice)
        whole_batch = all(key == slice(None) for key in keys[:-2])
        if not whole_batch or (view.batch and not (has_rows and has_cols)):
            raise IndexError("a batch takes only slices of its last two axes, as in x[..., :2, 1:]")
        shape = (*view.batch, *(rows,) * has_rows, *(cols,) * has_cols)
        view = view._replace(row=view.row + row, col=view.col + col, rows=rows, cols=cols)
        if has_rows and not has_cols:
            view = view._replace(shape=(rows, cols)).swapped()
        return view._replace(shape=shape)

    def overlaps(self, other: "View") -> bool:
        """Whether two views of one stored array have an element in common."""
        a, b = (view.swapped() if view.transposed else view for view in (self, other))
        rows_meet = max(a.row, b.row) < min(a.row + a.rows, b.row + b.rows)
        return rows_meet and max(a.col, b.col) < min(a.col + a.cols, b.col + b.cols)

    def closed(self, stored_rows: int, stored_cols: int) -> "View":
        """With its open lengths taken from the shape that is stored."""
        stored = stored_rows, stored_cols
        whole_rows, whole_cols = stored[::-1] if self.transposed else stored
        rows = whole_rows if self.rows is OPEN else self.rows
        cols = whole_cols if self.cols is OPEN else self.cols
        known = (*self.batch, rows, cols)[-len(self.shape) :]
        shape = tuple(y if x is OPEN else x for x, y in zip(self.shape, known, strict=False))
        return self._replace(shape=shape, rows=rows, cols=cols, stored=stored)

    def describe(self, matrix: matrix_pb2.Matrix) -> None:
        """Sets the type and shape of what is stored."""
        matrix.type = _dtypes.wire_type(self.dtype)
        matrix.rows, matrix.cols = self.stored
        matrix.batch_count = self.batch_count

    def set_window(self, window: matrix_pb2.Window) -> None:
        if self.windowed:
            stored = self.swapped() if self.transposed else self
            window.row, window.col = stored.row, stored.col
            if stored.rows is not OPEN:
                window.rows = stored.rows
            if stored.cols is not OPEN:
                window.cols = stored.cols

    def apply(self, stored: NDArray[Any]) -> NDArray[Any]:
        """This view of a copy of everything that is stored."""
        if not self.is_whole:
            stored = stored.reshape(self.batch_count, *self.stored)
            stored = stored.mT if self.transposed else stored
            stored = stored[:, self.row : self.row + self.rows, self.col : self.col + self.cols]
            stored = np.conj(stored) if self.conjugated else stored
        return stored.reshape(self.shape)

    def _with_new_axis(self, keys: list[SupportsIndex | slice | None]) -> "View":
        view = self.indexed(tuple(key for key in keys if key is not None))
        axes = [key for key in keys if key is None or isinstance(key, slice)]
        if len(axes) > 2:
            raise IndexError("None can only make a vector into a row or a column")
        if len(axes) == 1:
            return view._replace(shape=(1,))
        return view.as_matrix() if axes[0] is None else view.swapped()


def broadcast(*shapes: Shape) -> Shape:
    """`numpy.broadcast_shapes`, where an open length agrees with itself and with 1."""
    result = []
    for lengths in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        longer = set(lengths) - {1}
        if len(longer) > 1:
            raise ValueError(
                f"shapes {' and '.join(map(str, shapes))} cannot be broadcast together"
            )
        result.append(longer.pop() if longer else 1)
    return tuple(reversed(result))


def batch_count(matrix: matrix_pb2.Matrix) -> int:
    return matrix.batch_count if matrix.HasField("batch_count") else 1


def _one_key_per_axis(index: Index, ndim: int) -> list[SupportsIndex | slice | None]:
    keys = index if isinstance(index, tuple) else (index,)
    missing = ndim - sum(key is not None and key is not ... for key in keys)
    ellipses = sum(key is ... for key in keys)
    if missing < 0 or ellipses > 1:
        raise IndexError(f"too many indices for an array of {ndim} dimensions")
    result: list[SupportsIndex | slice | None] = []
    for key in keys if ellipses else (*keys, ...):
        if key is ...:
            result += [slice(None)] * missing
        elif key is None or isinstance(key, slice):
            result.append(key)
        elif isinstance(key, int | np.integer) and not isinstance(key, bool):
            result.append(int(key))
        else:
            raise IndexError("an array on the server takes only integers, slices, ... and None")
    return result


def _range_of(key: SupportsIndex | slice | None, extent: int) -> tuple[int, int]:
    """The start and length that `key` selects."""
    if extent is OPEN:
        if key != slice(None):
            raise IndexError("an axis of open length can only be taken whole, with `:`")
        return 0, OPEN
    if isinstance(key, slice):
        selected = range(extent)[key]
        if selected.step != 1:
            raise IndexError("an array on the server takes only slices with a step of 1")
        return selected.start, len(selected)
    position = operator.index(key or 0)
    if not -extent <= position < extent:
        raise IndexError(f"index {position} is out of bounds for an axis of size {extent}")
    return position % extent, 1
