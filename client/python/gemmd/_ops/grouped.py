"""The grouped products of a mixture of experts."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gemmd import _dtypes
from gemmd._graph.operands import Destination, Operand, Tensor, as_plain, as_tensor, result_type
from gemmd._graph.value import Slot
from gemmd._graph.view import OPEN, View
from gemmd._ops.base import OperationsBase, R
from gemmd._ops.products import gemm_type, with_one_transpose
from gemmd.v1 import gemm_pb2


class GroupedProducts(OperationsBase[R]):
    def gemm_grouped(
        self,
        a: Operand,
        b: Operand | Sequence[Operand],
        *,
        group_sizes: Operand | None = None,
        expert_ids: Operand | None = None,
        weights: Operand | None = None,
        out_dtype: DTypeLike | None = None,
        keep: bool = False,
        out: Destination | None = None,
    ) -> R:
        """Multiplies each row of `a` by one of many matrices.

        Args:
            a: The rows. With `expert_ids`, one for each token or one for each pick.
            b: The matrices, as a batch or as a list of one shape.
            group_sizes: How many rows go to each matrix in turn. Any further rows give zeros.
            expert_ids: Instead, tokens x picks indices of matrices, or -1 for none. The result has
                a row for each pick, token by token. A vector has one pick for each token.
            weights: Shaped like `expert_ids`. The result then has a row for each token: the
                weighted sum of its picks.
            out_dtype: The result's type. The default is as in `gemm`.
            keep: Leaves the result on the server, as a `RemoteArray`.
            out: Receives the result.
        """
        if (group_sizes is None) == (expert_ids is None):
            raise ValueError("pass group_sizes or expert_ids, and not both")
        if weights is not None and expert_ids is None:
            raise ValueError("weights go with expert_ids, not with group_sizes")
        left = as_tensor(a)
        listed: Sequence[Any] = b if isinstance(b, list | tuple) else [b]
        rights = [as_tensor(one) for one in listed]
        if left.ndim != 2 or not rights or any(one.ndim < 2 for one in rights):
            raise ValueError(
                f"a must be a matrix and b matrices, but they have shapes {left.shape} "
                f"and {[one.shape for one in rights]}"
            )

        recorder = self._begin()
        request = gemm_pb2.GemmGroupedRequest()
        request.transpose_a = recorder.place_as_stored(left, request.a)
        for right in with_one_transpose(recorder, rights):
            place = request.b_list.add() if len(rights) > 1 else request.b
            request.transpose_b = recorder.place_as_stored(right, place)
        rows = left.shape[0]
        if group_sizes is not None:
            recorder.place(as_plain("group_sizes", group_sizes), request.group_sizes)
        elif expert_ids is not None:
            ids = _by_token(as_plain("expert_ids", expert_ids))
            recorder.place(ids, request.routing.expert_ids)
            rows = ids.shape[0]
            if weights is None:
                rows = OPEN if OPEN in ids.shape else rows * ids.shape[1]
            if weights is not None:
                factors = as_plain("weights", weights)
                if isinstance(factors, np.ndarray) and _dtypes.is_integer(factors.dtype):
                    factors = factors.astype(gemm_type(left, rights[0]))
                recorder.place(_by_token(factors), request.routing.weights)
        dtype = result_type(gemm_type(left, rights[0]), out_dtype, out)
        view = View.whole(dtype, (rows, rights[0].shape[-1]))
        slot = Slot(request.output, operator.attrgetter("d"), view, keep, out)
        return self._end(recorder, recorder.add(request, slot))[0]


def _by_token(picks: Tensor) -> Tensor:
    if picks.ndim not in (1, 2):
        raise ValueError(f"expert_ids and weights are tokens x picks, not of shape {picks.shape}")
    return picks[:, None] if picks.ndim == 1 else picks  # type: ignore[index]
