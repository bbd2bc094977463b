"""A short cut for `matmul` on small matrices, where building the request is most of the work.

Each combination of operands is recorded once in the usual way, and then kept as encoded bytes that
lack only the elements.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from gemmd import _dtypes
from gemmd._graph.remote_array import RemoteArray
from gemmd._program import Program
from gemmd._transport.endpoint import field_header
from gemmd.v1 import gemm_pb2, matrix_pb2

if TYPE_CHECKING:
    from collections.abc import Hashable

    from numpy.typing import NDArray

    from gemmd._graph.remote_array import Owner
    from gemmd._graph.view import Shape
    from gemmd._transport.router import Needs
    from gemmd._transport.session import Session

_MAX_BYTES = 128 << 10
_MAX_TEMPLATES = 1024
# The types whose bytes in NumPy are their bytes on the wire.
_TYPES = frozenset(_dtypes.TO_WIRE) - {_dtypes.E2M1}


@dataclasses.dataclass(frozen=True, slots=True)
class _Template:
    """A `GemmRequest`, cut where the elements of A and of B go, and the form of its result."""

    before_a: bytes
    before_b: bytes
    shape: Shape
    dtype: _dtypes.DType
    needs: Needs


class SmallProducts:
    """The templates of one client. Thread-safe: a race only records one twice."""

    def __init__(self) -> None:
        self._templates: dict[Hashable, _Template | None] = {}

    def matmul(self, session: Session, client: Owner, a: object, b: object) -> NDArray[Any] | None:
        """The product, or None if the operands need the general path."""
        if type(a) is not np.ndarray:
            return None
        if type(b) is np.ndarray:
            key: Hashable = (a.dtype, a.shape, b.dtype, b.shape)
        elif type(b) is RemoteArray:
            key = (a.dtype, a.shape, b._buffer.id, b._buffer.name, b._view)
        else:
            return None
        try:
            template = self._templates[key]
        except KeyError:
            if len(self._templates) >= _MAX_TEMPLATES:
                self._templates.clear()
            template = self._templates[key] = _record(session, client, a, b)
        if template is None:
            return None

        b_data = b.tobytes() if isinstance(b, np.ndarray) else b""
        request = b"".join((template.before_a, a.tobytes(), template.before_b, b_data))
        encoded = session.run(
            template.needs,
            lambda replica, timeout: replica.allocating(
                replica.endpoint.call_raw_once, "Gemm", request, timeout
            ),
        )
        reply = gemm_pb2.GemmResponse.FromString(encoded)
        session.last_call.stats = reply.stats
        return np.ndarray(template.shape, template.dtype, bytearray(reply.d.data))


def _record(
    session: Session, client: Owner, a: NDArray[Any], b: NDArray[Any] | RemoteArray
) -> _Template | None:
    limit = min(_MAX_BYTES, session.chunk_bytes)
    local = [x for x in (a, b) if isinstance(x, np.ndarray)]
    if a.ndim > 2 or b.ndim != 2 or any(x.dtype not in _TYPES or x.nbytes > limit for x in local):
        return None
    program = Program(session, client)
    result = program.matmul(
        *(np.zeros_like(x, order="C") if isinstance(x, np.ndarray) else x for x in (a, b))
    )
    if result._slot.size > limit:
        return None
    request: Any = program._recorder.steps[0]
    request.options.reproducible = session.reproducible
    before_a = _up_to_elements(request.A_FIELD_NUMBER, request.a)
    before_b = _up_to_elements(request.B_FIELD_NUMBER, request.b)
    request.ClearField("a")
    request.ClearField("b")
    before_a = request.SerializeToString() + before_a
    return _Template(before_a, before_b, result.shape, result.dtype, program._recorder.needs())


def _up_to_elements(number: int, matrix: matrix_pb2.Matrix) -> bytes:
    """Encodes field `number` with its data last, and without the data's bytes."""
    size = len(matrix.data)
    matrix.ClearField("data")
    head = matrix.SerializeToString()
    if size:
        head += field_header(matrix.DATA_FIELD_NUMBER, size)
    return field_header(number, len(head) + size) + head
