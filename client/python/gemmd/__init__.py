"""Matrix products on a remote GPU.

Example:
    with gemmd.connect("localhost:50051") as gpu:
        weights = gpu.put(w)
        y = gpu.matmul(x, weights.T)

`gemmd.torch` has the PyTorch operators, `gemmd.dask` products of Dask arrays, and `gemmd.v1` the
generated gRPC stubs.
"""

from gemmd._aio import Aio
from gemmd._client import Client, connect
from gemmd._errors import (
    AbortedError,
    DeadlineExceededError,
    DownloadWarning,
    Error,
    FailedPreconditionError,
    InexactScalesWarning,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
)
from gemmd._futures import Futures
from gemmd._graph.host import unpack_fp4
from gemmd._graph.layouts import CuteLayout, Interleaved
from gemmd._graph.operands import Operand
from gemmd._graph.quantized import Quantized
from gemmd._graph.recipes import Orientation, Recipe
from gemmd._graph.remote_array import RemoteArray
from gemmd._graph.value import Value
from gemmd._local import local
from gemmd._ops.products import Activation
from gemmd._ops.quantization import Quantization
from gemmd._ops.search import Metric
from gemmd._ops.swizzles import Group
from gemmd._program import PreparedProgram, Program
from gemmd._table import Table

__version__ = "0.2.0"

__all__ = [
    "AbortedError",
    "Activation",
    "Aio",
    "Client",
    "CuteLayout",
    "DeadlineExceededError",
    "DownloadWarning",
    "Error",
    "FailedPreconditionError",
    "Futures",
    "Group",
    "InexactScalesWarning",
    "Interleaved",
    "InternalError",
    "InvalidArgumentError",
    "Metric",
    "NotFoundError",
    "Operand",
    "Orientation",
    "OutOfRangeError",
    "PermissionDeniedError",
    "PreparedProgram",
    "Program",
    "Quantization",
    "Quantized",
    "Recipe",
    "RemoteArray",
    "ResourceExhaustedError",
    "Table",
    "UnauthenticatedError",
    "UnavailableError",
    "Value",
    "connect",
    "local",
    "unpack_fp4",
]
