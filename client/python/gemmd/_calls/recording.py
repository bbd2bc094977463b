"""A recorder whose operands go to the replicas of a session."""

from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from gemmd import _dtypes
from gemmd._graph import host
from gemmd._graph.array import Operators
from gemmd._graph.recorder import Recorder
from gemmd._transport.router import Needs
from gemmd._transport.session import Session
from gemmd._transport.uploads import Upload
from gemmd.v1 import matrix_pb2

_Response = TypeVar("_Response", bound=Message)

_SMALL_BYTES = 128 << 10
# The types whose bytes in NumPy are their bytes on the wire.
_VERBATIM = frozenset(_dtypes.TO_WIRE) - {_dtypes.E2M1}


def is_small(array: NDArray[Any]) -> bool:
    """Whether the array may travel as `array.tobytes()`, and so cheaply that its order is moot."""
    return array.nbytes <= _SMALL_BYTES and array.dtype in _VERBATIM


class InlineBudget:
    """Decides which matrices travel in one message, and which go through buffers in chunks."""

    def __init__(self, session: Session) -> None:
        self._largest = session.chunk_bytes
        self._left = session.fleet.limits.max_message_bytes // 2

    def take(self, size: int) -> bool:
        if size > self._largest or size > self._left:
            return False
        self._left -= size
        return True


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

    def _place_array(self, array: NDArray[Any], matrix: matrix_pb2.Matrix) -> None:
        if self._refer_to_shared(array, matrix):
            host.describe(array, matrix)
            self.operands.append(array)
            return
        data = host.encode(array, matrix)
        if self._inline.take(data.nbytes):
            matrix.data = np.ascontiguousarray(data).tobytes()
        else:
            self._place_upload(data, matrix.buffer)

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
