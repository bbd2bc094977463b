"""The exceptions that a failed call raises."""

import grpc
from google.protobuf.message import DecodeError

from gemmd.wire.v1 import status_pb2

_DOMAIN = "gemmd"
_ERROR_INFO = "type.googleapis.com/google.rpc.ErrorInfo"


class Error(Exception):
    """A call failed. `str(error)` is the server's message.

    Attributes:
        code: The gRPC status code.
        reason: A `gemmd.v1.ErrorReason` without its prefix, such as "LEASE_EXPIRED", or "".
    """

    code: grpc.StatusCode = grpc.StatusCode.UNKNOWN
    reason: str = ""


class InvalidArgumentError(Error, ValueError):
    """The request is wrong; the message names the field."""


class OutOfRangeError(Error, IndexError):
    """An access leaves its buffer or matrix."""


class NotFoundError(Error, LookupError):
    """The buffer is unknown, deleted, expired or from another server instance."""


class FailedPreconditionError(Error):
    """The buffer is sealed or busy, or the server was started without the feature."""


class ResourceExhaustedError(Error):
    """The request is over a limit, or the server is out of memory or overloaded."""


class AbortedError(Error):
    """The call did not run, because one that it depends on failed."""


class InternalError(Error):
    """An op failed after the call had started; destinations may have been written."""


class UnavailableError(Error, ConnectionError):
    """The server cannot be reached, or is stopping."""


class DeadlineExceededError(Error, TimeoutError):
    """The call outlasted its timeout. It may still run, and write its destinations."""


class InexactScalesWarning(UserWarning):
    """`block_scales_to_mxfp8` rounded scales down, so their values shrink by up to half.

    Attributes:
        count: How many scales were not powers of two.
    """

    count: int = 0


_TYPES: dict[grpc.StatusCode, type[Error]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidArgumentError,
    grpc.StatusCode.OUT_OF_RANGE: OutOfRangeError,
    grpc.StatusCode.NOT_FOUND: NotFoundError,
    grpc.StatusCode.FAILED_PRECONDITION: FailedPreconditionError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ResourceExhaustedError,
    grpc.StatusCode.ABORTED: AbortedError,
    grpc.StatusCode.INTERNAL: InternalError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceededError,
}


def make_error(code: grpc.StatusCode, message: str, reason: str = "") -> Error:
    error = _TYPES.get(code, Error)(message)
    error.code = code
    error.reason = reason
    return error


def from_rpc_error(error: grpc.RpcError, address: str) -> Error:
    message = error.details() or error.code().name
    if error.code() == grpc.StatusCode.UNAVAILABLE:
        message = f"gemmd at {address} is unavailable: {message}"
    return make_error(error.code(), message, reason_of(error))


def reason_of(error: grpc.RpcError) -> str:
    for entry in error.trailing_metadata() or ():
        if entry.key == "grpc-status-details-bin" and isinstance(entry.value, bytes):
            try:
                for detail in status_pb2.Status.FromString(entry.value).details:
                    if detail.type_url == _ERROR_INFO:
                        info = status_pb2.ErrorInfo.FromString(detail.value)
                        if info.domain == _DOMAIN:
                            return info.reason
            except DecodeError:
                break  # A proxy's details. The code and the message still stand.
    return ""
