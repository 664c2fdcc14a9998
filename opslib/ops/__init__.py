"""The operators: frozen descriptions of what to compute, which any backend can configure."""

from .._operator import Operator
from .activation import Activation
from .binary import Binary
from .blocks import DepthToSpace, SpaceToDepth
from .boxes import BoxNms, BoxTransform, ComputeAnchors
from .compare import Compare, Select
from .conv import Conv2d
from .conv_transpose import ConvTranspose2d
from .convert import Cast, Dequantize, Quantize
from .cumsum import CumSum
from .gather import Gather, GatherElements, GatherNd
from .graph import Graph, GraphBuilder, Node
from .matmul import FullyConnected, MatMul
from .normalization import BatchNorm, GroupNorm, L2Normalize, LayerNorm, LocalResponseNorm
from .pad import Pad
from .permute import Permute
from .pool import Pool2d
from .postprocess import DetectionPostprocess
from .proposals import GenerateProposals
from .reduce import Reduce
from .reshape import Flatten, Reshape
from .resize import Resize
from .roi_align import RoiAlign
from .roi_pool import RoiPool
from .slicing import Concat, Slice, Split
from .softmax import Softmax
from .tile import BroadcastTo, Tile
from .top_k import TopK

__all__ = [
    "Activation",
    "BatchNorm",
    "Binary",
    "BoxNms",
    "BoxTransform",
    "BroadcastTo",
    "Cast",
    "Compare",
    "ComputeAnchors",
    "Concat",
    "Conv2d",
    "ConvTranspose2d",
    "CumSum",
    "DepthToSpace",
    "Dequantize",
    "DetectionPostprocess",
    "Flatten",
    "FullyConnected",
    "Gather",
    "GatherElements",
    "GatherNd",
    "GenerateProposals",
    "Graph",
    "GraphBuilder",
    "GroupNorm",
    "L2Normalize",
    "LayerNorm",
    "LocalResponseNorm",
    "MatMul",
    "Node",
    "Operator",
    "Pad",
    "Permute",
    "Pool2d",
    "Quantize",
    "Reduce",
    "Reshape",
    "Resize",
    "RoiAlign",
    "RoiPool",
    "Select",
    "Slice",
    "Softmax",
    "SpaceToDepth",
    "Split",
    "Tile",
    "TopK",
]
