"""PyTorch on a gemmd server: whole models, a model's linear layers, or single operators.

`backend` and `load` run a whole model in one call, and `offload` moves its linear layers.

The operators are registered as `torch.ops.gemmd.*`, with autograd and fake implementations, so
they train and compile. They use the server given to `use`, or else the one in $GEMMD_SERVER.
"""

from gemmd.torch._backend import Backend, backend
from gemmd.torch._linear import RemoteLinear
from gemmd.torch._load import RemoteModel, load
from gemmd.torch._offload import OffloadWarning, offload, restore
from gemmd.torch._operators import add_rms_norm, add_rms_norm_, linear, matmul, scaled_matmul
from gemmd.torch._report import Report, report
from gemmd.torch._tensors import use

__all__ = [
    "Backend",
    "OffloadWarning",
    "RemoteLinear",
    "RemoteModel",
    "Report",
    "add_rms_norm",
    "add_rms_norm_",
    "backend",
    "linear",
    "load",
    "matmul",
    "offload",
    "report",
    "restore",
    "scaled_matmul",
    "use",
]
