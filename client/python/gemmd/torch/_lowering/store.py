"""The constants that a server holds for a set of graphs."""

import weakref
from collections.abc import Hashable

import torch

import gemmd
from gemmd._graph.choices import choose
from gemmd._graph.recipes import RECIPES
from gemmd._ops.products import PRECISIONS, Precision
from gemmd.torch import _report
from gemmd.torch._lowering.nodes import Node

_QUANTIZED_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_FP4 = ("mxfp4", "nvfp4")


class Store:
    """Uploads each constant once, and deletes it with its node.

    Attributes:
        precision: Of float32 products.
    """

    def __init__(
        self, client: gemmd.Client, recipe: gemmd.Recipe | None, precision: Precision
    ) -> None:
        choose("precision", PRECISIONS, precision)
        if recipe is not None:
            choose("quantize", RECIPES, recipe)
        self.client = client
        self.precision = precision
        self._recipe = recipe
        self._arrays: weakref.WeakKeyDictionary[Node, dict[Hashable, gemmd.RemoteArray]]
        self._arrays = weakref.WeakKeyDictionary()

    def array(self, constant: Node) -> gemmd.RemoteArray:
        forms = self._arrays.setdefault(constant, {})
        if None not in forms:
            forms[None] = self.client.put(_sent(constant.tensor))
        return forms[None]

    def quantized(self, factor: Node) -> gemmd.RemoteArray | None:
        """The right operand of a product, if it is a weight that is to be quantized."""
        recipe = self._recipe
        if not recipe or factor.tensor is None or not factor.is_weight:
            return None
        if factor.dtype not in _QUANTIZED_TYPES or (recipe in _FP4 and factor.shape[-2] % 2):
            return None
        forms = self._arrays.setdefault(factor.base, {})
        if factor.views not in forms:  # Blocks run along the summed axis.
            forms[factor.views] = self.client.quantize(_sent(factor.tensor.mT), recipe, keep=True)
        return forms[factor.views].mT


def _sent(tensor: torch.Tensor | None) -> torch.Tensor:
    assert tensor is not None
    for report in _report.active():
        report.uploaded_bytes += tensor.nbytes
    return tensor.contiguous()
