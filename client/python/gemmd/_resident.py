"""Whole arrays into and out of described buffers."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from gemmd import _dtypes, _host
from gemmd._arrays import RemoteArray
from gemmd._connection import Buffer
from gemmd._operands import dtype_of
from gemmd._quantized import Quantized, parts
from gemmd._run import read, seen_through
from gemmd._view import Shape, View
from gemmd.v1 import buffer_pb2, matrix_pb2

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from gemmd._client import Client


def zeros(client: Client, shape: Shape, dtype: _dtypes.DType) -> RemoteArray:
    request = buffer_pb2.CreateBufferRequest()
    _host.describe(
        np.broadcast_to(np.zeros((1, 1), dtype), (1, 1, *shape)[-max(len(shape), 2) :]),
        request.description,
    )
    buffer, _ = _create(client, request)
    return RemoteArray(client, buffer, View.whole(dtype, shape))


def upload(client: Client, tensor: NDArray[Any] | Quantized) -> RemoteArray:
    request = buffer_pb2.CreateBufferRequest()
    quantized = isinstance(tensor, Quantized)
    if isinstance(tensor, Quantized):
        pieces = list(parts(tensor, request.description))
    else:
        pieces = [(tensor, request.description)]
    payloads = [_host.encode(np.atleast_2d(array), place) for array, place in pieces]
    buffer, matrix = _create(client, request)
    places = (matrix, matrix.scales.matrix, matrix.scales.multiplier)
    for payload, place in zip(payloads, places, strict=False):
        client._session.upload(payload, buffer.id, place.buffer.offset)
    return RemoteArray(client, buffer, View.whole(dtype_of(tensor), tensor.shape, quantized))


def get(client: Client, name: str) -> RemoteArray:
    found = _look_up(client, matrix_pb2.BufferRef(name=name))
    if not found.HasField("matrix"):
        raise TypeError(f"buffer {name!r} is plain bytes, with no type or shape")
    buffer = Buffer(client._session.connection, found.id, name)
    return RemoteArray(client, buffer, View.described_by(found.matrix))


def fetch(client: Client, array: RemoteArray) -> NDArray[Any] | Quantized:
    view = array._view
    size = math.prod(view.shape) * view.dtype.itemsize
    fits_a_reply = size <= client._session.connection.transfers.chunk_bytes
    result: NDArray[Any] | Quantized
    if view.is_matrix and not view.quantized and (view.windowed or fits_a_reply):
        result = client.convert(array)
        return result
    # Read in place, which needs no second copy on the server.
    reference = matrix_pb2.BufferRef()
    array._buffer.refer(reference)
    found = _look_up(client, reference)
    stored = View.described_by(found.matrix)
    if _layout_of(stored) != _layout_of(view):
        raise ValueError(
            f"{array.name!r} is now {stored.dtype} of shape {stored.shape}; get it again"
        )
    for part in (found.matrix, found.matrix.scales.matrix, found.matrix.scales.multiplier):
        if part.HasField("buffer"):
            part.buffer.id = found.id  # All chunks come from one version of a name.
    result = seen_through(read(client._session, found.matrix, view), view)
    return result


def _layout_of(view: View) -> tuple[object, ...]:
    return view.dtype, math.prod(view.batch), view.stored, view.quantized


def _create(
    client: Client, request: buffer_pb2.CreateBufferRequest
) -> tuple[Buffer, matrix_pb2.Matrix]:
    session = client._session
    created = session.connection.create_buffer(request, session.timeout).buffer
    return Buffer(session.connection, created.id), created.matrix


def _look_up(client: Client, reference: matrix_pb2.BufferRef) -> buffer_pb2.Buffer:
    request = buffer_pb2.GetBufferRequest(buffer=reference)
    return client._session.call(request, buffer_pb2.GetBufferResponse).buffer
