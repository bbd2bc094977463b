"""The values of `Error.reason` that the client acts on, taken from the proto's `ErrorReason`."""

from gemmd.v1 import call_pb2


def name_of(reason: call_pb2.ErrorReason) -> str:
    """Empty if there is none, or if it comes from a newer server."""
    if not reason or reason not in call_pb2.ErrorReason.values():
        return ""
    return call_pb2.ErrorReason.Name(reason).removeprefix("ERROR_REASON_")


BUFFER_NOT_FOUND = name_of(call_pb2.ERROR_REASON_BUFFER_NOT_FOUND)
DEPENDENCY_FAILED = name_of(call_pb2.ERROR_REASON_DEPENDENCY_FAILED)
LIMIT_EXCEEDED = name_of(call_pb2.ERROR_REASON_LIMIT_EXCEEDED)
OUT_OF_MEMORY = name_of(call_pb2.ERROR_REASON_OUT_OF_MEMORY)
OVERLOADED = name_of(call_pb2.ERROR_REASON_OVERLOADED)
PROGRAM_NOT_FOUND = name_of(call_pb2.ERROR_REASON_PROGRAM_NOT_FOUND)
REPEATED_REQUEST = name_of(call_pb2.ERROR_REASON_REPEATED_REQUEST)
SHUTTING_DOWN = name_of(call_pb2.ERROR_REASON_SHUTTING_DOWN)
STREAM_EXPIRED = name_of(call_pb2.ERROR_REASON_STREAM_EXPIRED)
WRONG_INSTANCE = name_of(call_pb2.ERROR_REASON_WRONG_INSTANCE)
