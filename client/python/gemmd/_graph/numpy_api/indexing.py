"""Indexing by masks and by arrays of integers."""

import math
from typing import Any, NamedTuple

import numpy as np

from gemmd._graph import downloads
from gemmd._graph.host import as_numpy
from gemmd._graph.numpy_api.base import Steps, is_remote, reshaped, stretched
from gemmd._graph.view import OPEN, Shape, broadcast, size_of


def keys_of(index: object) -> list[Any]:
    """Each is None, `...`, a slice, an int, or an array of integers or booleans."""
    return [_key(key) for key in (index if isinstance(index, tuple) else (index,))]


def is_basic(keys: list[Any]) -> bool:
    """Whether they give a view."""
    return not any(map(_is_array, keys))


def take(steps: Steps, array: Any, keys: list[Any]) -> Any:
    picks = _Picks.of(array, keys)
    flat = reshaped(steps, picks.source, picks.flat_shape)
    return steps.take(flat, picks.positions(steps), picks.axis)


def assign(steps: Steps, array: Any, keys: list[Any], values: Any) -> Any:
    """`array[keys] = values`, where the values have the array's type."""
    mask = keys[0]
    if len(keys) == 1 and is_remote(mask) and mask.dtype == bool:
        rest = array.ndim - mask.ndim
        if mask.shape == array.shape[: mask.ndim] and values.ndim <= rest and not array.quantized:
            each = stretched(values, array.shape[mask.ndim :])
            return steps.where(mask[(..., *(None,) * rest)], each, array, out=array)
    if sum(map(_is_array, keys)) > 1:  # After a failed check there, the write would still happen.
        keys = [_downloaded(key) if is_remote(key) else key for key in keys]
    picks = _Picks.of(array, keys)
    target, axis = picks.source, picks.axis
    positions = picks.positions(steps)
    before, after = picks.flat_shape[:axis], picks.flat_shape[axis + 1 :]
    updates = stretched(values, (*before, *positions.shape, *after))
    updates = reshaped(steps, updates, (*before, positions.size, *after))
    flat = reshaped(steps, target, picks.flat_shape)
    arguments = flat, reshaped(steps, positions, (positions.size,)), updates, axis
    if flat._resident:
        return steps.scatter(*arguments, out=flat)
    return steps.convert(steps.scatter(*arguments).reshape(target.shape), out=target)


class _Picks(NamedTuple):
    """`source` is a view whose axes from `axis` on are those that the `indices` are for."""

    source: Any
    axis: int
    indices: list[Any]

    @staticmethod
    def of(array: Any, keys: list[Any]) -> "_Picks":
        widths = [_width(key) for key in keys]
        spare = array.ndim - sum(widths)
        if spare < 0:
            raise IndexError(f"too many indices for an array of {array.ndim} dimensions")
        basic: list[Any] = []
        indices: dict[int, Any] = {}  # By the axis that is left after the basic keys.
        places: dict[int, int] = {}  # For each key that NumPy counts as advanced, the axes before.
        axis = read = 0
        for position, (key, width) in enumerate(zip(keys, widths, strict=True)):
            if _is_array(key) or isinstance(key, int):
                places[position] = axis
            if _is_array(key):
                parts = _nonzero(key, array.shape[read : read + width]) if _is_mask(key) else [key]
                indices.update(enumerate(parts, axis))
                basic += [slice(None)] * width or [None]
                axis += len(parts)
            else:
                basic.append(key)
                axis += spare if key is ... else not isinstance(key, int)
            read += spare if key is ... else width
        view = array[tuple(basic)]
        neighbours = max(places) - min(places) < len(places)
        first = places[min(places)] if neighbours else 0
        others = [one for one in range(view.ndim) if one not in indices]
        source = view.transpose([*others[:first], *indices, *others[first:]])
        return _Picks(source, first, list(indices.values()))

    @property
    def flat_shape(self) -> Shape:
        """With those axes as one."""
        shape, end = self.source.shape, self.axis + len(self.indices)
        return (*shape[: self.axis], size_of(shape[self.axis : end]), *shape[end:])

    def positions(self, steps: Steps) -> Any:
        """The indices along that one axis."""
        lengths = self.source.shape[self.axis : self.axis + len(self.indices)]
        try:
            shape = broadcast(*(one.shape for one in self.indices))
        except ValueError as error:
            raise IndexError(f"the index arrays' {error}") from None
        if len(lengths) == 1 and (is_remote(self.indices[0]) or OPEN in lengths):
            return self.indices[0]
        if OPEN in lengths:
            raise IndexError("an axis of open length takes an index array only by itself")
        total: Any = np.zeros((), np.int64)
        if 0 in shape:
            return np.zeros(shape, np.int64)
        for axis, (indices, length) in enumerate(zip(self.indices, lengths, strict=True)):
            stride = math.prod(lengths[axis + 1 :])
            if is_remote(indices):  # Looking them up has the server wrap and check them.
                total = steps.take(np.arange(length) * stride, indices) + total
            else:
                total = total + _wrapped(indices, length) * stride
        return total if is_remote(total) else np.asarray(total)


def _key(key: Any) -> Any:
    if key is None or key is ... or isinstance(key, slice) or type(key) is int:
        return key
    array = key if is_remote(key) else as_numpy(key)
    if isinstance(key, list | tuple) and not array.size:
        return array.astype(np.int64)
    if array.dtype.kind not in "biu":
        raise IndexError(
            f"an index cannot be {array.dtype}; it takes only integers, slices, ..., None, "
            "and arrays of integers or booleans"
        )
    return int(array) if isinstance(key, int | np.integer) and array.dtype != bool else array


def _is_array(key: object) -> bool:
    return hasattr(key, "shape")


def _is_mask(key: Any) -> bool:
    return _is_array(key) and key.dtype == bool


def _width(key: Any) -> int:
    """How many axes of the array it is for."""
    return int(key.ndim if _is_mask(key) else key is not None and key is not ...)


def _nonzero(mask: Any, shape: Shape) -> list[Any]:
    if mask.shape != shape:
        raise IndexError(f"a mask of shape {mask.shape} does not match axes of shape {shape}")
    return list(np.atleast_1d(_downloaded(mask)).nonzero())


def _downloaded(key: Any) -> Any:
    if is_remote(key) and not key._resident:
        raise TypeError(
            "a mask that is a Value would give a shape that is not known yet; use numpy.where"
        )
    with downloads.caused_by("Finding the positions that an index selects"):
        return np.asarray(key)


def _wrapped(indices: Any, length: int) -> Any:
    for extreme in (int(indices.min()), int(indices.max())):
        if not -length <= extreme < length:
            raise IndexError(f"index {extreme} is out of bounds for an axis of size {length}")
    return indices.astype(np.int64) % length
