"""The operators: frozen descriptions of what to compute, which any backend can configure."""

from .._operator import Operator
from .activation import Activation
from .binary import Binary
from .conv import Conv2d
from .matmul import FullyConnected, MatMul
from .permute import Permute
from .pool import Pool2d
from .reshape import Flatten, Reshape
from .softmax import Softmax

__all__ = [
    "Activation",
    "Binary",
    "Conv2d",
    "Flatten",
    "FullyConnected",
    "MatMul",
    "Operator",
    "Permute",
    "Pool2d",
    "Reshape",
    "Softmax",
]
