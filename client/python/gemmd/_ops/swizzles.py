"""Rearranging scales for the tensor cores. Arrays have Transformer Engine's stored shapes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gemmd import _dtypes
from gemmd._graph.array import Array
from gemmd._graph.operands import Destination, Operand, as_plain, dtype_of
from gemmd._graph.quantized import scales_for_wire
from gemmd._graph.recipes import ORIENTATIONS, RECIPES, Orientation, ScaleFormat
from gemmd._graph.recorder import Recorder
from gemmd._graph.value import Locator, Slot
from gemmd._graph.view import View
from gemmd._ops.base import OperationsBase, R
from gemmd.v1 import swizzle_pb2

ByteRecipe: TypeAlias = Literal["mxfp8", "mxfp4", "nvfp4"]
BlockRecipe: TypeAlias = Literal["block_1d", "block_2d"]

_Request: TypeAlias = (
    swizzle_pb2.SwizzleScalesRequest
    | swizzle_pb2.UnswizzleScalesRequest
    | swizzle_pb2.BlockScalesToMxfp8Request
)


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """The shapes of several matrices whose scales lie back to back in one flat array.

    Attributes:
        count: The number of members.
        rows: The rows of every member's data. With `member_rows` on the server, a bound on their
            sum.
        cols: Likewise for the columns.
        member_rows: The rows of each member, if they vary: integers, or int64 on the server.
        member_cols: Likewise for the columns.
        tight: Whether a swizzle's input has no padding between members on its outer stored axis.
    """

    count: int
    _: dataclasses.KW_ONLY
    rows: int = 0
    cols: int = 0
    member_rows: Operand | None = None
    member_cols: Operand | None = None
    tight: bool = False


_Shapes: TypeAlias = tuple[int, int] | Sequence[tuple[int, int]] | Group


class Swizzles(OperationsBase[R]):
    def swizzle_scales(
        self,
        scales: Operand | Sequence[Operand],
        shape: _Shapes,
        recipe: ByteRecipe,
        orientation: Orientation = "rowwise",
        *,
        unchecked: bool = False,
        keep: bool = False,
        out: Destination | Sequence[Destination] | None = None,
    ) -> Any:
        """Rearranges compact one-byte scales into the tensor cores' tiles, with zeros for padding.

        Args:
            scales: The scales, with or without their padding; leading axes are a batch. A list of
                them, with a list as `shape`, gives a list.
            shape: The rows and columns of the data that they belong to, or a `Group`.
            recipe: Which elements share a scale.
            orientation: Which way the blocks run.
            unchecked: Takes the padded shape from `scales`, which must be whole tiles. `shape`
                still decides what is zeroed.
            keep: Leaves the result on the server, as a `RemoteArray`.
            out: Receives the result.

        Returns:
            The tiles, in the padded shape and the type of `scales`; a group's as a flat array.
        """
        source = ScaleFormat(recipe, orientation)
        request = swizzle_pb2.SwizzleScalesRequest(
            recipe=RECIPES[recipe], orientation=ORIENTATIONS[orientation], unchecked=unchecked
        )
        target = dataclasses.replace(source, layout="swizzled")
        step = _Rearrangement(request, source, target, keep, unchecked)
        return self._rearrange(step, scales, shape, out)

    def unswizzle_scales(
        self,
        scales: Operand | Sequence[Operand],
        shape: _Shapes,
        recipe: ByteRecipe,
        orientation: Orientation = "rowwise",
        *,
        keep: bool = False,
        out: Destination | Sequence[Destination] | None = None,
    ) -> Any:
        """The inverse of `swizzle_scales`: compact scales with their padding."""
        target = ScaleFormat(recipe, orientation)
        request = swizzle_pb2.UnswizzleScalesRequest(
            recipe=RECIPES[recipe], orientation=ORIENTATIONS[orientation]
        )
        source = dataclasses.replace(target, layout="swizzled")
        step = _Rearrangement(request, source, target, keep)
        return self._rearrange(step, scales, shape, out)

    def block_scales_to_mxfp8(
        self,
        scales: Operand | Sequence[Operand],
        shape: _Shapes,
        recipe: BlockRecipe,
        *,
        keep: bool = False,
        out: Destination | Sequence[Destination] | None = None,
    ) -> Any:
        """Turns row-wise float32 block scales into swizzled MXFP8 scales, as uint8.

        The arguments are those of `swizzle_scales`. Each scale becomes its exponent, so one that
        is not a power of two is rounded down, with an `InexactScalesWarning`.
        """
        source, target = ScaleFormat(recipe), ScaleFormat("mxfp8", layout="swizzled")
        request = swizzle_pb2.BlockScalesToMxfp8Request(recipe=RECIPES[recipe])
        step = _Rearrangement(request, source, target, keep)
        return self._rearrange(step, scales, shape, out)

    def _rearrange(self, step: "_Rearrangement", scales: Any, shape: _Shapes, out: Any) -> Any:
        recorder = self._begin()
        is_list = not isinstance(shape, Group) and not (shape and np.ndim(shape[0]) == 0)
        if isinstance(shape, Group):
            slots = [step.group(recorder, scales, shape, out)]
        else:
            entries: Any = (scales, shape, out) if is_list else ([scales], [shape], [out])
            slots = step.tensors(recorder, *entries)
        results = self._end(recorder, recorder.add(step.request, *slots))
        return results if is_list else results[0]


def mxfp8_scales_size(recorder: Recorder, group: Group) -> int:
    request = swizzle_pb2.GetMxfp8ScalesSizeRequest(count=group.count)
    request.rows, request.cols = group.rows, group.cols
    if group.member_rows is not None and group.member_cols is not None:
        raise ValueError("only one of member_rows and member_cols can be given")
    if group.member_rows is not None:
        request.varying = swizzle_pb2.VARYING_ROWS
        request.rows = _total(group.member_rows, group.rows)
    elif group.member_cols is not None:
        request.varying = swizzle_pb2.VARYING_COLS
        request.cols = _total(group.member_cols, group.cols)
    return recorder.ask(request, swizzle_pb2.GetMxfp8ScalesSizeResponse).bytes


@dataclasses.dataclass(frozen=True)
class _Rearrangement:
    """One op, from scales in the format `source` to scales in the format `target`."""

    request: _Request
    source: ScaleFormat
    target: ScaleFormat
    keep: bool
    unchecked: bool = False

    def tensors(
        self,
        recorder: Recorder,
        arrays: Sequence[Operand],
        shapes: Sequence[tuple[int, int]],
        outs: Sequence[Destination | None] | None,
    ) -> list[Slot]:
        outs = [None] * len(shapes) if outs is None else outs
        if not len(arrays) == len(shapes) == len(outs):
            raise ValueError(f"scales and out need one entry for each of the {len(shapes)} shapes")
        slots = []
        for index, (array, (rows, cols), out) in enumerate(zip(arrays, shapes, outs, strict=True)):
            scales = as_plain("scales", array)
            tensor = self.request.tensors.add(rows=rows, cols=cols)
            if scales.ndim == 1 and isinstance(scales, np.ndarray):
                recorder.place_array(scales, tensor.scales)
                tensor.scales.rows = tensor.scales.cols = 0  # Transformer Engine's exact array.
            else:
                recorder.place(scales_for_wire(scales, self.source), tensor.scales)
            stored = scales.shape[-2:] if self.unchecked else self.target.tiled_shape(rows, cols)
            view = View.whole(self._result_type(scales), (*scales.shape[:-2], *stored))
            slot = Slot(tensor.output, _scales_at(index), view, self.keep, out, typed=False)
            turned = View.whole(view.dtype, view.swapped().shape)
            if self.target.transposed_on_wire:
                slot.view = turned.swapped()
            elif self.target.layout == "swizzled" and self.target.stores_blocks_first:
                slot.view, slot.host_shape = turned, view.shape  # The server's are lines x blocks.
            slots.append(slot)
        return slots

    def group(
        self, recorder: Recorder, array: Operand, group: Group, out: Destination | None
    ) -> Slot:
        scales = as_plain("scales", array)
        message = self.request.group
        message.count, message.rows, message.cols = group.count, group.rows, group.cols
        if group.tight:
            message.packing = swizzle_pb2.GROUP_PACKING_TIGHT
        recorder.place(scales.ravel() if isinstance(scales, np.ndarray) else scales, message.scales)

        extents: list[Any] = [[group.rows] * group.count, [group.cols] * group.count]
        varying = (group.member_rows, message.member_rows), (group.member_cols, message.member_cols)
        for axis, (members, place) in enumerate(varying):
            if members is not None:
                sizes = as_plain("a group's sizes", members)
                if isinstance(sizes, np.ndarray):
                    sizes = sizes.astype(np.int64, casting="same_kind")
                recorder.place(sizes, place)
                extents[axis] = sizes

        if not any(isinstance(sizes, Array) for sizes in extents):
            shapes = (
                self.target.tiled_shape(int(r), int(c)) for r, c in zip(*extents, strict=False)
            )
            size = sum(lines * blocks for lines, blocks in shapes)
        elif self.source.recipe == self.target.recipe:
            size = scales.size
        else:
            size = mxfp8_scales_size(recorder, group)
        view = View.whole(self._result_type(scales), (size,))
        return Slot(message.output, _scales_at(0), view, self.keep, out, typed=False)

    def _result_type(self, scales: NDArray[Any] | Array) -> _dtypes.DType:
        return dtype_of(scales) if scales.dtype.itemsize == 1 else _dtypes.U8


def _scales_at(index: int) -> Locator:
    return lambda response: response.scales[index].matrix


def _total(members: Operand, bound: int) -> int:
    sizes = as_plain("a group's sizes", members)
    return bound if isinstance(sizes, Array) else int(sizes.sum())
