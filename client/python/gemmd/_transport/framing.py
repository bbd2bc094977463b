"""Makes a message of part of an array, with one copy."""

import io
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Framer(threading.local):
    """grpcio sends only `bytes`. Joining those would hold the GIL, and fault in fresh memory.

    So each thread has NumPy refill a `BytesIO`. That hands out its own `bytes`, and copies them
    only if it is written to while they are still in use.
    """

    def __init__(self) -> None:
        self._file = io.BytesIO()

    def frame(self, head: bytes, array: NDArray[Any], start: int, count: int) -> bytes:
        """`head`, and then `count` elements from the `start`th on, in row-major order."""
        file = self._file
        file.seek(0)
        try:
            file.write(head)
        except BufferError:  # A profiler or a traceback keeps a frame, with its view of the file.
            file = self._file = io.BytesIO()
            file.write(head)
        file.seek(len(head) + count * array.itemsize - 1)
        file.write(b"\0")
        file.truncate()
        _fill(np.frombuffer(file.getbuffer(), array.dtype, count, len(head)), array, start)
        return file.getvalue()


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
