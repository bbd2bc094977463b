"""NumPy's functions that come to one matrix product."""

import collections
import operator
import re
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gemmd import _dtypes
from gemmd._graph.numpy_api import ufuncs
from gemmd._graph.numpy_api.base import Steps, operand, require, reshaped
from gemmd._graph.numpy_api.reductions import REDUCTIONS
from gemmd._graph.view import size_of

_TERM = r"([A-Za-z]*(?:\.\.\.)?[A-Za-z]*)"
_SUBSCRIPTS = re.compile(f"{_TERM},{_TERM}(?:->{_TERM})?")


def _factors(a: object, b: object) -> tuple[Any, Any]:
    return operand(a, quantized=True), operand(b, quantized=True)


def _contract(
    steps: Steps,
    a: Any,
    b: Any,
    summed: tuple[Sequence[int], Sequence[int]],
    batch: tuple[Sequence[int], Sequence[int]] = ((), ()),
) -> Any:
    """The result has the batch axes, then the other axes of `a`, then those of `b`."""
    if [a.shape[x] for x in summed[0]] != [b.shape[x] for x in summed[1]]:
        raise ValueError(f"axes {summed} of shapes {a.shape} and {b.shape} differ in length")
    matrices: list[Any] = []
    kept = []
    for array, inner, outer in zip((a, b), summed, batch, strict=True):
        free = [axis for axis in range(array.ndim) if axis not in (*inner, *outer)]
        groups = [*([axis] for axis in outer), *((inner, free) if matrices else (free, inner))]
        shape = tuple(size_of([array.shape[axis] for axis in group]) for group in groups)
        moved = array.transpose([axis for group in groups for axis in group])
        require(moved.shape == shape or not getattr(array, "quantized", False))
        matrices.append(reshaped(steps, moved, shape))
        kept += [array.shape[axis] for axis in free]
    product = steps.matmul(*matrices)
    return product.reshape((*product.shape[:-2], *kept))


def _matmul(steps: Steps, a: object, b: object, /) -> Any:
    return steps.matmul(*_factors(a, b))


def _dot(steps: Steps, a: Any, b: Any) -> Any:
    a, b = _factors(a, b)
    if not a.ndim or not b.ndim:
        return ufuncs.record(steps, np.multiply, operand(a), operand(b))
    if b.ndim <= 2:
        return steps.matmul(a, b)
    return _contract(steps, a, b, ([a.ndim - 1], [b.ndim - 2]))


def _inner(steps: Steps, a: Any, b: Any, /) -> Any:
    a, b = _factors(a, b)
    return _dot(steps, a, b.mT if b.ndim > 1 else b)


def _vdot(steps: Steps, a: Any, b: Any, /) -> Any:
    a, b = (reshaped(steps, operand(one), (-1,)) for one in (a, b))
    return steps.matmul(a.conj(), b)


def _outer(steps: Steps, a: Any, b: Any) -> Any:
    a, b = (reshaped(steps, operand(one), (-1,)) for one in (a, b))
    return steps.matmul(a[:, None], b[None])


def _outer_of_vectors(steps: Steps, a: Any, b: Any, /) -> Any:
    require(operand(a).ndim == operand(b).ndim == 1)
    return _outer(steps, a, b)


def _tensordot(steps: Steps, a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = _factors(a, b)
    if not np.iterable(axes):
        axes = range(-operator.index(axes), 0), range(operator.index(axes))
    left, right = (list(side) if np.iterable(side) else side for side in axes)
    summed = normalize_axis_tuple(left, a.ndim), normalize_axis_tuple(right, b.ndim)
    return _contract(steps, a, b, summed)


def _einsum(steps: Steps, subscripts: Any, a: Any, b: Any, /, *, optimize: object = False) -> Any:
    require(isinstance(subscripts, str))
    a, b = _factors(a, b)
    left, right, result = _labels(subscripts, a.ndim, b.ndim)
    dtype = _dtypes.promote(_dtypes.native(a.dtype), _dtypes.native(b.dtype))
    a, left = _without_lone_axes(steps, a, left, right + result, dtype)
    b, right = _without_lone_axes(steps, b, right, left + result, dtype)
    summed = [label for label in left if label not in result]
    batch = [label for label in left if label in right and label in result]
    require(all(a.shape[left.index(x)] == b.shape[right.index(x)] for x in summed))

    def axes(labels: list[str]) -> tuple[list[int], list[int]]:
        return [left.index(x) for x in labels], [right.index(x) for x in labels]

    order = batch + [label for label in left + right if label not in batch + summed]
    product = _contract(steps, a, b, axes(summed), axes(batch))
    return product.transpose([order.index(label) for label in result])


def _labels(subscripts: str, left_rank: int, right_rank: int) -> tuple[str, str, str]:
    """A character for each axis of the operands and the result. Digits stand for an ellipsis."""
    found = _SUBSCRIPTS.fullmatch(subscripts.replace(" ", ""))
    require(found)
    left, right, result = found.groups()  # type: ignore[union-attr]

    def spelled(term: str, rank: int) -> str:
        return term.replace("...", string.digits[: max(rank + 3 - len(term), 0)][::-1])

    left, right = spelled(left, left_rank), spelled(right, right_rank)
    counts = collections.Counter(left + right)
    dots = "".join(sorted(filter(str.isdigit, counts), reverse=True))
    if result is None:
        result = "..." + "".join(sorted(x for x in counts if counts[x] == 1 and x.isalpha()))
    result = result.replace("...", dots)
    # NumPy takes the diagonals, and words the errors.
    require((len(left), len(right)) == (left_rank, right_rank))
    require(all(len(term) == len(set(term)) for term in (left, right, result)))
    require(set(dots) <= set(result) <= set(counts))
    return left, right, result


def _without_lone_axes(
    steps: Steps, array: Any, labels: str, elsewhere: str, dtype: _dtypes.DType
) -> tuple[Any, str]:
    """Sums over the axes whose labels occur nowhere else."""
    lone = tuple(axis for axis, label in enumerate(labels) if label not in elsewhere)
    if not lone:
        return array, labels
    require(dtype != _dtypes.BOOL)
    total = REDUCTIONS[np.sum](steps, operand(array), lone, dtype)
    return total, "".join(label for label in labels if label in elsewhere)


PRODUCTS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.dot: _dot,
    np.einsum: _einsum,
    np.inner: _inner,
    np.outer: _outer,
    np.tensordot: _tensordot,
    np.vdot: _vdot,
    np.linalg.matmul: _matmul,
    np.linalg.outer: _outer_of_vectors,
    np.linalg.tensordot: _tensordot,
}
