"""How an array of any rank lies in a batch of matrices, which is all that the server stores."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from types import EllipsisType
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gemmd import _dtypes
from gemmd._graph import lengths as _lengths
from gemmd._graph.lengths import is_open, packed_strides, runs
from gemmd.v1 import matrix_pb2

Shape: TypeAlias = tuple[int, ...]
Key: TypeAlias = SupportsIndex | slice | EllipsisType | None

# In a shape: a length that each call of a prepared program chooses. Arithmetic on it fails.
OPEN: Any = None

_REMEMBERED = 4096


class Window(NamedTuple):
    """A rectangle of every stored matrix, counted before the transpose."""

    row: int
    col: int
    rows: int
    cols: int
    transposed: bool


class View(NamedTuple):
    """An array whose element (i, j, ...) is number `offset + i * strides[0] + ...` of those stored.

    Attributes:
        shape: As the user sees it, with `OPEN`.
        lengths: The same as numbers, in which a huge prime stands for what is open.
        stored: The batch, rows and columns of what it is a view of.
    """

    dtype: _dtypes.DType
    shape: Shape
    lengths: Shape
    strides: Shape
    offset: int
    stored: tuple[int, int, int]
    quantized: bool = False
    conjugated: bool = False

    @staticmethod
    def whole(dtype: _dtypes.DType, shape: Shape, quantized: bool = False) -> "View":
        """All of a batch of matrices. A vector is stored as one row."""
        lengths, strides, stored = _whole(shape)
        return View(dtype, shape, lengths, strides, 0, stored, quantized)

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
    def batch(self) -> Shape:
        return self.shape[:-2]

    @property
    def layout(self) -> tuple[object, ...]:
        """What all views of one stored array have in common."""
        return self.dtype, self.stored, self.quantized

    @property
    def is_open(self) -> bool:
        return is_open(max(self.stored))

    @property
    def window(self) -> Window | None:
        """The form that every server and every operand takes, if the view has one."""
        return _window(self.lengths, self.strides, self.offset, self.stored)

    @property
    def transposed(self) -> bool:
        """Whether it is the transpose of a window."""
        window = self.window
        return window is not None and window.transposed

    @property
    def windowed(self) -> bool:
        """Whether it leaves out some of the stored elements."""
        pairs = zip(self.lengths, self.strides, strict=True)
        return math.prod(x for x, stride in pairs if stride or not x) < math.prod(self.stored)

    @property
    def is_packed(self) -> bool:
        """Whether it has just the stored elements, in their order, if in another shape."""
        size = math.prod(self.stored)
        if self.conjugated or math.prod(self.lengths) != size:
            return False
        return size <= 1 or runs(self.lengths, self.strides) == [(size, 1)]

    @property
    def is_whole(self) -> bool:
        """Whether it has the stored elements, in their stored places."""
        return not self.conjugated and self.window == (0, 0, *self.stored[1:], False)

    @property
    def backward_axes(self) -> list[int]:
        """The wire has no form for these."""
        if 0 in self.lengths:
            return []
        return [axis for axis, x in enumerate(self.strides) if x < 0 and self.lengths[axis] > 1]

    def base(self) -> "View":
        """The stored batch, with three axes."""
        view = self._arranged(self.stored, packed_strides(self.stored), 0)
        return view._replace(conjugated=False)

    def permuted(self, axes: Sequence[int]) -> "View":
        return self._arranged([self.lengths[x] for x in axes], [self.strides[x] for x in axes])

    def turned(self) -> "View":
        """With its axes in reverse. A small call often starts with this, so it is kept short."""
        dtype, shape, lengths, strides, *rest = self
        return View._make((dtype, shape[::-1], lengths[::-1], strides[::-1], *rest))

    def swapped(self) -> "View":
        """With the last two axes exchanged. A vector counts as a row."""
        view = self.indexed((None,) * (2 - len(self.shape))) if len(self.shape) < 2 else self
        rank = len(view.shape)
        return view.permuted((*range(rank - 2), rank - 1, rank - 2))

    def flipped(self, axes: Sequence[int]) -> "View":
        steps = (-1 if axis in axes else 1 for axis in range(len(self.shape)))
        return self.indexed([slice(None, None, step) for step in steps])

    def reshaped(self, shape: Shape) -> "View | None":
        """None if it takes a copy. One length may be -1."""
        if shape == self.shape:
            return self
        lengths = self._resolved(shape)
        if 0 in lengths:
            return self._arranged(lengths, packed_strides(lengths), 0)
        strides = _lengths.strides_for(lengths, runs(self.lengths, self.strides))
        return None if strides is None else self._arranged(lengths, strides)

    def seen_as(self, shape: Shape) -> "View":
        """`reshaped`, for all of a new result, whose open length may be a multiple."""
        whole = self
        if self.is_open and self.shape.count(OPEN) == shape.count(OPEN) == 1:
            own, wanted = (math.prod(filter(None, x)) for x in (self.shape, shape))
            if wanted > own:
                lengths = [x * (wanted // own) if is_open(x) else x for x in self.lengths]
                whole = self._arranged(lengths, packed_strides(lengths))
                whole = whole._replace(stored=_stored(lengths))
        view = whole.reshaped(shape)
        assert view is not None
        return view

    def broadcast_to(self, shape: Shape) -> "View":
        added = len(shape) - len(self.shape)
        if added < 0 or any(x is not OPEN and x < 0 for x in shape):
            raise ValueError(f"cannot broadcast shape {self.shape} to {shape}")
        view = self.indexed((None,) * added)
        lengths, strides = list(view.lengths), list(view.strides)
        for axis, (own, wanted) in enumerate(zip(view.shape, shape, strict=True)):
            if own != wanted:
                if own != 1 or wanted is OPEN:
                    raise ValueError(f"cannot broadcast shape {self.shape} to {shape}")
                lengths[axis], strides[axis] = wanted, 0
        return self._arranged(lengths, strides)

    def indexed(self, keys: Sequence[Key]) -> "View":
        """NumPy's basic indexing."""
        lengths, strides, offset = [], [], self.offset
        axes = zip(self.lengths, self.strides, strict=True)
        for key in _one_key_per_axis(keys, len(self.shape)):
            length, stride = (1, 0) if key is None else next(axes)
            if is_open(length):
                if key not in (slice(None), slice(None, None, 1), slice(0, None)):
                    raise IndexError("an axis of open length can only be taken whole, with `:`")
            elif isinstance(key, slice):
                selected = range(length)[key]
                offset += selected.start * stride if selected else 0
                length = len(selected)
                stride *= selected.step if length > 1 else 1
            elif key is not None:
                position = operator.index(key)
                if not -length <= position < length:
                    raise IndexError(
                        f"index {position} is out of bounds for an axis of size {length}"
                    )
                offset += position % length * stride
                continue
            lengths.append(length)
            strides.append(stride)
        return self._arranged(lengths, strides, offset)

    def may_overlap(self, other: "View") -> bool:
        """False only if two views of one stored array have no element in common."""
        if 0 in self.lengths or 0 in other.lengths:
            return False
        a, b = self.window, other.window
        if a and b:
            rows_meet = max(a.row, b.row) < min(a.row + a.rows, b.row + b.rows)
            return rows_meet and max(a.col, b.col) < min(a.col + a.cols, b.col + b.cols)
        (first, last), (other_first, other_last) = self._span(), other._span()
        return max(first, other_first) <= min(last, other_last)

    def closed(self, matrix: matrix_pb2.Matrix) -> "View":
        """With its open lengths taken from the matrix that one call has stored."""
        stored = batch_count(matrix), matrix.rows, matrix.cols
        primes = _lengths.OPEN_BATCH, _lengths.OPEN_ROWS, _lengths.OPEN_COLS
        values = {
            prime: actual // (own // prime)
            for prime, own, actual in zip(primes, self.stored, stored, strict=True)
            if is_open(own)
        }
        close = functools.partial(_lengths.substitute, values=values)
        lengths, strides = list(map(close, self.lengths)), list(map(close, self.strides))
        return self._arranged(lengths, strides, close(self.offset))._replace(stored=stored)

    def describe(self, matrix: matrix_pb2.Matrix) -> None:
        """Sets the type and shape of what is stored."""
        matrix.type = _dtypes.wire_type(self.dtype)
        matrix.batch_count, matrix.rows, matrix.cols = self.stored

    def set_window(self, message: matrix_pb2.Window) -> None:
        window = self.window
        if window and (window.rows, window.cols) != self.stored[1:]:
            message.row, message.col = window.row, window.col
            if not is_open(window.rows):
                message.rows = window.rows
            if not is_open(window.cols):
                message.cols = window.cols

    def set_view(self, message: matrix_pb2.View) -> None:
        """It has no `backward_axes`."""
        lengths, strides = (1, 1, *self.lengths), (0, 0, *self.strides)
        axes = runs(lengths[:-2], strides[:-2])
        axes += [(lengths[x], strides[x] if lengths[x] != 1 else 0) for x in (-2, -1)]
        if self.is_open and not self._follows_open_length(axes):
            raise ValueError(
                f"the server cannot follow this view of shape {self.shape}: "
                "an open length must be the outermost of what is stored"
            )
        message.shape[:] = [-1 if is_open(length) else length for length, _ in axes]
        if 0 in lengths:
            message.strides[:] = [int(is_open(length)) for length, _ in axes]
        elif not self._replace(conjugated=False).is_packed:
            message.strides[:] = [stride for _, stride in axes]
            message.offset = self.offset

    def apply(self, stored: NDArray[Any]) -> NDArray[Any]:
        """This view of a copy of everything that is stored."""
        if self.is_packed:
            return stored.reshape(self.shape)
        if 0 in self.shape:
            return np.empty(self.shape, stored.dtype)
        if window := self.window:
            row, col, rows, cols, transposed = window
            part = stored.reshape(self.stored)[:, row : row + rows, col : col + cols]
            part = (part.mT if transposed else part).reshape(self.shape)
        else:
            data, size = stored.ravel().view(np.uint8), stored.itemsize
            strides = [stride * size for stride in self.strides]
            part = np.ndarray(self.shape, stored.dtype, data, self.offset * size, strides).copy()
        return np.asarray(np.conj(part)) if self.conjugated else part

    def _arranged(
        self, lengths: Sequence[int], strides: Sequence[int], offset: int | None = None
    ) -> "View":
        return View(
            self.dtype,
            tuple([OPEN if is_open(length) else length for length in lengths]),
            tuple(lengths),
            tuple(strides),
            self.offset if offset is None else offset,
            self.stored,
            self.quantized,
            self.conjugated,
        )

    def _resolved(self, shape: Shape) -> list[int]:
        """The lengths of a reshape."""
        if [x for x in shape if x != 1] == [x for x in self.shape if x != 1]:
            own = (length for length in self.lengths if length != 1)
            return [1 if length == 1 else next(own) for length in shape]
        known = [length for length in shape if length not in (-1, OPEN)]
        size, part, unknown = math.prod(self.lengths), math.prod(known), len(shape) - len(known)
        fits = part == size if not unknown else unknown == 1 and part > 0 and size % part == 0
        if not fits or min(known, default=0) < 0:
            raise ValueError(f"cannot reshape an array of shape {self.shape} into {shape}")
        return [size // part if length in (-1, OPEN) else length for length in shape]

    def _span(self) -> tuple[int, int]:
        reaches = [(x - 1) * stride for x, stride in zip(self.lengths, self.strides, strict=True)]
        return (
            self.offset + sum(min(reach, 0) for reach in reaches),
            self.offset + sum(max(reach, 0) for reach in reaches),
        )

    def _follows_open_length(self, axes: list[tuple[int, int]]) -> bool:
        """Whether as many as stay inside the matrix, the wire's -1, is the right length."""
        opened = [axis for axis in axes if is_open(axis[0])]
        if len(opened) != 1 or self._replace(conjugated=False).is_packed:
            return len(opened) == 1
        ((length, stride),) = opened
        reach = self.offset + sum((x - 1) * step for x, step in axes if not is_open(x))
        return length * stride == math.prod(self.stored) and reach < stride < _lengths.OPEN_COLS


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


def size_of(shape: Sequence[int]) -> int:
    """The number of elements, which is open if a length is."""
    size: int = OPEN if OPEN in shape else math.prod(shape)
    return size


def batch_count(matrix: matrix_pb2.Matrix) -> int:
    return matrix.batch_count if matrix.HasField("batch_count") else 1


@functools.lru_cache(_REMEMBERED)
def _whole(shape: Shape) -> tuple[Shape, Shape, tuple[int, int, int]]:
    if shape[:-2].count(OPEN) > 1:
        raise ValueError(f"shape {shape} has more than one open length before its last two axes")
    primes = (*(_lengths.OPEN_BATCH,) * len(shape), _lengths.OPEN_ROWS, _lengths.OPEN_COLS)[2:]
    lengths = tuple(p if x is OPEN else int(x) for x, p in zip(shape, primes, strict=True))
    return lengths, packed_strides(lengths), _stored(lengths)


def _stored(lengths: Sequence[int]) -> tuple[int, int, int]:
    rows, cols = (1, 1, *lengths)[-2:]
    return math.prod(lengths[:-2]), rows, cols


@functools.lru_cache(_REMEMBERED)
def _window(
    lengths: Shape, strides: Shape, offset: int, stored: tuple[int, int, int]
) -> Window | None:
    count, height, width = stored
    *batch, rows, cols = 1, 1, *lengths
    *between, down, across = 0, 0, *strides
    empty = 0 in lengths
    if math.prod(batch) != count:
        return None
    if count > 1 and not empty and runs(batch, between) != [(count, height * width)]:
        return None
    row, col = (0, 0) if empty else divmod(offset, width)
    for transposed in (False, True):
        inside = all(
            length == extent if is_open(extent) else start + length <= extent
            for start, length, extent in ((row, rows, height), (col, cols, width))
        )
        if inside and (empty or ((rows == 1 or down == width) and (cols == 1 or across == 1))):
            return Window(row, col, rows, cols, transposed)
        rows, cols, down, across = cols, rows, across, down
    return None


def _one_key_per_axis(keys: Sequence[Key], ndim: int) -> list[SupportsIndex | slice | None]:
    missing = ndim - sum(key is not None and key is not ... for key in keys)
    ellipses = sum(key is ... for key in keys)
    if missing < 0 or ellipses > 1:
        raise IndexError(f"too many indices for an array of {ndim} dimensions")
    result: list[SupportsIndex | slice | None] = []
    for key in keys if ellipses else (*keys, ...):
        result += [slice(None)] * missing if key is ... else [key]
    return result
