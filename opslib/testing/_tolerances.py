"""Holds outputs to the reference, by the table of each operator's tolerance."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .. import ops
from .._arrays import as_array
from ._case import Case
from .tolerances import (
    detection,
    elementwise,
    graphs,
    normalization,
    products,
    reductions,
    resampling,
)
from .tolerances.common import Interval

# Gives the interval for an output slot, or None if it must equal the reference.
Rule = Callable[[Case, str], Interval | None]


def check_outputs(case: Case, outputs: Mapping[str, Any] | Any) -> None:
    """Asserts that outputs are within tolerance: a mapping by slot, a tuple, or the one tensor."""
    if not isinstance(outputs, Mapping):
        results = outputs if isinstance(outputs, tuple) else (outputs,)
        outputs = dict(zip(case.expected, results, strict=False))
    if outputs.keys() != case.expected.keys():
        raise AssertionError(f"expected the outputs {list(case.expected)}, got {list(outputs)}")
    for slot, expected in case.expected.items():
        actual = as_array(outputs[slot])
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            got = f"{actual.dtype}{list(actual.shape)}"
            raise AssertionError(f"{slot}: expected {case.infos[slot]}, got {got}")
        with np.errstate(all="ignore"):
            interval = RULES.get(type(case.op), lambda case, slot: None)(case, slot)
        right = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        if interval is not None:
            right = (
                right | interval.undecided | (interval.low <= actual) & (actual <= interval.high)
            )
        if not right.all():
            at = tuple(map(int, np.argwhere(~right)[0]))
            raise AssertionError(
                f"{slot}: {np.count_nonzero(~right)} of {actual.size} elements are wrong; "
                f"at {at} expected {expected[at]!s}, got {actual[at]!s}"
            )


RULES: dict[type, Rule] = {
    ops.Activation: elementwise.activation,
    ops.BatchNorm: normalization.batch_norm,
    ops.Binary: elementwise.binary,
    ops.BoxNms: detection.box_nms,
    ops.BoxTransform: detection.box_transform,
    ops.ComputeAnchors: detection.anchors,
    ops.Conv2d: products.product,
    ops.ConvTranspose2d: products.product,
    ops.CumSum: normalization.cumsum,
    ops.DetectionPostprocess: detection.postprocess,
    ops.FullyConnected: products.product,
    ops.GenerateProposals: detection.proposals,
    ops.Graph: graphs.graph,
    ops.GroupNorm: normalization.standardized,
    ops.L2Normalize: normalization.l2_normalize,
    ops.LayerNorm: normalization.standardized,
    ops.LocalResponseNorm: normalization.local_response_norm,
    ops.MatMul: products.product,
    ops.Pool2d: reductions.pool,
    ops.Reduce: reductions.reduce,
    ops.Resize: resampling.resize,
    ops.RoiAlign: detection.roi_align,
    ops.Softmax: reductions.softmax,
}
