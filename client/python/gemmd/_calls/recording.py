"""A recorder whose operands go to the replicas of a session."""

from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from gemmd import _dtypes
from gemmd._graph import host
from gemmd._graph.array import Operators
from gemmd._graph.recorder import Recorder
from gemmd._transport.framing import SMALL_BYTES, Part, Piece
from gemmd._transport.router import Needs
from gemmd._transport.session import Session
from gemmd._transport.uploads import Upload
from gemmd.v1 import matrix_pb2

_Response = TypeVar("_Response", bound=Message)

# Up to this size, one message is quicker than parallel chunks and the second round trip that they
# need, provided that it is framed rather than serialized.
_MOST_FRAMED_BYTES = 4 << 20
# The types whose bytes in NumPy are their bytes on the wire.
_VERBATIM = frozenset(_dtypes.TO_WIRE) - {_dtypes.E2M1}


def is_small(array: NDArray[Any]) -> bool:
    """Whether the array may travel as `array.tobytes()`, and so cheaply that its order is moot."""
    return array.nbytes <= SMALL_BYTES and array.dtype in _VERBATIM


def is_verbatim(array: NDArray[Any]) -> bool:
    """Whether it is best sent in row-major order, and needs no conversion."""
    return (array.nbytes <= SMALL_BYTES or array.flags.c_contiguous) and array.dtype in _VERBATIM


def payload_of(data: NDArray[Any], deferred: bool) -> Piece:
    """Its elements in row-major order. A blocking call reads a large array only as it is sent."""
    if deferred or data.nbytes <= SMALL_BYTES:
        return data.tobytes()
    return Part(data, 0, data.nbytes)


class InlineBudget:
    """Decides which matrices travel in one message, and which go through buffers in chunks."""

    def __init__(self, session: Session) -> None:
        self._limits = session.fleet.limits
        self._largest = session.chunk_bytes
        self._used = 0

    def take(self, size: int, framed: bool = False) -> bool:
        used, limits = self._used + size, self._limits
        if used > limits.max_message_bytes // 2:
            return False
        if size > self._largest and not (framed and used <= self._most_framed()):
            return False
        self._used = used
        return True

    def _most_framed(self) -> int:
        """The server holds a message until its reply, so it must have room for many."""
        limits = self._limits
        return min(_MOST_FRAMED_BYTES, limits.max_message_bytes // 4, limits.max_queued_bytes // 32)


class Recording(Recorder):
    """With `deferred`, the ops run after the caller may have changed its arrays.

    Attributes:
        uploads: The large operands that wait for a replica to be chosen, by their stand-in ids.
    """

    def __init__(self, session: Session, owner: Operators, deferred: bool = False) -> None:
        super().__init__(owner, session.fleet.limits)
        self.session = session
        self.uploads: dict[str, Upload] = {}
        self._inline = InlineBudget(session)
        self.deferred = deferred

    def ask(self, request: Message, response_type: type[_Response]) -> _Response:
        return self.session.call(request, response_type)

    def is_shared(self, array: NDArray[Any]) -> bool:
        return self.session.shared_memory.holds_any([array])

    def release_operands(self) -> None:
        """Lets go of the uploads now, although an exception may keep the recording alive."""
        self.operands.clear()
        for upload in self.uploads.values():
            upload.release()

    def place_input(self, array: NDArray[Any], matrix: matrix_pb2.Matrix, blocking: bool) -> Piece:
        """Like `place_array`, but returns the `data` for `matrix` to be given when it is sent."""
        data = self._place_unless_inline(array, matrix, framed=blocking)
        if data is None:
            return b""
        return payload_of(data if blocking else np.ascontiguousarray(data), not blocking)

    def _place_array(self, array: NDArray[Any], matrix: matrix_pb2.Matrix) -> None:
        data = self._place_unless_inline(array, matrix, framed=False)
        if data is not None:
            matrix.data = np.ascontiguousarray(data).tobytes()

    def _place_unless_inline(
        self, array: NDArray[Any], matrix: matrix_pb2.Matrix, framed: bool
    ) -> NDArray[Any] | None:
        """Returns the elements, if they are to travel in the message."""
        if self._refer_to_shared(array, matrix):
            host.describe(array, matrix)
            self.operands.append(array)
            return None
        data = host.encode(array, matrix)
        if self._inline.take(data.nbytes, framed):
            return data
        self._place_upload(data, matrix.buffer)
        return None

    def _place_upload(self, data: NDArray[Any], reference: matrix_pb2.BufferRef) -> None:
        upload, session = Upload(data), self.session
        if self.deferred and not session.router.has_choice:  # Sending it now saves a copy.
            self._refer(session.run(Needs(), upload.on), reference)
            return
        if self.deferred:
            upload.detach()
        reference.id = f"upload {len(self.uploads)}"
        self.uploads[reference.id] = upload

    def _refer_to_shared(
        self, array: NDArray[Any], message: matrix_pb2.Matrix | matrix_pb2.Output
    ) -> bool:
        shared = self.session.shared_memory.refer(array, message)
        if shared:
            self.footprint.ids[message.buffer.id] = None
        return shared
