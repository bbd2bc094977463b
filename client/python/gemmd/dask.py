"""Products of Dask arrays that are too large for one GPU."""

import dataclasses
import itertools
import math
import random
import time
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import NDArray

import gemmd
from gemmd import _dtypes, _reasons, _tiling
from gemmd._calls import resident
from gemmd._graph.host import as_numpy

__all__ = ["matmul"]

_LEASE_SECONDS = 30  # How long the memory of a worker that dies stays taken.
_PAUSES = (0.02, 1.0)
_MOST_LOSSES = 2


def matmul(
    x: da.Array,
    y: da.Array,
    servers: str | Sequence[str] | None = None,
    *,
    memory: int | None = None,
    worker_memory: int = 4 << 30,
    patience: float = 600.0,
    **options: Any,
) -> da.Array:
    """`x @ y` for matrices and vectors, computed tile by tile on gemmd servers.

    It returns a lazy array, but asks the servers for their memory at once.

    Args:
        x: The left operand, or anything that `dask.array.asarray` takes.
        y: The right operand, likewise.
        servers: As the address of `gemmd.connect`. The workers must be able to reach them too.
        memory: The bytes that a task may take on a server. The default is all that is free now on
            the fullest one.
        worker_memory: The bytes of operands and result that a task may hold on its worker.
        patience: Seconds for which a task waits for a server to have room.
        options: For `gemmd.connect`, here and on the workers.
    """
    x, y = da.asarray(x), da.asarray(y)
    if not (1 <= x.ndim <= 2 and 1 <= y.ndim <= 2) or x.shape[-1] != y.shape[0]:
        raise ValueError(
            f"cannot multiply x of shape {x.shape} by y of shape {y.shape}: they must be matrices "
            "or vectors of known size, and the last axis of x as long as the first of y"
        )
    if any(map(math.isnan, x.shape + y.shape)):
        raise ValueError("the sizes of the chunks are unknown; call compute_chunk_sizes() first")
    dtype = _dtypes.promote(_dtypes.native(x.dtype), _dtypes.native(y.dtype))
    chunks = x.chunks[:-1] + y.chunks[1:]
    if not (x.size and y.size):
        return da.zeros(x.shape[:-1] + y.shape[1:], dtype=dtype, chunks=chunks)

    options = {"lease": _LEASE_SECONDS, "progress": False, **options}
    with gemmd.connect(servers, **options) as gpu:
        free = [_free_bytes(replica) for replica in gpu.replicas()]
        task = _Task(gpu.address, options, patience, *_types_on_server(dtype))
    left, right = x if x.ndim == 2 else x[None], y if y.ndim == 2 else y[:, None]
    problem = _tiling.Problem(
        m=left.shape[0],
        n=right.shape[1],
        k=left.shape[1],
        depth=max(left.chunks[1]),
        operand_bytes=task.operand_type.itemsize,
        sum_bytes=task.sum_type.itemsize,
    )
    tiling = _tiling.plan(
        problem, len(free), min(free) if memory is None else memory, worker_memory
    )
    product = _tiled_product(task, left, right, tiling).astype(dtype)
    whole = product[slice(None) if x.ndim == 2 else 0, slice(None) if y.ndim == 2 else 0]
    return whole.rechunk(chunks)


@dataclasses.dataclass(frozen=True)
class _Task:
    """Computes one tile. Its memory on a server is also what keeps other tasks from crowding in."""

    servers: str
    options: dict[str, Any] = dataclasses.field(repr=False)
    patience: float
    operand_type: _dtypes.DType
    sum_type: _dtypes.DType

    def __call__(
        self, lefts: list[NDArray[Any]], rights: list[NDArray[Any]], number: NDArray[Any]
    ) -> NDArray[Any]:
        losses = 0
        while True:
            with gemmd.connect(self.servers, **self.options) as gpu:
                arrays = self._reserve(gpu, lefts[0].shape, rights[0].shape, number.item())
                try:
                    return _accumulate(gpu, *arrays, lefts, rights)
                except (gemmd.UnavailableError, gemmd.NotFoundError):
                    losses += 1
                    if losses == _MOST_LOSSES:
                        raise

    def _reserve(
        self, gpu: gemmd.Client, left: tuple[int, ...], right: tuple[int, ...], number: int
    ) -> tuple[gemmd.RemoteArray, gemmd.RemoteArray, gemmd.RemoteArray]:
        """The tile and two panels, on the first server from the task's own that has room."""
        give_up_at = time.monotonic() + self.patience
        pause = _PAUSES[0]
        while True:
            replicas = gpu.replicas()
            for turn in range(number, number + len(replicas)):
                replica = replicas[turn % len(replicas)]
                try:
                    return (
                        replica.zeros((left[0], right[1]), self.sum_type),
                        replica.zeros(left, self.operand_type),
                        replica.zeros(right, self.operand_type),
                    )
                except gemmd.UnavailableError:
                    if len(replicas) == 1 or time.monotonic() > give_up_at:
                        raise
                except gemmd.ResourceExhaustedError as error:
                    if error.reason == _reasons.LIMIT_EXCEEDED or time.monotonic() > give_up_at:
                        raise
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _PAUSES[1])


def _accumulate(
    gpu: gemmd.Client,
    total: gemmd.RemoteArray,
    a: gemmd.RemoteArray,
    b: gemmd.RemoteArray,
    lefts: list[NDArray[Any]],
    rights: list[NDArray[Any]],
) -> NDArray[Any]:
    for left, right in zip(map(as_numpy, lefts), map(as_numpy, rights), strict=True):
        depth = len(right)
        missing = len(b) - depth  # Only the last panel can be shallower.
        resident.overwrite(
            gpu._session, a, np.pad(left, ((0, 0), (0, missing))) if missing else left
        )
        resident.overwrite(gpu._session, b, right)
        gpu.gemm(a[:, :depth], b[:depth], total, out=total)
    return total.numpy()


def _tiled_product(task: _Task, x: da.Array, y: da.Array, tiling: _tiling.Tiling) -> da.Array:
    numbers = itertools.count()
    parts = []
    for start in range(0, x.shape[1], tiling.run):
        run = slice(start, start + tiling.run)
        left = x[:, run].rechunk((tiling.height, tiling.depth))
        right = y[run].rechunk((tiling.depth, tiling.width))
        grid = (left.numblocks[0], right.numblocks[1])
        tasks = np.fromiter(numbers, int, math.prod(grid)).reshape(grid)
        parts.append(
            da.blockwise(
                task,
                "ij",
                *(left, "ik", right, "kj", da.from_array(tasks, chunks=1), "ij"),
                adjust_chunks={"i": left.chunks[0], "j": right.chunks[1]},
                align_arrays=False,
                meta=np.empty((0, 0), task.sum_type),
                token="gemmd-matmul",
            )
        )
    return parts[0] if len(parts) == 1 else da.stack(parts).sum(axis=0, dtype=task.sum_type)


def _types_on_server(result: _dtypes.DType) -> tuple[_dtypes.DType, _dtypes.DType]:
    """Those of the operands and of the partial sums, which are rounded only at the end."""
    if _dtypes.is_integer(result):
        wide = _dtypes.I64 if result.itemsize > 4 else _dtypes.I32
        return wide, wide
    _dtypes.wire_type(result)
    return result, _dtypes.promote(result, _dtypes.F32)


def _free_bytes(replica: gemmd.Client) -> int:
    info = replica.info()
    free = info.limits.max_resident_bytes - info.resident_bytes
    if quota := info.limits.max_tenant_resident_bytes:
        own = (one for one in replica.buffers() if not (one.preloaded or one.shared_memory))
        free = min(free, quota - sum(one.bytes for one in own))
    return free
