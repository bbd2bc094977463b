"""Scaled dot-product attention."""

from numpy.typing import DTypeLike

from gemmd._graph.operands import (
    Destination,
    Operand,
    Plain,
    as_plain,
    broadcast_to,
    dtype_of,
    result_type,
)
from gemmd._graph.value import OUTPUT, Slot
from gemmd._graph.view import Shape, View, broadcast
from gemmd._ops.base import OperationsBase, R, replayable
from gemmd.v1 import array_pb2


class Attending(OperationsBase[R]):
    @replayable
    def attention(
        self,
        query: Operand,
        key: Operand,
        value: Operand,
        mask: Operand | None = None,
        causal_offset: int | None = None,
        scale: float | None = None,
        *,
        out_dtype: DTypeLike | None = None,
        keep: bool = False,
        out: Destination | None = None,
    ) -> R:
        """`softmax(scale * query @ key.mT + mask) @ value`. A query that sees no key gives zeros.

        Args:
            query: Of shape (..., heads, queries, depth), or one matrix.
            key: Of shape (..., key heads, keys, depth). With fewer heads than the query, each
                serves a group of neighbouring ones. The axes before the heads are broadcast.
            value: Of shape (..., key heads, keys, width).
            mask: Broadcast to (..., heads, queries, keys). Booleans are true where a key may be
                seen, and floats are added to the scores.
            causal_offset: If given, query i sees no key after number i + causal_offset.
            scale: The default is 1 / sqrt(depth).
            out_dtype: The result's type. The default is the query's.
            keep: Leaves the result on the server, as a `RemoteArray`.
            out: Receives the result.
        """
        q, k, v = as_plain("query", query), as_plain("key", key), as_plain("value", value)
        shapes = f"query, key and value have shapes {q.shape}, {k.shape} and {v.shape}"
        if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1]:
            raise ValueError(f"{shapes}; they must be matrices, the first two of one depth")
        if k.shape[-2] != v.shape[-2]:
            raise ValueError(f"{shapes}; there must be a value for each key")
        shared = broadcast(k.shape[:-2], v.shape[:-2])
        grouped = q.ndim > 2 and shared and q.shape[-3] not in (1, shared[-1])
        if grouped and (not shared[-1] or (q.shape[-3] or 0) % shared[-1]):
            raise ValueError(f"{shapes}; the key's heads must divide the query's")
        batch = broadcast(q.shape[:-2], (*shared[:-1], 1) if grouped else shared)

        recorder = self._begin()
        recorder.require_arrays("attention")
        op = array_pb2.AttentionOp(causal_offset=causal_offset, scale=scale)
        served = _served(shared, batch)
        for tensor, own, matrix in (
            (q, batch, op.query),
            (k, served, op.key),
            (v, served, op.value),
        ):
            recorder.place(_in(recorder.apart(tensor, out), own), matrix, strided=True)
        if mask is not None:
            seen, scores = as_plain("mask", mask), (*batch, q.shape[-2], k.shape[-2])
            if broadcast(seen.shape, scores) != scores:
                raise ValueError(f"mask has shape {seen.shape}, but the scores have {scores}")
            seen = seen[(*(None,) * (2 - seen.ndim), ...)]
            recorder.place(_in(seen, _served(seen.shape[:-2], batch)), op.mask, strided=True)
        dtype = result_type(dtype_of(q), out_dtype, out)
        view = View.whole(dtype, (*batch, q.shape[-2], v.shape[-1]))
        return self._end(recorder, recorder.add(op, Slot(op.output, OUTPUT, view, keep, out)))[0]


def _served(own: Shape, batch: Shape) -> Shape:
    """The least that `own` must be broadcast to, for each member to serve neighbours in `batch`."""
    own = (1,) * (len(batch) - len(own)) + own
    last = max((axis for axis, length in enumerate(own) if length != 1), default=0)
    return batch[:last] + own[last:]


def _in(tensor: Plain, batch: Shape) -> Plain:
    return broadcast_to(tensor, batch + tensor.shape[-2:])
