"""The table of strategies: valid and invalid cases for every operator."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from hypothesis import reject
from hypothesis import strategies as st
from numpy.typing import DTypeLike

from .. import ops
from .._arguments import parse, several
from .._errors import ConfigError
from .._operator import Operator, Request, resolve
from .._tensor_info import (
    BOOL,
    BYTES,
    DTYPES,
    FLOAT32,
    FLOATS,
    INT16,
    INT32,
    INT64,
    QUANTIZED,
    REALS,
    UINT16,
    DType,
    element_type,
)
from ..ops.activation import INTEGERS
from ..ops.top_k import PLAIN
from ._case import Case
from ._strategies import tensor_infos
from .families import (
    detection,
    elementwise,
    graphs,
    movement,
    normalization,
    products,
    reductions,
    resampling,
    selection,
)


class Family(NamedTuple):
    """How to draw a case for a dtype of the operator's first input, and which dtypes those are."""

    draw: Callable[[st.DrawFn, DType], Case]
    dtypes: Sequence[DType]


FAMILIES: dict[type[Operator], Family] = {
    ops.Activation: Family(elementwise.activation, FLOATS + INTEGERS),
    ops.BatchNorm: Family(normalization.batch_norm, FLOATS),
    ops.Binary: Family(elementwise.binary, (*FLOATS, *INTEGERS, BOOL)),
    ops.BoxNms: Family(detection.box_nms, FLOATS + BYTES),
    ops.BoxTransform: Family(detection.box_transform, (*FLOATS, UINT16)),
    ops.BroadcastTo: Family(movement.broadcast, DTYPES),
    ops.Cast: Family(elementwise.cast, REALS),
    ops.Compare: Family(elementwise.compare, (*FLOATS, *INTEGERS, BOOL)),
    ops.ComputeAnchors: Family(detection.compute_anchors, (*FLOATS, INT16)),
    ops.Concat: Family(movement.concat, DTYPES),
    ops.Conv2d: Family(products.conv, FLOATS + BYTES),
    ops.ConvTranspose2d: Family(resampling.conv_transpose, FLOATS + BYTES),
    ops.CumSum: Family(normalization.cumsum, (*FLOATS, INT32, INT64)),
    ops.DepthToSpace: Family(partial(movement.blocks, ops.DepthToSpace), DTYPES),
    ops.Dequantize: Family(elementwise.dequantize, (*QUANTIZED, INT32)),
    ops.DetectionPostprocess: Family(detection.detection_postprocess, FLOATS + BYTES),
    ops.Flatten: Family(movement.flatten, DTYPES),
    ops.FullyConnected: Family(products.fully_connected, FLOATS + BYTES),
    ops.Gather: Family(selection.gather, DTYPES),
    ops.GatherElements: Family(selection.gather_elements, DTYPES),
    ops.GatherNd: Family(selection.gather_nd, DTYPES),
    ops.GenerateProposals: Family(detection.generate_proposals, FLOATS + BYTES),
    ops.Graph: Family(graphs.graph, (FLOAT32,)),
    ops.GroupNorm: Family(normalization.group_norm, FLOATS),
    ops.L2Normalize: Family(normalization.l2_normalize, FLOATS + BYTES),
    ops.LayerNorm: Family(normalization.layer_norm, FLOATS),
    ops.LocalResponseNorm: Family(normalization.local_response_norm, FLOATS),
    ops.MatMul: Family(products.matmul, (*FLOATS, *BYTES, INT32)),
    ops.Pad: Family(movement.pad, DTYPES),
    ops.Permute: Family(movement.permute, DTYPES),
    ops.Pool2d: Family(reductions.pool, FLOATS + QUANTIZED),
    ops.Quantize: Family(elementwise.quantize, (*FLOATS, *QUANTIZED, INT32)),
    ops.Reduce: Family(reductions.reduce, (*FLOATS, *QUANTIZED, INT32, INT64, BOOL)),
    ops.Reshape: Family(movement.reshape, DTYPES),
    ops.Resize: Family(resampling.resize, REALS),
    ops.RoiAlign: Family(detection.roi_align, FLOATS + BYTES),
    ops.RoiPool: Family(detection.roi_pool, FLOATS + BYTES),
    ops.Select: Family(elementwise.select, REALS),
    ops.Slice: Family(movement.slice_of, DTYPES),
    ops.Softmax: Family(reductions.softmax, FLOATS + BYTES),
    ops.SpaceToDepth: Family(partial(movement.blocks, ops.SpaceToDepth), DTYPES),
    ops.Split: Family(movement.split, DTYPES),
    ops.Tile: Family(movement.tile, DTYPES),
    ops.TopK: Family(selection.top_k, PLAIN),
}


def kinds_and_dtypes(
    operators: Sequence[type[Operator]], dtypes: Sequence[DTypeLike] | None
) -> list[tuple[type[Operator], DType]]:
    if unknown := [
        kind for kind in operators if not isinstance(kind, type) or kind not in FAMILIES
    ]:
        raise ConfigError(f"cases: expected operator classes, such as ops.Conv2d, got {unknown[0]}")
    wanted = DTYPES if dtypes is None else parse("cases", "dtypes", several(element_type), dtypes)
    pairs = [
        (k, dtype) for k in operators or FAMILIES for dtype in FAMILIES[k].dtypes if dtype in wanted
    ]
    if not pairs:
        raise ConfigError(f"cases: none of these operators takes any of the dtypes {dtypes}")
    return pairs


def cases(
    *operators: type[Operator], dtypes: Sequence[DTypeLike] | None = None
) -> st.SearchStrategy[Case]:
    """Valid cases of the given operator classes, or of all; ``dtypes`` are of the first input."""
    pairs = kinds_and_dtypes(operators, dtypes)

    @st.composite
    def strategy(draw: st.DrawFn) -> Case:
        kind, dtype = draw(st.sampled_from(pairs))
        return FAMILIES[kind].draw(draw, dtype)

    return strategy()


@st.composite
def invalid_cases(
    draw: st.DrawFn, *operators: type[Operator]
) -> tuple[Operator, dict[str, Request]]:
    """``(op, infos)`` that must be refused: a valid case with one slot changed, lost or added."""
    case = draw(cases(*operators))
    infos: dict[str, Request] = dict(case.infos)
    slot = draw(st.sampled_from([*infos, "unknown"]))
    same_shape = tensor_infos(shape=case.infos[slot].shape) if slot in infos else st.nothing()
    infos[slot] = draw(st.one_of(tensor_infos(), same_shape, st.none()))
    try:
        resolve(case.op, infos)
    except ConfigError:
        return case.op, infos
    reject()
    return None
