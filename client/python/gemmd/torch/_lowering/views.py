"""The four views of which all others are made."""

import dataclasses
from typing import Any, TypeAlias

from torch import Tensor

Shape: TypeAlias = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Reshape:
    shape: Shape

    def shape_from(self, shape: Shape) -> Shape:
        return self.shape

    def of_tensor(self, x: Tensor) -> Tensor:
        return x.reshape(self.shape)

    def of_array(self, x: Any) -> Any:
        return x.reshape(self.shape)


@dataclasses.dataclass(frozen=True)
class Permute:
    axes: tuple[int, ...]

    def shape_from(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.axes)

    def of_tensor(self, x: Tensor) -> Tensor:
        return x.permute(self.axes)

    def of_array(self, x: Any) -> Any:
        return x.transpose(*self.axes)

    def inverse(self) -> "Permute":
        return Permute(tuple(self.axes.index(axis) for axis in range(len(self.axes))))

    @staticmethod
    def swapping(rank: int, first: int = -2, second: int = -1) -> "Permute":
        axes = list(range(rank))
        if axes:
            axes[first], axes[second] = axes[second], axes[first]
        return Permute(tuple(axes))


@dataclasses.dataclass(frozen=True)
class Slice:
    axis: int
    positions: range

    def shape_from(self, shape: Shape) -> Shape:
        return with_length(shape, self.axis, len(self.positions))

    def of_tensor(self, x: Tensor) -> Tensor:
        return x[self._index()]

    def of_array(self, x: Any) -> Any:
        return x[self._index()]

    def _index(self) -> tuple[slice, ...]:
        part = self.positions
        return (*[slice(None)] * self.axis, slice(part.start, part.stop, part.step))


@dataclasses.dataclass(frozen=True)
class Expand:
    """Repeats axes of length 1. It adds no axis."""

    shape: Shape

    def shape_from(self, shape: Shape) -> Shape:
        return self.shape

    def of_tensor(self, x: Tensor) -> Tensor:
        return x.expand(self.shape)

    def of_array(self, x: Any) -> Any:
        return x.broadcast_to(self.shape)


View: TypeAlias = Reshape | Permute | Slice | Expand


def with_length(shape: Shape, axis: int, *lengths: int) -> Shape:
    """`shape` with any number of lengths in place of one axis."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape
