"""The operators: frozen descriptions of what to compute, which any backend can configure."""

from .._operator import Operator
from .activation import Activation
from .binary import Binary
from .blocks import DepthToSpace, SpaceToDepth
from .boxes import BoxNms, BoxTransform, ComputeAnchors
from .conv import Conv2d
from .convert import Cast, Dequantize, Quantize
from .graph import Graph, GraphBuilder, Node
from .matmul import FullyConnected, MatMul
from .pad import Pad
from .permute import Permute
from .pool import Pool2d
from .proposals import GenerateProposals
from .reduce import Reduce
from .reshape import Flatten, Reshape
from .roi_align import RoiAlign
from .slicing import Concat, Slice, Split
from .softmax import Softmax
from .tile import BroadcastTo, Tile

__all__ = [
    "Activation",
    "Binary",
    "BoxNms",
    "BoxTransform",
    "BroadcastTo",
    "Cast",
    "ComputeAnchors",
    "Concat",
    "Conv2d",
    "DepthToSpace",
    "Dequantize",
    "Flatten",
    "FullyConnected",
    "GenerateProposals",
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
    "RoiAlign",
    "Slice",
    "Softmax",
    "SpaceToDepth",
    "Split",
    "Tile",
]
