"""PyTorch operators that run on a gemmd server, and the offloading of a model's linear layers.

The operators are registered as `torch.ops.gemmd.*`, with autograd and fake implementations, so
they train and compile. They use the server given to `use`, or else the one in $GEMMD_SERVER.
"""

from gemmd.torch._linear import RemoteLinear
from gemmd.torch._offload import OffloadWarning, offload, restore
from gemmd.torch._operators import add_rms_norm, add_rms_norm_, linear, matmul, scaled_matmul
from gemmd.torch._tensors import use

__all__ = [
    "OffloadWarning",
    "RemoteLinear",
    "add_rms_norm",
    "add_rms_norm_",
    "linear",
    "matmul",
    "offload",
    "restore",
    "scaled_matmul",
    "use",
]
