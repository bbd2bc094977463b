"""Named arrays, which may be published again at any time."""

from collections.abc import Mapping

from gemmd._errors import Error, InvalidArgumentError, OutOfRangeError
from gemmd._graph.view import View
from gemmd._transport.connection import Connection
from gemmd._transport.session import Session
from gemmd.v1 import buffer_pb2

_MOST_LOOKUPS = 256


def change_in(found: buffer_pb2.Buffer, expected: View) -> str:
    """How an array differs from the one that had its name before, or "" if only in its values."""
    if not found.HasField("matrix"):
        return f"{found.name!r} is now plain bytes"
    stored = View.described_by(found.matrix)
    if stored.layout == expected.layout:
        return ""
    kind = f"quantized {stored.dtype}" if stored.quantized else stored.dtype
    return f"{found.name!r} is now {kind} of shape {stored.shape}; get it again"


def explain_republication(
    session: Session, connection: Connection, names: Mapping[str, View], error: Error
) -> None:
    """Rewords the error, if the call was refused because an array has changed under its name."""
    if isinstance(error, InvalidArgumentError | OutOfRangeError) and len(names) <= _MOST_LOOKUPS:
        for name, view in names.items():
            found = session.router.look_up(connection, name, session.timeout)
            if found and (change := change_in(found, view)):
                error.args = (f"{change} ({error})",)
                return
