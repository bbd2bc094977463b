"""Quantization recipes, and the shapes that Transformer Engine stores their scales in."""

import dataclasses
from typing import Literal, TypeAlias

from gemmd import _dtypes
from gemmd._graph.choices import choose, wire_values
from gemmd.v1 import matrix_pb2

Recipe: TypeAlias = Literal[
    "per_tensor", "per_line", "block_1d", "block_2d", "mxfp8", "mxfp4", "nvfp4"
]
Orientation: TypeAlias = Literal["rowwise", "columnwise"]
Layout: TypeAlias = Literal["compact", "swizzled"]

RECIPES: dict[Recipe, matrix_pb2.Recipe] = wire_values(Recipe, matrix_pb2.Recipe)
ORIENTATIONS: dict[Orientation, matrix_pb2.Orientation] = wire_values(
    Orientation, matrix_pb2.Orientation
)
LAYOUTS: dict[Layout, matrix_pb2.ScaleLayout] = wire_values(Layout, matrix_pb2.ScaleLayout)

_TILE_LINES = 128
_TILE_BLOCKS = 4


@dataclasses.dataclass(frozen=True)
class ScaleFormat:
    recipe: Recipe
    orientation: Orientation = "rowwise"
    layout: Layout = "compact"

    def __post_init__(self) -> None:
        choose("recipe", RECIPES, self.recipe)
        choose("orientation", ORIENTATIONS, self.orientation)
        choose("layout", LAYOUTS, self.layout)

    @staticmethod
    def of(scales: matrix_pb2.Scales) -> "ScaleFormat":
        columnwise = scales.orientation == matrix_pb2.ORIENTATION_COLUMNWISE
        swizzled = scales.layout == matrix_pb2.SCALE_LAYOUT_SWIZZLED
        return ScaleFormat(
            next(name for name, wire in RECIPES.items() if wire == scales.recipe),
            "columnwise" if columnwise else "rowwise",
            "swizzled" if swizzled else "compact",
        )

    def fill(self, message: matrix_pb2.Scales | matrix_pb2.Quantization) -> None:
        message.recipe = RECIPES[self.recipe]
        message.orientation = ORIENTATIONS[self.orientation]
        message.layout = LAYOUTS[self.layout]

    @property
    def default_element_type(self) -> _dtypes.DType:
        return _dtypes.E2M1 if self.recipe in ("mxfp4", "nvfp4") else _dtypes.E4M3

    @property
    def is_vector(self) -> bool:
        """Whether the scales of one matrix are stored with one axis."""
        return self.recipe in ("per_tensor", "per_line")

    @property
    def transposed_on_wire(self) -> bool:
        """Whether the stored array is the transpose of the wire's, which is shaped like the data.

        A stored vector counts as one row.
        """
        if self.layout == "swizzled":
            return False
        return self.stores_blocks_first != (self.orientation == "columnwise")

    def tiled_shape(self, rows: int, cols: int) -> tuple[int, int]:
        """The stored, padded shape of the one-byte scales of `rows` x `cols` data."""
        lines, depth = (cols, rows) if self.orientation == "columnwise" else (rows, cols)
        blocks = _ceil_div(depth, 16 if self.recipe == "nvfp4" else 32)
        lines = _ceil_div(lines, _TILE_LINES) * _TILE_LINES
        blocks = _ceil_div(blocks, _TILE_BLOCKS) * _TILE_BLOCKS
        return (blocks, lines) if self.stores_blocks_first else (lines, blocks)

    @property
    def stores_blocks_first(self) -> bool:
        """Whether the stored array is blocks x lines rather than lines x blocks."""
        if self.recipe == "mxfp8":
            return self.orientation == "columnwise"
        return self.is_vector or self.recipe == "block_1d"


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
