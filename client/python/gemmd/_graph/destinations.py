"""The arrays that a caller passes as `out`."""

import numpy as np

from gemmd import _dtypes
from gemmd._graph.host import check_plain
from gemmd._graph.remote_array import RemoteArray
from gemmd._graph.value import Slot
from gemmd._graph.view import View


def check_destination(slot: Slot) -> None:
    out = slot.out
    if out is None:
        return
    if not isinstance(out, np.ndarray | RemoteArray):
        raise TypeError(f"out must be a NumPy array or a RemoteArray, not {type(out).__name__}")
    check_plain(out)
    if slot.keep:
        raise ValueError("pass keep or out, not both")
    dtype = _dtypes.native(out.dtype)
    shape = (isinstance(out, np.ndarray) and slot.host_shape) or slot.view.shape
    if (out.shape, dtype) != (shape, slot.view.dtype):
        raise ValueError(
            f"out is {dtype} of shape {out.shape}, "
            f"but the result is {slot.view.dtype} of shape {shape}"
        )
    if (isinstance(out, RemoteArray) and out.quantized) != slot.view.quantized:
        raise TypeError("out must be a quantized RemoteArray exactly if the result is quantized")
    if isinstance(out, np.ndarray):
        if not out.flags.writeable:
            raise ValueError("out is read-only")
        return
    view = out._view
    repeats = any(x > 1 and not step for x, step in zip(view.lengths, view.strides, strict=True))
    if view.conjugated or (repeats and out.size):
        raise ValueError("out cannot be a conjugate, or a broadcast view")


def as_result(target: View, result: View) -> View | None:
    """The elements of `target` in the shape and order that the op stores them, if it can write so.

    `result` has the shape of `target`, and is a reshape or a permutation of all that the op stores.
    """
    stored = _as_stored(target, result)
    return stored if stored and not stored.transposed and not stored.backward_axes else None


def _as_stored(target: View, result: View) -> View | None:
    if result.is_whole:
        return target
    axes = sorted(range(len(result.shape)), key=lambda axis: -result.strides[axis])
    target = target.permuted(axes)
    count, rows, cols = result.stored
    for batch in (target.shape[:rank] for rank in range(len(target.shape) + 1)):
        if np.prod(batch) == count:
            return target.reshaped((*batch, rows, cols))
    return None
