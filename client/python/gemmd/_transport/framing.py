"""Makes a message of arrays, or of part of one, with one copy.

grpcio sends only `bytes`. Joining those would hold the GIL, and fault in fresh memory. So each
thread has NumPy refill a `BytesIO`. That hands out its own `bytes`, and copies them only if it is
written to while they are still in use.
"""

import io
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

# Less than this is quicker to copy twice than to frame.
SMALL_BYTES = 128 << 10
_MOST_KEPT_BYTES = 16 << 20
# By their sizes, the types that NumPy copies fastest.
_RAW = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64, 16: np.complex128}
WIDEST_ELEMENT = max(_RAW)


class Part(NamedTuple):
    """`size` bytes of an array's elements in row-major order, from byte `start` on."""

    array: NDArray[Any]
    start: int
    size: int


Piece: TypeAlias = bytes | Part


class _Memory(threading.local):
    def __init__(self) -> None:
        self.file = io.BytesIO()


_memory = _Memory()


def size_of(piece: Piece) -> int:
    return len(piece) if isinstance(piece, bytes) else piece.size


def as_bytes(piece: Piece) -> bytes:
    return piece if isinstance(piece, bytes) else frame([piece])


def frame(pieces: Sequence[Piece]) -> bytes:
    """The pieces end to end. They are not all empty."""
    size = sum(map(size_of, pieces))
    try:
        file = _resized(_memory.file if size <= _MOST_KEPT_BYTES else io.BytesIO(), size)
    except BufferError:  # A profiler or a traceback keeps a frame, with its view of the file.
        file = _memory.file = _resized(io.BytesIO(), size)
    _write(file.getbuffer(), pieces)
    return file.getvalue()


def _resized(file: io.BytesIO, size: int) -> io.BytesIO:
    file.seek(size - 1)
    file.write(b"\0")
    file.truncate()
    return file


def _write(message: memoryview, pieces: Sequence[Piece]) -> None:
    end = 0
    for piece in pieces:
        start, end = end, end + size_of(piece)
        if isinstance(piece, bytes):
            message[start:end] = piece
        else:
            width = piece.array.itemsize
            elements: NDArray[Any] = piece.array.view(_RAW[width])
            _fill(np.frombuffer(message[start:end], elements.dtype), elements, piece.start // width)


def _fill(part: NDArray[Any], array: NDArray[Any], start: int) -> None:
    if array.ndim == 1 or array.flags.c_contiguous:
        part[:] = array.reshape(-1)[start : start + part.size]
        return
    each = array[0].size
    while part.size:  # The end of one slice, whole ones, and the beginning of another.
        index, within = divmod(start, each)
        if within or part.size < each:
            done = min(each - within, part.size)
            _fill(part[:done], array[index], within)
        else:
            slices = array[index : index + part.size // each]
            done = slices.size
            part[:done].reshape(slices.shape)[...] = slices
        part, start = part[done:], start + done
