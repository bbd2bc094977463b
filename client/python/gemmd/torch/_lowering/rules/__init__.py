"""How each ATen op becomes nodes. An op without a rule is decomposed, or else runs locally."""

from gemmd.torch._lowering.rules import elements, indexing, layers, reductions
from gemmd.torch._lowering.rules.decompositions import decomposition_of
from gemmd.torch._lowering.rules.table import UnsupportedError, rule_for
from gemmd.torch._lowering.rules.viewing import VIEW_RULES

__all__ = [
    "VIEW_RULES",
    "UnsupportedError",
    "decomposition_of",
    "elements",
    "indexing",
    "layers",
    "reductions",
    "rule_for",
]
