"""Whole arrays into and out of described buffers."""

import math
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray

from gemmd import _dtypes, _reasons
from gemmd._buffer import Buffer
from gemmd._calls.names import change_in
from gemmd._calls.results import read, seen_through
from gemmd._errors import NotFoundError, make_error
from gemmd._graph import host
from gemmd._graph.layouts import PACKED_ORDERS
from gemmd._graph.operands import dtype_of
from gemmd._graph.quantized import Quantized, parts
from gemmd._graph.recipes import ScaleFormat
from gemmd._graph.remote_array import Owner, RemoteArray
from gemmd._graph.view import Shape, View
from gemmd._transport import catalog
from gemmd._transport.connection import Connection
from gemmd._transport.router import Needs
from gemmd._transport.session import Session
from gemmd.v1 import buffer_pb2, matrix_pb2

_READS_OF_A_NAME = 100


def zeros(
    session: Session,
    client: Owner,
    shape: Shape,
    dtype: _dtypes.DType,
    scales: ScaleFormat | None = None,
) -> RemoteArray:
    request = buffer_pb2.CreateBufferRequest()
    host.describe(
        np.broadcast_to(np.zeros((1, 1), dtype), (1, 1, *shape)[-max(len(shape), 2) :]),
        request.description,
    )
    if scales:
        scales.fill(request.description.scales)
    view = View.whole(dtype, shape, quantized=scales is not None)
    return RemoteArray(client, _create(session, request, []), view)


def upload(session: Session, client: Owner, tensor: NDArray[Any] | Quantized) -> RemoteArray:
    request = buffer_pb2.CreateBufferRequest()
    quantized = isinstance(tensor, Quantized)
    if isinstance(tensor, Quantized):
        pieces = list(parts(tensor, request.description))
    else:
        pieces = [(tensor, request.description)]
    payloads = [host.encode(np.atleast_2d(array), place) for array, place in pieces]
    buffer = _create(session, request, payloads)
    return RemoteArray(client, buffer, View.whole(dtype_of(tensor), tensor.shape, quantized))


def overwrite(session: Session, array: RemoteArray, values: NDArray[Any]) -> None:
    """Refills the first rows of a matrix from `zeros`, taking no more memory on the server."""
    data = np.asarray(values, array.dtype)
    holder = session.router.choose(Needs(array.id))
    holder.transfers.upload(data, array.id, 0, session.timeout)


def get(session: Session, client: Owner, name: str) -> RemoteArray:
    def attempt(connection: Connection, timeout: float | None) -> RemoteArray:
        found = _look_up(connection, timeout, matrix_pb2.BufferRef(name=name))
        if not found.HasField("matrix"):
            raise TypeError(f"buffer {name!r} is plain bytes, with no type or shape")
        buffer = Buffer(found.id, name=name, writable=found.writable)
        return RemoteArray(client, buffer, View.described_by(found.matrix))

    array = session.run(Needs(names=(name,)), attempt)
    if array._buffer.writable and session.router.has_choice:
        catalog.sole_copy(session, name)
    return array


def fetch(session: Session, client: Owner, array: RemoteArray) -> NDArray[Any] | Quantized:
    view = array._view
    fits_a_reply = math.prod(view.shape) * view.dtype.itemsize <= session.chunk_bytes
    result: NDArray[Any] | Quantized
    if not view.quantized and (view.windowed or (fits_a_reply and view.window)):
        result = client.convert(array)
        return result
    reference = matrix_pb2.BufferRef()
    array._buffer.refer(reference)

    def read_in_place(
        connection: Connection, timeout: float | None
    ) -> NDArray[Any] | Quantized | None:
        """None if the server must first copy it, which it does from one version of a name."""
        for _ in range(_READS_OF_A_NAME):
            found = _look_up(connection, timeout, reference)
            if change := change_in(found, view):
                raise ValueError(change)
            if found.matrix.order in PACKED_ORDERS:
                return None
            if found.writable:  # Chunks could come from before and after another client's write.
                if not view.quantized:
                    return None
                if found.bytes <= session.fleet.limits.max_message_bytes // 2:  # No op copies it.
                    return _read_at_once(connection, session.timeout, found, view)
            for part in (found.matrix, found.matrix.scales.matrix, found.matrix.scales.multiplier):
                if part.HasField("buffer"):
                    part.buffer.id = found.id  # All chunks come from one version of a name.
            try:
                return read(connection, session.timeout, found.matrix, view)
            except NotFoundError as error:
                if not array.name or error.reason == _reasons.WRONG_INSTANCE:
                    raise
            if not view.quantized:
                return None
        message = f"{array.name!r} was published again during each of {_READS_OF_A_NAME} reads"
        raise make_error(grpc.StatusCode.ABORTED, message)

    needs = Needs(names=(array.name,), temporaries=True) if array.name else Needs(array.id)
    stored = session.run(needs, read_in_place)
    if stored is None and view.quantized:
        raise ValueError("a quantized array in a packed layout cannot be fetched; dequantize it")
    result = client.convert(array) if stored is None else seen_through(stored, view)
    return result


def _read_at_once(
    connection: Connection, timeout: float | None, found: buffer_pb2.Buffer, view: View
) -> NDArray[Any] | Quantized:
    request = buffer_pb2.ReadBufferRequest(buffer=matrix_pb2.BufferRef(id=found.id))
    data = connection.endpoint.call(request, buffer_pb2.ReadBufferResponse, timeout).data
    for part in (found.matrix, found.matrix.scales.matrix, found.matrix.scales.multiplier):
        if part.HasField("buffer"):
            part.data = data[part.buffer.offset : part.buffer.offset + host.size_in_bytes(part)]
            part.ClearField("buffer")
    return read(connection, timeout, found.matrix, view)


def _create(
    session: Session, request: buffer_pb2.CreateBufferRequest, payloads: list[NDArray[Any]]
) -> Buffer:
    """A described buffer, whose elements, scales and multiplier are the `payloads`."""

    def attempt(connection: Connection, timeout: float | None) -> Buffer:
        created = connection.create_buffer(request, timeout).buffer
        buffer, matrix = connection.adopt(created.id), created.matrix
        places = (matrix, matrix.scales.matrix, matrix.scales.multiplier)
        for payload, place in zip(payloads, places, strict=False):
            connection.transfers.upload(payload, buffer.id, place.buffer.offset, session.timeout)
        return buffer

    return session.run(Needs(keeps=True), attempt)


def _look_up(
    connection: Connection, timeout: float | None, reference: matrix_pb2.BufferRef
) -> buffer_pb2.Buffer:
    request = buffer_pb2.GetBufferRequest(buffer=reference)
    return connection.endpoint.call_once(request, buffer_pb2.GetBufferResponse, timeout).buffer
