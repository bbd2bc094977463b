"""NumPy arrays in memory that the server maps too."""

import math
import mmap
import os
import socket
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray

from gemmd import _dtypes
from gemmd._buffer import Buffer
from gemmd._errors import make_error
from gemmd._transport.connection import Connection
from gemmd.v1 import buffer_pb2, matrix_pb2

_HANDOVER_SECONDS = 5.0


class _Region(mmap.mmap):
    """A mapped buffer. Every array in it keeps it alive, as its `base`."""

    buffer: Buffer
    address: int


class SharedMemory:
    """The regions of one client. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._regions: list[weakref.ref[_Region]] = []  # Replaced, never changed.

    def allocate(
        self,
        shape: tuple[int, ...],
        dtype: _dtypes.DType,
        connection: Connection,
        timeout: float | None,
    ) -> NDArray[Any]:
        """Each array has a region of its own, so memory that a call may touch is never reused."""
        size = max(math.prod(shape) * dtype.itemsize, 1)
        request = buffer_pb2.CreateBufferRequest(bytes=size, shared_memory=True)
        reply = connection.create_buffer(request, timeout)
        buffer = connection.adopt(reply.buffer.id)
        link, descriptor = _take_over(reply.handover, connection.endpoint.name)
        try:
            region = _Region(descriptor, size)
        finally:
            os.close(descriptor)
        weakref.finalize(region, link.close)
        region.buffer = buffer
        array: NDArray[Any] = np.ndarray(shape, dtype, region)
        region.address = array.ctypes.data
        with self._lock:
            self._regions = [*(old for old in self._regions if old()), weakref.ref(region)]
        return array

    def holds_any(self, arrays: Iterable[NDArray[Any]]) -> bool:
        return bool(self._regions) and any(self._region_of(one) is not None for one in arrays)

    def refer(self, array: NDArray[Any], message: matrix_pb2.Matrix | matrix_pb2.Output) -> bool:
        """Points `message` at a batch of matrices in place, if it is shared and strides allow."""
        region = self._region_of(array)
        if region is None or not _set_strides(array, message):
            return False
        region.buffer.refer(message.buffer)
        message.buffer.offset = array.ctypes.data - region.address
        return True

    def _region_of(self, array: NDArray[Any]) -> _Region | None:
        for reference in self._regions:
            region = reference()
            if region is not None and 0 <= array.ctypes.data - region.address < len(region):
                return region
        return None


def _set_strides(array: NDArray[Any], message: matrix_pb2.Matrix | matrix_pb2.Output) -> bool:
    if not (array.size and array.flags.aligned and array.dtype.isnative):
        return False
    if array.dtype == _dtypes.E2M1:  # The server packs two to a byte; NumPy does not.
        return False
    batch = array.reshape(-1, *array.shape[-2:])
    if not np.may_share_memory(batch, array) or any(s % array.itemsize for s in batch.strides):
        return False
    count, rows, cols = batch.shape
    between, down, across = (stride // array.itemsize for stride in batch.strides)
    if count > 1 and between < 0:
        return False
    if (cols == 1 or across == 1) and (rows == 1 or down >= cols):
        message.leading_dimension = down if rows > 1 else cols
    elif (rows == 1 or down == 1) and across >= rows:
        message.order = matrix_pb2.ORDER_COLUMN_MAJOR
        message.leading_dimension = across
    else:
        return False
    if count > 1:
        message.batch_stride = between
    return True


def _take_over(
    handover: buffer_pb2.SharedMemoryHandover, address: str
) -> tuple[socket.socket, int]:
    """Returns the link whose closing deletes the buffer, and a descriptor of its memory."""
    link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    try:
        link.settimeout(_HANDOVER_SECONDS)
        link.connect("\0" + handover.socket)
        link.send(handover.ticket)
        _, (descriptor,), _, _ = socket.recv_fds(link, 1, 1)
    except (OSError, ValueError) as error:
        link.close()
        message = f"cannot map the memory of gemmd at {address}; it must run on this host"
        raise make_error(grpc.StatusCode.FAILED_PRECONDITION, message) from error
    return link, descriptor
