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
    movement,
    pooling,
    products,
    rearranging,
    reductions,
    suppression,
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
    ops.Binary: elementwise.lower_binary,
    ops.BoxNms: suppression.lower_box_nms,
    ops.BoxTransform: boxes.lower_box_transform,
    ops.BroadcastTo: rearranging.lower_broadcast,
    ops.Concat: rearranging.lower_concat,
    ops.DepthToSpace: rearranging.lower_blocks,
    ops.SpaceToDepth: rearranging.lower_blocks,
    ops.Slice: rearranging.lower_slice,
    ops.Split: rearranging.lower_split,
    ops.Tile: rearranging.lower_tile,
    ops.Cast: conversions.lower_cast,
    ops.ComputeAnchors: boxes.lower_anchors,
    ops.Conv2d: products.lower_conv,
    ops.Dequantize: conversions.lower_quantization,
    ops.Flatten: movement.lower_reshape,
    ops.FullyConnected: products.lower_fully_connected,
    ops.GenerateProposals: lower_proposals,
    ops.Graph: lower_graph,
    ops.MatMul: products.lower_matmul,
    ops.Pad: movement.lower_pad,
    ops.Permute: movement.lower_permute,
    ops.Pool2d: pooling.lower_pool,
    ops.Quantize: conversions.lower_quantization,
    ops.Reduce: reductions.lower_reduce,
    ops.Reshape: movement.lower_reshape,
    ops.RoiAlign: boxes.lower_roi_align,
    ops.Softmax: pooling.lower_softmax,
}
