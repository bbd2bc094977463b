"""Exact search for the best rows of a table."""

import dataclasses
import itertools
import operator
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from gemmd import _dtypes
from gemmd._graph.array import Array
from gemmd._graph.operands import Operand, Tensor, as_plain, as_tensor, dtype_of, is_quantized
from gemmd._graph.recorder import Recorder, transpose_of
from gemmd._graph.value import Value
from gemmd._graph.view import OPEN
from gemmd._ops.base import OperationsBase, R, Steps, replayable
from gemmd._ops.elementwise import Elementwise
from gemmd._ops.functions import Functions
from gemmd._ops.indexing import Indexing
from gemmd._ops.products import Products
from gemmd._ops.reductions import Reductions

Metric: TypeAlias = Literal["dot", "cosine", "l2"]

MOST_HITS = 2048  # The most that the server's top-k selects.


class Searching(OperationsBase[R]):
    @replayable
    def search(
        self,
        table: Operand,
        queries: Operand,
        k: int,
        metric: Metric = "dot",
        *,
        mask: Operand | None = None,
        keep: bool = False,
    ) -> tuple[R, R]:
        """The scores and the int64 indices of the `k` best rows for each query, best first.

        Every row is compared, in one call, and ties go to the lowest index. If fewer than `k` rows
        qualify, the last places have the index -1 and the worst score: -inf, or inf for "l2". A
        row whose score is NaN does not qualify.

        Args:
            table: A matrix with one vector in each row, which may be quantized; or, except in a
                program, a `Table`.
            queries: One vector, or a matrix with one in each row.
            k: How many places each query gets. At most 2,048 rows can be found.
            metric: "dot" for the largest dot products, "cosine" for the largest cosines, or "l2"
                for the smallest Euclidean distances. A cosine with a vector of zeros is 0.
            mask: Booleans that are true for the rows that may be found: one for each row, or a row
                of them for each query.
            keep: Leaves the results on the server, as `RemoteArray`s.
        """
        rows = as_tensor(table)
        if rows.ndim != 2 or rows.shape[0] is OPEN:
            raise ValueError(f"table has shape {rows.shape}; it must be a matrix of known size")
        recorder = self._begin()
        search = _Search.of(recorder, [rows], queries, k, metric, mask)
        if metric == "dot":
            values = search.record([rows], None, keep)
        else:
            rows = search.steps.sent_once(rows)
            values = search.record([rows], squares_of(search.steps, rows), keep)
        scores, indices = self._end(recorder, values)
        return scores, indices

    @replayable
    def _search_segments(
        self,
        queries: Operand,
        k: int,
        metric: Metric,
        mask: Operand | None,
        keep: bool,
        counter: Array,
        *parts: Array,
    ) -> tuple[R, R, R]:
        """Like `search`, and also gives the `counter` as it was at that instant.

        The `parts` are each segment's rows and then their `squares_of`, with NaN for absent rows.
        """
        recorder = self._begin()
        search = _Search.of(recorder, parts[::2], queries, k, metric, mask)
        values = search.record(parts[::2], search.steps.joined(parts[1::2]), keep)
        scores, indices, count = self._end(recorder, [*values, search.steps.convert(counter)])
        return scores, indices, count


def squares_of(steps: Reductions[Value], rows: Tensor) -> Value:
    """The squared length of each row. In float64, that of no float32 vector overflows."""
    if transpose_of(rows):  # Read as it is stored, a quantized matrix needs no copy.
        return steps.reduce("sum_of_squares", rows.mT, 0, out_dtype=_dtypes.F64)
    return steps.reduce("sum_of_squares", rows, -1, out_dtype=_dtypes.F64)


class _Steps(
    Steps, Products[Value], Functions[Value], Elementwise[Value], Reductions[Value], Indexing[Value]
):
    """Records the operations that a search is made of."""

    def sent_once(self, tensor: Tensor) -> Tensor:
        """For an operand of several steps, each of which would send its own copy."""
        return self.convert(tensor) if isinstance(tensor, np.ndarray) else tensor

    def joined(self, arrays: Sequence[Array]) -> Array:
        return self.concatenate(arrays, -1) if len(arrays) > 1 else arrays[0]


@dataclasses.dataclass
class _Search:
    """Rows are ranked by a *merit*: larger for a better row, and NaN for one that does not qualify.

    Top-k puts NaN last, so such a row never displaces another, not even one with a score of -inf.

    Attributes:
        score_type: That of the result.
        merit_type: That of the arithmetic.
    """

    steps: _Steps
    queries: Any
    k: int
    metric: Metric
    mask: Any
    score_type: _dtypes.DType
    merit_type: _dtypes.DType

    @staticmethod
    def of(
        recorder: Recorder,
        segments: Sequence[Tensor],
        queries: Operand,
        k: int,
        metric: Metric,
        mask: Operand | None,
    ) -> "_Search":
        """Checks the arguments, and records nothing."""
        table, vectors = segments[0], as_plain("queries", queries)
        length, width = sum(rows.shape[0] for rows in segments), table.shape[1]
        if metric not in get_args(Metric):
            raise ValueError(f"metric is {metric!r}; it must be one of {get_args(Metric)}")
        check_k(k, length)
        if vectors.ndim not in (1, 2) or vectors.shape[-1] != width:
            raise ValueError(
                f"queries has shape {vectors.shape}; for this table it must be ({width},) "
                f"or (any, {width})"
            )
        element = _dtypes.E4M3 if is_quantized(table) else dtype_of(table)
        score_type = _dtypes.promote(_dtypes.promote(element, dtype_of(vectors)), _dtypes.F32)
        if score_type.kind != "f":
            raise TypeError(f"search takes real numbers, not {table.dtype} and {vectors.dtype}")
        allowed = None if mask is None else as_plain("mask", mask)
        if allowed is not None and allowed.dtype != np.bool_:
            raise TypeError(f"mask is {allowed.dtype}; it must be bool")
        if allowed is not None and allowed.shape not in ((length,), (*vectors.shape[:-1], length)):
            raise ValueError(
                f"mask has shape {allowed.shape}; it needs one entry for each of {length} rows, "
                "or a row of them for each query"
            )
        # |q|^2 - (2 q.x - |x|^2) cancels half of its digits, so it needs twice as many as x has.
        coarse = element.itemsize == 1 or element == _dtypes.BF16
        merit_type = _dtypes.F64 if metric == "l2" and not coarse else score_type
        return _Search(_Steps(recorder), vectors, k, metric, allowed, score_type, merit_type)

    def record(self, segments: Sequence[Tensor], squares: Array | None, keep: bool) -> list[Value]:
        """The scores and the indices."""
        steps = self.steps
        queries = self.queries if self.queries.ndim == 2 else self.queries[None]
        if self.metric != "dot" or len(segments) > 1:
            queries = steps.sent_once(queries)
        merits, indices = self._padded(*self._best(queries, segments, squares))
        found = steps.apply("equal", merits, merits)
        scores = self._scores(queries, merits)
        worst = np.inf if self.metric == "l2" else -np.inf
        values = [
            steps.where(found, scores, worst, out_dtype=self.score_type, keep=keep),
            steps.where(found, indices, -1, keep=keep),
        ]
        return values if self.queries.ndim == 2 else [value[0] for value in values]

    def _best(
        self, queries: Any, segments: Sequence[Tensor], squares: Array | None
    ) -> tuple[Value, Value]:
        """Up to k merits for each query, and their rows."""
        steps, dtype = self.steps, self.merit_type
        lengths = [rows.shape[0] for rows in segments]
        if not sum(lengths):
            nobody = np.zeros((queries.shape[1], 1), dtype)
            return steps.top_k(steps.gemm(queries, nobody, bias=[np.nan], out_dtype=dtype), 1)
        terms = None if squares is None else self._terms(squares)
        mask = self.mask
        if isinstance(mask, Array) and (mask._view.transposed or not mask._view.window):
            mask = steps.convert(mask)  # Or it would be copied among the steps below.
        starts = list(itertools.accumulate(lengths[:-1], initial=0))
        hits = []
        for rows, start, length in zip(segments, starts, lengths, strict=True):
            # The server runs these steps in tiles only if nothing is recorded between them.
            part = slice(start, start + length)
            merits = steps.gemm(
                queries,
                rows.mT,
                alpha=2 if self.metric == "l2" else 1,
                bias=None if terms is None or self.metric == "cosine" else terms[part],
                out_dtype=dtype,
            )
            if terms is not None and self.metric == "cosine":
                merits = steps.multiply(merits, terms[part])
            if mask is not None:
                merits = steps.where(mask[..., part], merits, np.nan)
            hits.append(steps.top_k(merits, min(self.k, length)))
        if len(hits) == 1:
            return hits[0]
        candidates, places = zip(*hits, strict=True)
        offsets = np.repeat(starts, [one.shape[-1] for one in places])
        best, chosen = steps.top_k(steps.joined(candidates), min(self.k, len(offsets)))
        return best, steps.take_along_axis(steps.add(steps.joined(places), offsets), chosen, -1)

    def _terms(self, squares: Array) -> Value:
        """For each row, what its products are multiplied by (for cosines) or added to."""
        if self.metric == "cosine":
            return self._inverse_lengths(squares, self.merit_type)
        factor = -1 if self.metric == "l2" else 0  # NaN stays NaN.
        return self.steps.apply("multiply", squares, factor, out_dtype=self.merit_type)

    def _padded(self, merits: Value, indices: Value) -> tuple[Value, Value]:
        """With exactly k places."""
        steps, places, held = self.steps, np.arange(self.k), merits.shape[-1]
        if held == self.k:
            return merits, indices
        sources = np.minimum(places, held - 1)
        merits = steps.where(places < held, steps.take(merits, sources, -1), np.nan)
        return merits, steps.take(indices, sources, -1)

    def _scores(self, queries: Any, merits: Value) -> Value:
        """Adds what the ranking could do without, since it is the same for all rows."""
        steps = self.steps
        if self.metric == "dot":
            return merits
        squares = squares_of(steps, queries)[:, None]
        if self.metric == "l2":
            return steps.sqrt(steps.apply("maximum", steps.subtract(squares, merits), 0))
        cosines = steps.multiply(merits, self._inverse_lengths(squares, _dtypes.F64))
        return steps.apply("minimum", steps.apply("maximum", cosines, -1), 1)

    def _inverse_lengths(self, squares: Array, dtype: _dtypes.DType) -> Value:
        steps = self.steps
        is_zero = steps.apply("equal", squares, 0)
        return steps.where(is_zero, 0, steps.apply("rsqrt", squares), out_dtype=dtype)


def check_k(k: int, length: float) -> None:
    if operator.index(k) < 1:
        raise ValueError(f"k is {k}; it must be at least 1")
    if min(k, length) > MOST_HITS:
        raise ValueError(
            f"k is {k}, but a search finds at most {MOST_HITS} rows; "
            "for more, search again with a mask that leaves out those found"
        )
