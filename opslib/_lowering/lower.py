"""From an operator to the tasks of a plan."""

from collections.abc import Callable, Mapping
from typing import Any

from .. import ops
from .._operator import Infos, Operator
from ..ops.proposals import BestAnchors, FirstColumns
from . import (
    boxes,
    conversions,
    elementwise,
    gather,
    movement,
    normalization,
    pooling,
    postprocess,
    products,
    rearranging,
    reductions,
    resizing,
    roi_pool,
    suppression,
    top_k,
    transposed_conv,
)
from .graphs import list_tasks
from .plan import Buffer, Plan, Tensor


def lower_kernel(plan: Plan[Any], op: Operator, infos: Infos) -> None:
    """Plans ``op`` on the tensors of a kernel's own slots."""
    tensors = {slot: Tensor(Buffer(info.nbytes, slot), info) for slot, info in infos.items()}
    lower(plan, op, tensors)


def lower(plan: Plan[Any], op: Operator, tensors: Mapping[str, Tensor]) -> None:
    if any(tensors[slot].info.size for slot in op._slots.outputs):
        lowering = next(_LOWERINGS[kind] for kind in type(op).__mro__ if kind in _LOWERINGS)
        lowering(plan, op, **tensors)


def lower_graph(plan: Plan[Any], graph: ops.Graph, /, **tensors: Tensor) -> None:
    list_tasks(graph, tensors, lower).hand_to(plan)


def lower_proposals(plan: Plan[Any], op: ops.GenerateProposals, /, **tensors: Tensor) -> None:
    infos = {slot: tensor.info for slot, tensor in tensors.items()}
    lower_graph(plan, op._expanded(infos), **tensors)


_LOWERINGS: dict[type, Callable[..., None]] = {
    BestAnchors: boxes.lower_best_anchors,
    FirstColumns: boxes.lower_first_columns,
    ops.Activation: elementwise.lower_activation,
    ops.BatchNorm: normalization.lower_batch_norm,
    ops.Binary: elementwise.lower_binary,
    ops.BoxNms: suppression.lower_box_nms,
    ops.BoxTransform: boxes.lower_box_transform,
    ops.BroadcastTo: rearranging.lower_broadcast,
    ops.Cast: conversions.lower_cast,
    ops.Compare: elementwise.lower_compare,
    ops.ComputeAnchors: boxes.lower_anchors,
    ops.Concat: rearranging.lower_concat,
    ops.Conv2d: products.lower_conv,
    ops.ConvTranspose2d: transposed_conv.lower_conv_transpose,
    ops.CumSum: normalization.lower_cumsum,
    ops.DepthToSpace: rearranging.lower_blocks,
    ops.Dequantize: conversions.lower_quantization,
    ops.DetectionPostprocess: postprocess.lower_postprocess,
    ops.Flatten: movement.lower_reshape,
    ops.FullyConnected: products.lower_fully_connected,
    ops.Gather: gather.lower_gather,
    ops.GatherElements: gather.lower_gather_elements,
    ops.GatherNd: gather.lower_gather_nd,
    ops.GenerateProposals: lower_proposals,
    ops.Graph: lower_graph,
    ops.GroupNorm: normalization.lower_group_norm,
    ops.L2Normalize: normalization.lower_l2_normalize,
    ops.LayerNorm: normalization.lower_layer_norm,
    ops.LocalResponseNorm: normalization.lower_local_response_norm,
    ops.MatMul: products.lower_matmul,
    ops.Pad: movement.lower_pad,
    ops.Permute: movement.lower_permute,
    ops.Pool2d: pooling.lower_pool,
    ops.Quantize: conversions.lower_quantization,
    ops.Reduce: reductions.lower_reduce,
    ops.Reshape: movement.lower_reshape,
    ops.Resize: resizing.lower_resize,
    ops.RoiAlign: boxes.lower_roi_align,
    ops.RoiPool: roi_pool.lower_roi_pool,
    ops.Select: elementwise.lower_select,
    ops.Slice: rearranging.lower_slice,
    ops.Softmax: pooling.lower_softmax,
    ops.SpaceToDepth: rearranging.lower_blocks,
    ops.Split: rearranging.lower_split,
    ops.Tile: rearranging.lower_tile,
    ops.TopK: top_k.lower_top_k,
}
