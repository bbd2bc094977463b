"""The client."""

import functools
import inspect
import operator
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import EllipsisType
from typing import Any, Self

import grpc
import numpy as np
from numpy.typing import DTypeLike, NDArray

from gemmd import _dtypes
from gemmd._aio import Aio
from gemmd._calls import resident
from gemmd._calls.recording import Recording
from gemmd._calls.run import Run
from gemmd._errors import make_error
from gemmd._futures import Futures
from gemmd._graph.operands import Destination, Operand, as_tensor
from gemmd._graph.quantized import Quantized
from gemmd._graph.recipes import Recipe
from gemmd._graph.remote_array import RemoteArray, unwrapped
from gemmd._graph.value import Value
from gemmd._graph.view import Shape
from gemmd._ops.base import replayable
from gemmd._ops.operations import Operations
from gemmd._ops.products import Precision, Products
from gemmd._ops.search import Metric
from gemmd._ops.swizzles import Group, mxfp8_scales_size
from gemmd._program import Program
from gemmd._replay import Replays
from gemmd._table import Table, open_table
from gemmd._table_search import TableSearch
from gemmd._transport import catalog
from gemmd._transport.addresses import Addresses
from gemmd._transport.cancellation import shielded
from gemmd._transport.connection import Connection
from gemmd._transport.credentials import Credentials, File
from gemmd._transport.fleet import Fleet
from gemmd._transport.router import Needs
from gemmd._transport.session import Session
from gemmd.v1 import buffer_pb2, call_pb2, matrix_pb2, service_pb2

_DEFAULT_ADDRESS = "127.0.0.1:50051"
_matmul = inspect.unwrap(Products.matmul)  # `Client.matmul` has already looked for a replay.
_LEASE_RANGE = (1, 24 * 60 * 60)


def connect(
    address: str | Sequence[str] | None = None,
    *,
    timeout: float | None = None,
    connect_timeout: float = 5.0,
    lease: float = 600.0,
    reproducible: bool = False,
    progress: bool = True,
    token: str | None = None,
    token_file: File | None = None,
    tls: bool | None = None,
    tls_ca: File | None = None,
    tls_cert: File | None = None,
    tls_key: File | None = None,
    tls_server_name: str | None = None,
) -> "Client":
    """Connects to a gemmd server, or to its replicas.

    The arguments from `token` on default to the environment variables $GEMMD_TOKEN and so on.
    Their files are read again when they change.

    Args:
        address: "host:port" or "unix:path", or several in a sequence or joined by commas. Calls
            are balanced over them all, and over all the addresses of a DNS name. The default is
            $GEMMD_SERVER, else 127.0.0.1:50051.
        timeout: Seconds for each call, and for each chunk of a large array. The default is none.
        connect_timeout: Seconds to wait for the first answer.
        lease: Seconds for which unnamed arrays outlive this process if it dies or is cut off.
        reproducible: Runs each call alone, so that it gives the same bits on the same GPU model
            and release.
        progress: Shows a bar for long transfers when standard error is a terminal.
        token: The bearer token that names the tenant.
        token_file: A file that holds just the token.
        tls: Whether to use TLS. The default is on if any of the next four is set.
        tls_ca: The PEM certificates to trust. The default is the public authorities.
        tls_cert: The client's PEM certificate, for mutual TLS.
        tls_key: Its unencrypted PEM key.
        tls_server_name: What the server's certificate must name, if not the host in `address`.

    Raises:
        UnavailableError: No server answered.
        UnauthenticatedError: The server does not know the token or the certificate.
    """
    if not _LEASE_RANGE[0] <= lease <= _LEASE_RANGE[1]:
        raise ValueError(f"lease is {lease} s; it must be from 1 second to 24 hours")
    addresses = Addresses(address or os.environ.get("GEMMD_SERVER") or _DEFAULT_ADDRESS)
    credentials = Credentials(
        token=token,
        token_file=token_file,
        tls=tls,
        tls_ca=tls_ca,
        tls_cert=tls_cert,
        tls_key=tls_key,
        tls_server_name=tls_server_name,
    )
    connection = functools.partial(Connection, lease=lease, progress=progress)
    fleet = Fleet(addresses, credentials, connect_timeout, connection)
    files = {"token_file": token_file, "tls_ca": tls_ca, "tls_cert": tls_cert, "tls_key": tls_key}
    settings = {
        "address": addresses.text,
        "connect_timeout": connect_timeout,
        "lease": lease,
        "progress": progress,
        "tls": credentials.channel is not None,
        "tls_server_name": tls_server_name,
        **{name: str(Path(file).absolute()) for name, file in files.items() if file},
    }
    return Client(Session(fleet, lease, timeout, reproducible), Replays(), settings)


class Client(Operations[Any]):
    """A connection to a server or its replicas, made by `connect`. Thread-safe.

    An operation returns a NumPy array (a `Quantized` if it quantizes), a `RemoteArray` with
    `keep=True`, or its `out`.

    A pickle of it holds the arguments of `connect`, but never a token.
    """

    def __init__(self, session: Session, replays: Replays, settings: dict[str, Any]) -> None:
        self._session = session
        self._replays = replays
        self._settings = settings  # The arguments of `connect` that may go into a pickle.

    @property
    def address(self) -> str:
        """The address that it was connected with; for one of `replicas()`, that replica's."""
        only = self._session.router.only
        return only.endpoint.address if only else self._session.fleet.address

    def replicas(self) -> list["Client"]:
        """A client for each replica that answers. They share this one's connections."""
        session = self._session
        return [self._with(session.confined_to(one)) for one in session.router.replicas()]

    @property
    def futures(self) -> Futures:
        """The same operations without waiting, as in `gpu.futures.matmul(a, b).result()`."""
        return Futures(self._session, self, self._replays)

    @property
    def aio(self) -> Aio:
        """The same methods for asyncio, as in `await gpu.aio.matmul(a, b)`."""
        return Aio(self)

    @property
    def last_stats(self) -> call_pb2.CallStats | None:
        """Where the time of this thread's last blocking operation went, and which kernels ran."""
        return self._session.last_call.stats

    def program(self) -> Program:
        """Starts to record steps that will run as one call."""
        return Program(self._session, self)

    def with_options(
        self, *, timeout: float | EllipsisType | None = ..., reproducible: bool | None = None
    ) -> "Client":
        """A client on the same connection, with other settings. See `connect`."""
        session = self._session
        return self._with(
            session.derive(
                session.timeout if timeout is ... else timeout,
                session.reproducible if reproducible is None else reproducible,
            ),
        )

    def info(self) -> service_pb2.GetServerInfoResponse:
        """The version, backend, device, memory and limits of the server, or of any one replica."""
        request = service_pb2.GetServerInfoRequest()
        return self._session.call(request, service_pb2.GetServerInfoResponse)

    @replayable
    def matmul(
        self,
        a: Operand,
        b: Operand,
        *,
        precision: Precision = "full",
        out_dtype: DTypeLike | None = None,
        keep: bool = False,
        out: Destination | None = None,
    ) -> Any:
        left, right = as_tensor(a), as_tensor(b)
        if left.dtype not in _dtypes.WIDENED and right.dtype not in _dtypes.WIDENED:
            return _matmul(
                self, left, right, precision=precision, out_dtype=out_dtype, keep=keep, out=out
            )
        # Products have no bool or wide unsigned types, but wrapping int64 gives the same result.
        dtype = _dtypes.promote(_dtypes.native(left.dtype), _dtypes.native(right.dtype))
        carrier = _dtypes.I64 if _dtypes.is_integer(dtype) else dtype
        left, right = (x.astype(carrier) if isinstance(x, np.ndarray) else x for x in (left, right))
        stays = keep or isinstance(out, RemoteArray)
        if (dtype in _dtypes.TO_WIRE and (stays or dtype != _dtypes.BOOL)) or out_dtype is not None:
            out_dtype = dtype if out_dtype is None and out is None else out_dtype
            return _matmul(
                self, left, right, precision=precision, out_dtype=out_dtype, keep=keep, out=out
            )
        if keep or isinstance(out, RemoteArray):
            raise TypeError(f"the server cannot hold a {dtype} result; pass out_dtype")
        result = _matmul(self, left, right, out_dtype=carrier).astype(dtype)
        if out is None:
            return result
        np.copyto(out, result)
        return out

    def search(
        self,
        table: Operand | Table,
        queries: Operand,
        k: int,
        metric: Metric = "dot",
        *,
        mask: Operand | None = None,
        keep: bool = False,
    ) -> tuple[Any, Any]:
        if not isinstance(table, Table):
            return super().search(table, queries, k, metric, mask=mask, keep=keep)
        return TableSearch(table, queries, k, metric, mask, keep).wait(self)

    def put(
        self, array: Operand, name: str | None = None, *, writable: bool = False
    ) -> RemoteArray:
        """Copies an array or a `Quantized` to the server. With `name`, also `publish`es it."""
        if writable and name is None:
            raise ValueError("writable needs a name; an unnamed array can always be written")
        tensor = as_tensor(array)
        if isinstance(tensor, np.ndarray | Quantized):
            remote = resident.upload(self._session, self, tensor)
        else:
            remote = self.convert(tensor, keep=True)
        if name is not None:
            self.publish({name: remote}, writable=writable)
        return remote

    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike = np.float64) -> RemoteArray:
        """A new array of zeros on the server."""
        return resident.zeros(self._session, self, _as_shape(shape), _dtypes.native(dtype))

    def shared_zeros(
        self, shape: int | Sequence[int], dtype: DTypeLike = np.float64
    ) -> NDArray[Any]:
        """A NumPy array of zeros in memory that the server maps too.

        As an operand or `out`, it and its views cross no socket, provided that their rows or their
        columns are contiguous. Leave it alone while a call that uses it is in flight. The server
        must be on this host and run with `--shared_memory`.
        """
        element = _dtypes.native(dtype)
        _dtypes.wire_type(element)
        allocate = functools.partial(
            self._session.shared_memory.allocate, _as_shape(shape), element
        )
        return self._session.run(Needs(keeps=True), allocate)

    def fetch(self, array: RemoteArray) -> NDArray[Any] | Quantized:
        """A copy in this process. Unlike `array.numpy()`, it leaves a quantized array quantized."""
        return resident.fetch(self._session, self, unwrapped(array))

    def publish(self, arrays: Mapping[str, RemoteArray], *, writable: bool = False) -> None:
        """Names whole arrays in one atomic step, replacing any that had those names.

        They can be had with `get` by other clients, and outlive this one. They become read-only
        for good, unless `writable` lets all of the tenant's clients update them.
        """
        arrays = {name: unwrapped(array) for name, array in arrays.items()}
        request = buffer_pb2.PublishBuffersRequest()
        for name, array in arrays.items():
            if not array._view.is_whole:
                raise ValueError(f"{name!r} is a view; publish a copy, such as `gpu.put(view)`")
            request.buffers.add(id=array.id, name=name, writable=writable)
        shielded(catalog.publish, self._session, request)
        for name, array in arrays.items():
            array._buffer.mark_published(name, writable)

    def get(self, name: str) -> RemoteArray:
        """The array that was published under `name`.

        The server keeps matrices and batches of them, so a vector comes back as one row, and
        several batch axes as one.
        """
        return resident.get(self._session, self, name)

    def table(
        self,
        name: str,
        width: int | None = None,
        dtype: DTypeLike | None = None,
        *,
        quantize: Recipe | None = None,
        capacity: int = 1024,
    ) -> Table:
        """Opens a shared table for `search`. With `width`, it makes one that does not exist yet.

        Args:
            name: What all of the tenant's clients call it.
            width: The length of a row.
            dtype: The type of the elements. The default is float32, or that of `quantize`.
            quantize: "per_line", "block_1d", "mxfp8" or "mxfp4", to store rows in that recipe.
            capacity: The rows that a new table has room for before it first doubles.

        Raises:
            NotFoundError: There is no such table, and no `width`.
            ValueError: The table exists with another width, type or recipe than was given.
        """
        return open_table(self, name, width, dtype, quantize, capacity)

    def delete(self, array: str | RemoteArray | Table) -> None:
        """Deletes a table, or an array: by name, or the one that `array` is or is a view of."""
        if isinstance(array, Table):
            array._segments.delete()
            return
        reference = matrix_pb2.BufferRef()
        if isinstance(array, str):
            reference.name = array
        else:
            unwrapped(array)._buffer.refer(reference)
        catalog.delete(self._session, reference)

    def buffers(self, name_prefix: str = "") -> list[buffer_pb2.Buffer]:
        """The tenant's buffers on each replica, oldest first, and then the preloaded ones.

        With `name_prefix`, only those named so.
        """
        return catalog.buffers(self._session, name_prefix)

    def tenants(self) -> service_pb2.ListTenantsResponse:
        """Who holds memory, summed over the replicas. Only for operators."""
        return catalog.tenants(self._session)

    def mxfp8_scales_size(self, group: Group) -> int:
        """The most bytes that `block_scales_to_mxfp8` writes for `group`."""
        return mxfp8_scales_size(self._begin(), group)

    def close(self) -> None:
        """Waits for the futures in flight, deletes the unnamed arrays and disconnects."""
        self._session.fleet.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: object, traceback: object) -> None:
        self._session.fleet.close(wait=not isinstance(exception, KeyboardInterrupt))

    def __repr__(self) -> str:
        return f"Client({self.address!r})"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        session = self._session
        settings = {
            **self._settings,
            "timeout": session.timeout,
            "reproducible": session.reproducible,
        }
        replica = self.address if session.router.only else ""
        return _UnpickledClient, (settings, session.fleet.tenant, replica)

    def _with(self, session: Session) -> "Client":
        return Client(session, self._replays, self._settings)

    def _begin(self) -> Recording:
        return Recording(self._session, self)

    def _end(self, recorder: Recording, values: list[Value]) -> list[Any]:
        try:
            return Run(self, recorder, values).wait()
        finally:
            recorder.release_operands()

    def _replay(
        self, operation: Callable[..., Any], arguments: tuple[Any, ...], settings: dict[str, Any]
    ) -> Any:
        session = self._session
        if found := self._replays.find(session, self, operation, arguments, settings, False):
            return found[0].wait(session, self, found[1])
        return operation(self, *arguments, **settings)


class _UnpickledClient(Client):
    """It connects at its first use, as an error while unpickling would hang a process pool."""

    def __init__(self, settings: dict[str, Any], tenant: str, replica: str) -> None:
        self._replays = Replays()
        self._settings = settings
        self._tenant = tenant
        self._replica = replica
        self._lock = threading.Lock()
        self._connected: Session | None = None

    @property
    def _session(self) -> Session:  # type: ignore[override]
        with self._lock:
            self._connected = self._connected or self._connect()
            return self._connected

    def __reduce__(self) -> tuple[Any, ...]:
        return _UnpickledClient, (self._settings, self._tenant, self._replica)

    def _connect(self) -> Session:
        client = connect(**self._settings)
        if (tenant := client._session.fleet.tenant) != self._tenant:
            raise make_error(
                grpc.StatusCode.UNAUTHENTICATED,
                f"the pickled client was tenant {self._tenant!r}, but this process is {tenant!r}; "
                "a pickle holds no token, so use token_file or set GEMMD_TOKEN here",
            )
        for candidate in client.replicas() if self._replica else [client]:
            if self._replica in ("", candidate.address):
                return candidate._session
        raise make_error(grpc.StatusCode.UNAVAILABLE, f"gemmd at {self._replica} is unavailable")


def _as_shape(shape: int | Sequence[int]) -> Shape:
    result = tuple(map(operator.index, np.atleast_1d(shape)))
    if any(extent < 0 for extent in result):
        raise ValueError(f"shape {result} has a negative length")
    return result
