"""Tolerances of the detection operators."""

import math

import numpy as np

from ... import ops, reference
from ..._tensor_info import scales
from ...ops._rules import channels_last
from ...reference.values import Value
from .._case import Case
from .common import (
    EPSILON,
    FUNCTION_ERROR,
    NEGLIGIBLE,
    Interval,
    is_float,
    magnitude,
    one_step_if_quantized,
    real_magnitude,
    within,
)


def anchors(case: Case, slot: str) -> Interval | None:
    if not is_float(case):
        return one_step_if_quantized(case)
    return within(case, slot, 2 * EPSILON * float(magnitude(case.expected[slot]).max(initial=0)))


def box_transform(case: Case, slot: str) -> Interval | None:
    """A corner is a difference of larger numbers, so its error goes by the box before clipping."""
    assert isinstance(case.op, ops.BoxTransform)
    boxes, deltas = (Value(case.inputs[s], case.infos[s]).real for s in ("boxes", "deltas"))
    plain = {"boxes": boxes.astype(np.float32), "deltas": deltas.astype(np.float32)}
    unclipped = magnitude(reference.run(case.op, plain)["dst"]).astype(np.float64)
    reach = np.repeat(unclipped.reshape(-1, 4).max(axis=1), 4).reshape(unclipped.shape)
    reach += magnitude(boxes[:, -4:]).max(axis=1, keepdims=True) + 1
    if "image_sizes" in case.inputs and case.infos["image_sizes"].shape[1] == 3:
        zooms = real_magnitude(case, "image_sizes")[:, 2]
        reach /= zooms[zooms > 0].min(initial=1)
    error = 32 * EPSILON * reach
    return within(case, slot, error if is_float(case) else 1 + np.floor(8 * error))


def box_nms(case: Case, slot: str) -> Interval | None:
    """Only scores that decay are computed. All else is copied or counted."""
    assert isinstance(case.op, ops.BoxNms)
    if slot != "roi_scores" or case.op.method not in ("linear", "gaussian"):
        return None
    error = FUNCTION_ERROR * magnitude(case.expected[slot].astype(np.float64)) + NEGLIGIBLE
    return within(case, slot, 1 if case.infos[slot].quantization else error)


def proposals(case: Case, slot: str) -> Interval | None:
    if slot != "rois":
        return None
    error = 32 * EPSILON * float(real_magnitude(case, "image_sizes").max(initial=0))
    low, high, _ = within(case, slot, 1 if case.infos[slot].quantization else error)
    low[:, 0] = high[:, 0] = case.expected[slot][:, 0]
    return Interval(low, high)


def postprocess(case: Case, slot: str) -> Interval | None:
    """Only boxes are computed. A corner's error goes by its box, and by the anchor it came from."""
    if slot != "boxes":
        return None
    reach = magnitude(case.expected[slot].astype(np.float64)).max(axis=-1, keepdims=True)
    is_found = np.arange(reach.shape[1]) < case.expected["count"][:, None]
    reach += real_magnitude(case, "anchors").max(initial=0) * is_found[..., None]
    return within(case, slot, 32 * EPSILON * reach)


def roi_align(case: Case, slot: str) -> Interval | None:
    """A sample's position is rounded, which moves it along the slope between two cells."""
    assert isinstance(case.op, ops.RoiAlign)
    cells = max(channels_last(case.infos["src"].shape, case.op.layout)[1:3])
    error = (32 + 8 * cells) * EPSILON * float(real_magnitude(case, "src").max(initial=0))
    if is_float(case):
        return within(case, slot, error)
    return within(case, slot, 1 + math.floor(error / float(scales(case.infos[slot]))))
