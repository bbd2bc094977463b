"""The exceptions that a failed call raises."""

import contextlib
import inspect
import itertools
import time
import traceback
import warnings
from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from gemmd import _reasons
from gemmd.wire.v1 import status_pb2

_Detail = TypeVar("_Detail", bound=Message)
_DOMAIN = "gemmd"
# Only its message tells a call that gRPC never sent from one whose connection broke.
_NEVER_SENT = ("failed to connect to all addresses", "errors resolving", "DNS resolution failed")
_NOT_RUN = (_reasons.SHUTTING_DOWN, _reasons.STREAM_EXPIRED)


class Error(Exception):
    """A call failed. `str(error)` is the server's message.

    Attributes:
        code: The gRPC status code.
        reason: A `gemmd.v1.ErrorReason` without its prefix, such as "LEASE_EXPIRED", or "".
        retry_delay: The seconds that an overloaded server asks the caller to wait, or None.
    """

    code: grpc.StatusCode = grpc.StatusCode.UNKNOWN
    reason: str = ""
    retry_delay: float | None = None
    _lost = False  # The server may have been running the call when it went away.
    _at = 0.0  # When it happened, by `time.monotonic`.
    _retried = False  # It ended a series of attempts on one replica.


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


class UnauthenticatedError(Error, PermissionError):
    """The server wants a token or a client certificate that it knows."""


class PermissionDeniedError(Error, PermissionError):
    """The call is for operators only."""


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


class DownloadWarning(UserWarning):
    """A NumPy function or a comparison had to download a large array. Each warns only once."""


_TYPES: dict[grpc.StatusCode, type[Error]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidArgumentError,
    grpc.StatusCode.OUT_OF_RANGE: OutOfRangeError,
    grpc.StatusCode.NOT_FOUND: NotFoundError,
    grpc.StatusCode.FAILED_PRECONDITION: FailedPreconditionError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ResourceExhaustedError,
    grpc.StatusCode.ABORTED: AbortedError,
    grpc.StatusCode.INTERNAL: InternalError,
    grpc.StatusCode.UNAUTHENTICATED: UnauthenticatedError,
    grpc.StatusCode.PERMISSION_DENIED: PermissionDeniedError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceededError,
}


def make_error(code: grpc.StatusCode, message: str, reason: str = "") -> Error:
    error = _TYPES.get(code, Error)(message)
    error.code = code
    error.reason = reason
    error._at = time.monotonic()
    error._lost = code == grpc.StatusCode.UNAVAILABLE and reason not in _NOT_RUN
    return error


def from_rpc_error(failure: grpc.RpcError, address: str) -> Error:
    code, details = failure.code(), failure.details() or failure.code().name
    message = details
    # This client cancels nothing: a server does, with calls that arrive as it stops.
    if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        code, message = grpc.StatusCode.UNAVAILABLE, f"gemmd at {address} is unavailable: {details}"
    info = _detail_of(failure, status_pb2.ErrorInfo)
    error = make_error(code, message, info.reason if info and info.domain == _DOMAIN else "")
    error._lost &= not details.startswith(_NEVER_SENT)
    if retry := _detail_of(failure, status_pb2.RetryInfo):
        error.retry_delay = retry.retry_delay.ToNanoseconds() / 1e9
    return error


def warn(warning: Warning) -> None:
    """Blames the line that called into this package, or into NumPy on the way."""
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    own_frames = itertools.takewhile(lambda name: name.startswith(("gemmd.", "numpy.")), modules)
    warnings.warn(warning, stacklevel=len(list(own_frames)) + 1)


def _detail_of(failure: grpc.RpcError, kind: type[_Detail]) -> _Detail | None:
    for entry in failure.trailing_metadata() or ():
        if entry.key == "grpc-status-details-bin" and isinstance(entry.value, bytes):
            with contextlib.suppress(DecodeError):  # A proxy's. The code and the message stand.
                for detail in status_pb2.Status.FromString(entry.value).details:
                    if detail.type_url == f"type.googleapis.com/google.rpc.{kind.__name__}":
                        return kind.FromString(detail.value)
    return None
