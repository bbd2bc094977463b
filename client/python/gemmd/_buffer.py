"""A reference to a buffer on a server."""

from typing import Protocol

from gemmd.v1 import matrix_pb2


class Keeper(Protocol):
    """Renews the leases of unnamed buffers, and deletes them in the end."""

    def hold(self, buffer_id: str) -> None: ...

    def disown(self, buffer_id: str) -> None: ...

    def release(self, buffer_id: str) -> None: ...


class Buffer:
    """With a `keeper` it is unnamed, and lives as long as this object.

    Attributes:
        writable: Whether it has a name, and yet is not sealed.
        written_by_futures: Whether any future has had it as its destination.
    """

    def __init__(
        self,
        buffer_id: str,
        *,
        name: str = "",
        writable: bool = False,
        keeper: Keeper | None = None,
    ) -> None:
        self.id = buffer_id
        self.name = name
        self.writable = writable
        self.written_by_futures = False
        self._keeper = keeper
        if keeper:
            keeper.hold(buffer_id)

    def __del__(self) -> None:
        if self._keeper:
            self._keeper.release(self.id)

    def refer(self, reference: matrix_pb2.BufferRef) -> None:
        """A named buffer goes by its name, and so stands for whatever was published last."""
        if self.name:
            reference.name = self.name
        else:
            reference.id = self.id

    def mark_published(self, name: str, writable: bool) -> None:
        self.name = name
        self.writable = writable
        if self._keeper:
            self._keeper.disown(self.id)
            self._keeper = None
