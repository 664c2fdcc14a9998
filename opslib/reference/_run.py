"""Finds an operator's reference and runs it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .. import ops
from .._arguments import refusal
from .._arrays import Array, as_array
from .._operator import Infos, Operator, Request, name_of, resolve
from .._pack_checks import Signature
from .._tensor_info import TensorInfo
from . import (
    boxes,
    conversions,
    elementwise,
    movement,
    normalization,
    pooling,
    postprocess,
    products,
    reductions,
    resampling,
    roi_align,
    roi_pool,
    selection,
)
from .values import Value


def run(op: Operator, inputs: Mapping[str, Any], /, **infos: Request) -> dict[str, Array]:
    """The outputs of ``op`` by slot. An input needs an info only if it is quantized."""
    if not isinstance(inputs, Mapping):
        raise refusal("run", "inputs", "a mapping from slot name to array", type(inputs))
    described = {slot: TensorInfo.of(tensor) for slot, tensor in inputs.items()}
    resolved = resolve(op, described | infos)
    arrays = {slot: np.array(as_array(tensor), order="C") for slot, tensor in inputs.items()}
    wanted = {slot: info for slot, info in resolved.items() if slot not in op._slots.outputs}
    signature = Signature(name_of(op), wanted, (), (), 0)
    signature.check(signature.merge([arrays]))
    return evaluate(op, resolved, arrays)


def evaluate(op: Operator, infos: Infos, inputs: Mapping[str, Array]) -> dict[str, Array]:
    slots = op._slots.outputs
    reference = next(_REFERENCES[kind] for kind in type(op).__mro__ if kind in _REFERENCES)
    arguments = {s: Value(inputs[s], info) if s in inputs else info for s, info in infos.items()}
    with np.errstate(all="ignore"):
        results = reference(op, **arguments)
    arrays = results if isinstance(results, tuple) else (results,)
    return {slot: np.array(array, order="C") for slot, array in zip(slots, arrays, strict=True)}


def _graph(graph: ops.Graph, /, **slots: Value | TensorInfo) -> tuple[Array, ...]:
    infos = {slot: x.info if isinstance(x, Value) else x for slot, x in slots.items()}
    arrays = {slot: x.stored for slot, x in slots.items() if isinstance(x, Value)}
    for node, node_infos in graph._resolved(infos):
        inputs = {slot: arrays[name] for slot, name in node.names if name in arrays}
        results = evaluate(node.op, node_infos, inputs)
        arrays |= {name: results[slot] for slot, name in node.names if slot in results}
    return tuple(arrays[name] for _, name in graph.outputs)


# Each takes the operator, a Value for each input and a TensorInfo for each output.
_REFERENCES: dict[type, Callable[..., Array | tuple[Array, ...]]] = {
    ops.Activation: elementwise.activation,
    ops.BatchNorm: normalization.batch_norm,
    ops.Binary: elementwise.binary,
    ops.BoxNms: boxes.box_nms,
    ops.BoxTransform: boxes.box_transform,
    ops.BroadcastTo: movement.broadcast,
    ops.Cast: conversions.cast,
    ops.Compare: elementwise.compare,
    ops.ComputeAnchors: boxes.compute_anchors,
    ops.Concat: movement.concat,
    ops.Conv2d: products.conv,
    ops.ConvTranspose2d: resampling.conv_transpose,
    ops.CumSum: normalization.cumsum,
    ops.DepthToSpace: movement.blocks,
    ops.Dequantize: conversions.requantize,
    ops.DetectionPostprocess: postprocess.detection_postprocess,
    ops.Flatten: movement.reshape,
    ops.FullyConnected: products.fully_connected,
    ops.Gather: selection.gather,
    ops.GatherElements: selection.gather_elements,
    ops.GatherNd: selection.gather_nd,
    ops.GenerateProposals: boxes.generate_proposals,
    ops.Graph: _graph,
    ops.GroupNorm: normalization.group_norm,
    ops.L2Normalize: normalization.l2_normalize,
    ops.LayerNorm: normalization.layer_norm,
    ops.LocalResponseNorm: normalization.local_response_norm,
    ops.MatMul: products.matmul,
    ops.Pad: movement.pad,
    ops.Permute: movement.permute,
    ops.Pool2d: pooling.pool,
    ops.Quantize: conversions.requantize,
    ops.Reduce: reductions.reduce,
    ops.Reshape: movement.reshape,
    ops.Resize: resampling.resize,
    ops.RoiAlign: roi_align.roi_align,
    ops.RoiPool: roi_pool.roi_pool,
    ops.Select: elementwise.select,
    ops.Slice: movement.slice_of,
    ops.Softmax: pooling.softmax,
    ops.SpaceToDepth: movement.blocks,
    ops.Split: movement.split,
    ops.Tile: movement.tile,
    ops.TopK: selection.top_k,
}
