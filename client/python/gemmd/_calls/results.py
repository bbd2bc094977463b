"""Where the results of a recording go, and how they become arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from gemmd import _dtypes
from gemmd._calls.recording import InlineBudget
from gemmd._errors import InexactScalesWarning, warn
from gemmd._graph import host
from gemmd._graph.operands import Destination
from gemmd._graph.quantized import Quantized, read_quantized
from gemmd._graph.recorder import Recorder
from gemmd._graph.remote_array import Owner, RemoteArray
from gemmd._graph.value import Slot, Value
from gemmd._graph.view import View, batch_count
from gemmd._transport.connection import Connection, set_lease
from gemmd._transport.messages import Responses
from gemmd._transport.session import Session
from gemmd.v1 import matrix_pb2, swizzle_pb2


class _Wanted(NamedTuple):
    """A `Value`, less the reference that would keep its program alive."""

    slot: Slot
    view: View
    out: Destination | None


class Results:
    """The `values` of a recording as it is now. It leaves the other results with only a name.

    Attributes:
        count: The number of values.
        fetched: The results that the reply must hold, or name a new buffer for.
    """

    def __init__(self, recorder: Recorder, values: Sequence[Value]) -> None:
        fetchable = map(recorder.fetchable, values)
        self._wanted = [_Wanted(one._slot, one._view, one._out) for one in fetchable]
        asked_for = {wanted.slot for wanted in self._wanted if wanted.out is None}
        if any(slot.written for slot in asked_for):
            raise ValueError("a view of a result that went to `out` cannot be fetched; read `out`")
        self.count = len(values)
        self.fetched: list[Slot] = []
        for slot in recorder.slots:
            if slot in asked_for or (slot.out is not None and not slot.written):
                self.fetched.append(slot)
            elif not slot.written:
                slot.output.ClearField("destination")
                recorder.name(slot)
        self._whole_reply = all(x.typed and (x.out is None or x.written) for x in recorder.slots)

    def verbatim(self) -> list[tuple[Slot, View]] | None:
        """The values, if each is just the `data` of a result and the reply holds nothing else."""
        if self._whole_reply and all(map(_is_verbatim, self._wanted)):
            return [(slot, view) for slot, view, _ in self._wanted]
        return None

    def in_new_buffers(self, session: Session, open_rows: int = 0) -> frozenset[Slot]:
        """The results that stay on the server, or are too large for the reply."""
        inline = InlineBudget(session)
        return frozenset(
            slot for slot in self.fetched if slot.keep or not inline.take(slot.size(open_rows))
        )

    def read(
        self, session: Session, client: Owner, connection: Connection, responses: Responses
    ) -> list[Any]:
        """One result for each value."""
        matrices = {slot: slot.locate(responses[slot.step]) for slot in self.fetched}
        # Every new buffer gets its owner before anything can fail.
        buffers = {
            slot: connection.adopt(matrix.buffer.id)
            for slot, matrix in matrices.items()
            if matrix.HasField("buffer")
        }
        stored = {
            slot: read(connection, session.timeout, _as_stored(matrix, slot), slot.view)
            for slot, matrix in matrices.items()
            if not slot.keep
        }
        for slot, result in stored.items():
            if isinstance(slot.out, np.ndarray):
                np.copyto(slot.out, seen_through(result, slot.view).reshape(slot.out.shape))
        for response in responses.values():
            if isinstance(response, swizzle_pb2.BlockScalesToMxfp8Response):
                _warn_of_inexact_scales(response.inexact_scales)

        results: list[Any] = []
        for slot, view, out in self._wanted:
            if out is not None:
                results.append(out)
                continue
            matrix = matrices[slot]
            closed = view.closed(matrix) if slot.view.is_open else view
            if slot.keep:
                # Scales take their recipe's type, whichever one-byte type they came in.
                closed = closed._replace(dtype=_dtypes.FROM_WIRE[matrix.type])
                results.append(RemoteArray(client, buffers[slot], closed))
            else:
                results.append(_on_host(stored[slot], slot, closed))
        return results

    def discard(self, connection: Connection, responses: Responses) -> None:
        """Deletes the new buffers of a reply that nobody will read."""
        for slot in self.fetched:
            if buffer_id := slot.locate(responses[slot.step]).buffer.id:
                connection.adopt(buffer_id)


def set_destination(output: matrix_pb2.Output, slot: Slot, new_buffer: bool, lease: float) -> None:
    if new_buffer:
        set_lease(output.new_buffer.lease, lease, temporary=not slot.keep)
    else:
        output.reply = matrix_pb2.ENCODING_DATA


def read(
    connection: Connection, timeout: float | None, matrix: matrix_pb2.Matrix, view: View
) -> NDArray[Any] | Quantized:
    """All that is stored in a result or a described buffer, of which `view` is a view."""

    def read_part(part: matrix_pb2.Matrix) -> NDArray[Any]:
        if part.HasField("buffer"):
            size = host.size_in_bytes(part)
            data = connection.transfers.download(part.buffer.id, part.buffer.offset, size, timeout)
        else:
            data = np.frombuffer(bytearray(part.data), np.uint8)
        return host.decode(part, data)

    if view.quantized:
        batch = view.batch if view.window else (batch_count(matrix),)
        return read_quantized(matrix, batch, read_part)
    return read_part(matrix).view(view.dtype)


def seen_through(stored: NDArray[Any] | Quantized, view: View) -> Any:
    """Applies a view to what `read` returned."""
    if isinstance(stored, np.ndarray):
        return view.apply(stored)
    if view.windowed or not view.window or view.batch != stored.shape[:-2]:
        raise ValueError("part of a quantized array cannot be fetched; dequantize it instead")
    return stored.mT if view.transposed else stored


def _as_stored(matrix: matrix_pb2.Matrix, slot: Slot) -> matrix_pb2.Matrix:
    """Describes each matrix of a packed result as one row, with its padding."""
    if slot.packed_shape:
        matrix.rows, matrix.cols = 1, slot.packed_shape[-1]
        matrix.order, matrix.leading_dimension = matrix_pb2.ORDER_ROW_MAJOR, 0
    return matrix


def _is_verbatim(wanted: _Wanted) -> bool:
    """Whether its `data` in a reply is all of it, with the bytes that NumPy would give it."""
    slot, view, out = wanted
    plain = not (slot.packed_shape or view.quantized or view.dtype == _dtypes.E2M1)
    return plain and out is None and view.is_packed and not view.is_open


def _on_host(stored: NDArray[Any] | Quantized, slot: Slot, view: View) -> Any:
    if slot.packed_shape:
        if not view.is_whole:
            raise ValueError("a view of a packed result cannot be fetched")
        return cast("NDArray[Any]", stored).reshape(slot.packed_shape)
    result = seen_through(stored, view)
    if slot.host_shape and view.is_whole:
        result = result.reshape(slot.host_shape)
    return result if result.ndim else result[()]


def _warn_of_inexact_scales(count: int) -> None:
    if count:
        warning = InexactScalesWarning(
            f"{count} block scales are not powers of two; their values shrink by up to half"
        )
        warning.count = count
        warn(warning)
