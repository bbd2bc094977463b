"""NumPy's functions that are one matrix product, for operands of the right ranks."""

import inspect
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

# The two operands of `matmul` that give the same result, or None if there are none. An operand is
# an array of any kind that has views.
Factors: TypeAlias = tuple[Any, Any] | None

_SUBSCRIPTS = re.compile(r"([A-Za-z]{1,2}),([A-Za-z]{1,2})(?:->([A-Za-z]*))?")


def factors(
    function: Callable[..., Any], arguments: tuple[Any, ...], settings: dict[str, Any]
) -> Factors:
    """None also for a function that is no product, or has arguments such as `out`."""
    rewrite = _REWRITES.get(function)
    if rewrite is None:
        return None
    operands = [np.asarray(one) if isinstance(one, list) else one for one in arguments]
    try:
        inspect.signature(rewrite).bind(*operands, **settings)
    except TypeError:
        return None
    return rewrite(*operands, **settings)


def _rank(operand: Any) -> int:
    return getattr(operand, "ndim", 0)


def _matmul(a: Any, b: Any) -> Factors:
    return (a, b) if _rank(a) and _rank(b) else None


def _dot(a: Any, b: Any) -> Factors:
    return _matmul(a, b) if _rank(b) <= 2 else None


def _inner(a: Any, b: Any) -> Factors:
    return _matmul(a, b.T) if _rank(b) in (1, 2) else None


def _vdot(a: Any, b: Any) -> Factors:
    return (a.conj(), b) if _rank(a) == _rank(b) == 1 else None


def _outer(a: Any, b: Any) -> Factors:
    return (a[:, None], b[None]) if _rank(a) == _rank(b) == 1 else None


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Factors:
    if not {_rank(a), _rank(b)} <= {1, 2}:
        return None
    if isinstance(axes, int):
        return _outer(a, b) if axes == 0 else (a, b) if axes == 1 else None
    summed = [np.ravel(side).tolist() for side in axes]
    if [len(side) for side in summed] != [1, 1]:
        return None
    left, right = range(a.ndim)[summed[0][0]], range(b.ndim)[summed[1][0]]
    return a.T if left == 0 else a, b.T if right == 1 else b


def _einsum(subscripts: Any, a: Any, b: Any, *, optimize: object = False) -> Factors:
    found = isinstance(subscripts, str) and _SUBSCRIPTS.fullmatch(subscripts.replace(" ", ""))
    if not found:
        return None
    left, right, result = found.groups()
    if any(not len(x) == len(set(x)) == _rank(one) for x, one in ((left, a), (right, b))):
        return None
    summed = set(left) & set(right)
    kept = "".join(letter for letter in left + right if letter not in summed)
    result = "".join(sorted(kept)) if result is None else result
    if len(summed) > 1 or result not in (kept, kept[::-1]):
        return None
    if result != kept:
        a, b, left, right = b, a, right, left
    if not summed:
        return _outer(a, b)
    (letter,) = summed
    if a.shape[left.index(letter)] != b.shape[right.index(letter)]:
        return None  # It broadcasts.
    return _tensordot(a, b, (left.index(letter), right.index(letter)))


_REWRITES: dict[Callable[..., Any], Callable[..., Factors]] = {
    np.dot: _dot,
    np.einsum: _einsum,
    np.inner: _inner,
    np.outer: _outer,
    np.tensordot: _tensordot,
    np.vdot: _vdot,
    np.linalg.matmul: _matmul,
    np.linalg.outer: _outer,
    np.linalg.tensordot: _tensordot,
}
