"""The operators: frozen descriptions of what to compute, which any backend can configure."""

from .._operator import Operator
from .activation import Activation
from .binary import Binary
from .conv import Conv2d
from .convert import Cast, Dequantize, Quantize
from .graph import Graph, GraphBuilder, Node
from .matmul import FullyConnected, MatMul
from .pad import Pad
from .permute import Permute
from .pool import Pool2d
from .reduce import Reduce
from .reshape import Flatten, Reshape
from .softmax import Softmax

__all__ = [
    "Activation",
    "Binary",
    "Cast",
    "Conv2d",
    "Dequantize",
    "Flatten",
    "FullyConnected",
    "Graph",
    "GraphBuilder",
    "MatMul",
    "Node",
    "Operator",
    "Pad",
    "Permute",
    "Pool2d",
    "Quantize",
    "Reduce",
    "Reshape",
    "Softmax",
]
