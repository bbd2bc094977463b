"""Every operation, for the client, its futures and its programs alike."""

from gemmd._ops.attention import Attending
from gemmd._ops.base import R
from gemmd._ops.elementwise import Elementwise
from gemmd._ops.functions import Functions
from gemmd._ops.grouped import GroupedProducts
from gemmd._ops.indexing import Indexing
from gemmd._ops.products import Products
from gemmd._ops.quantization import Quantizing
from gemmd._ops.reductions import Reductions
from gemmd._ops.search import Searching
from gemmd._ops.swizzles import Swizzles


class Operations(
    Products[R],
    GroupedProducts[R],
    Quantizing[R],
    Functions[R],
    Elementwise[R],
    Reductions[R],
    Indexing[R],
    Attending[R],
    Searching[R],
    Swizzles[R],
):
    """The operations that the server can run, with results of type `R`.

    An operand is a NumPy array or anything that converts to one, a DLPack or PyTorch tensor, a
    `Quantized`, a `RemoteArray` or, in a program, a `Value`. Arrays in this process are read
    before the method returns, except those in shared memory, which the server reads in place.
    """
