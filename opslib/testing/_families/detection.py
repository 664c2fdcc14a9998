"""The strategies and tolerances of boxes, suppression, proposals and regions of interest."""

import math
from dataclasses import replace
from typing import Any, get_args

import numpy as np
from hypothesis import strategies as st

from opslib import ops, reference
from opslib._core.arrays import Array
from opslib._core.tensor_info import (
    BYTES,
    FLOAT32,
    FLOATS,
    INT16,
    UINT16,
    DType,
    OutputInfo,
    QuantizationInfo,
    TensorInfo,
    scales,
)
from opslib.ops._boxes import EIGHTHS, Convention
from opslib.ops._checks import channels_last, in_layout
from opslib.ops.detection import Method
from opslib.reference._values import Value, store
from opslib.reference.detection import sample_positions
from .._case import Case, strategy_for, tolerance_for
from .._strategies import rarely, sizes, tensors
from .common import layouts, numeric, requantized
from .intervals import (
    EPSILON,
    FUNCTION_ERROR,
    NEGLIGIBLE,
    Interval,
    float_tolerance_for,
    is_float,
    magnitude,
    real_magnitude,
    within,
)


def _one_of(draw: st.DrawFn, *options: Any) -> Any:
    return draw(st.sampled_from(options))


def _rng(draw: st.DrawFn) -> np.random.Generator:
    return np.random.default_rng(draw(st.integers(0, 2**16)))


def _count(draw: st.DrawFn, counts: st.SearchStrategy[int] = sizes) -> int:
    return 0 if rarely(draw) else draw(counts)


def _stored(real: Array, dtype: DType, quantization: QuantizationInfo | None = EIGHTHS) -> Value:
    info = TensorInfo(real.shape, dtype, None if dtype in FLOATS else quantization)
    return Value(store(real, info), info)


def _add_nonfinite(draw: st.DrawFn, value: Value) -> Value:
    """Plants a few values that are not finite, if the type has them."""
    if value.stored.size and value.info.dtype in FLOATS:
        for _ in range(_one_of(draw, 0, 0, 1, 3)):
            special = _one_of(draw, math.nan, math.inf, -math.inf)
            value.stored.flat[draw(st.integers(0, value.stored.size - 1))] = special
    return value


def _case(op: ops.Operator, values: dict[str, Value], **outputs: OutputInfo) -> Case:
    infos = {slot: value.info for slot, value in values.items()}
    return Case(op, {slot: value.stored for slot, value in values.items()}, **infos, **outputs)


def _box_type(dtype: DType) -> DType:
    return dtype if dtype in FLOATS else UINT16


def _boxes(rng: np.random.Generator, *shape: int, reach: int = 40) -> Array:
    """Crowded boxes on a grid of half pixels, a few of them empty or inside out."""
    corners = rng.integers(0, 2 * reach, (*shape, 2)) / 2
    return np.concatenate([corners, corners + rng.integers(-2, 48, (*shape, 2)) / 2], axis=-1)


def _rois(draw: st.DrawFn, boxes: Array, images: int, dtype: DType) -> Value:
    """The boxes with a batch index in front, which is now and then out of range."""
    strays = _one_of(draw, 0, 0, 1)
    index = _rng(draw).integers(-strays, max(images, 1) + strays, len(boxes))
    rois = _stored(np.column_stack([index, boxes]), dtype)
    rois.stored[:, 0] = index.astype(dtype)
    return rois


def _image_sizes(draw: st.DrawFn, images: int, dtype: DType) -> Value:
    rng = _rng(draw)
    table = np.column_stack(
        [rng.integers(60, 200, (images, 2)) / 2, rng.choice([0.5, 1, 2], images)]
    )
    return _stored(table[:, : _one_of(draw, 2, 3)], dtype)


def _spatial_scale(draw: st.DrawFn, *options: float) -> tuple[float, float]:
    return _one_of(draw, *options), _one_of(draw, *options)


@strategy_for(ops.ComputeAnchors, (*FLOATS, INT16))
def compute_anchors(draw: st.DrawFn, dtype: DType) -> Case:
    size = _count(draw, st.integers(1, 9)), draw(sizes)
    op = ops.ComputeAnchors(size, spatial_scale=_spatial_scale(draw, 1, 1 / 16, 0.3, 1 / 64))
    anchors = _rng(draw).normal(0, 60, (_count(draw, st.integers(1, 18)), 4))
    return _case(op, {"src": _add_nonfinite(draw, _stored(anchors, dtype))})


@float_tolerance_for(ops.ComputeAnchors)
def anchors_tolerance(case: Case, slot: str) -> Interval | None:
    return within(case, slot, 2 * EPSILON * float(magnitude(case.expected[slot]).max(initial=0)))


@strategy_for(ops.BoxTransform, (*FLOATS, UINT16))
def box_transform(draw: st.DrawFn, dtype: DType) -> Case:
    op = ops.BoxTransform(
        _one_of(draw, *get_args(Convention)),
        weights=_one_of(draw, 1, (10, 10, 5, 5), (1, 2, 3, 4)),
        max_size_delta=_one_of(draw, None, 0.5, math.inf),
        apply_scale=draw(st.booleans()),
    )
    rng, rows, images = _rng(draw), _count(draw), draw(st.integers(1, 3))
    boxes = _boxes(rng, rows)
    deltas = rng.normal(0, _one_of(draw, 0.3, 3), (rows, 4 * _count(draw, st.integers(1, 5))))
    delta_type = dtype if dtype in FLOATS else np.dtype(_one_of(draw, "uint8", "int8"))
    values = {
        "boxes": _rois(draw, boxes, images, dtype) if images > 1 else _stored(boxes, dtype),
        "deltas": _stored(deltas, delta_type, QuantizationInfo(0.05, 100)),
    }
    values = {slot: _add_nonfinite(draw, value) for slot, value in values.items()}
    if draw(st.booleans()):
        values["image_sizes"] = _image_sizes(draw, images, dtype)
    return _case(op, values, dst=OutputInfo(_one_of(draw, None, None, FLOAT32, UINT16)))


@tolerance_for(ops.BoxTransform)
def box_transform_tolerance(case: Case, slot: str) -> Interval | None:
    """A corner is a difference of larger numbers, so its error scales with the unclipped box."""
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


def _scores(draw: st.DrawFn, shape: tuple[int, ...], dtype: DType, levels: int) -> Value:
    """Scores from -0.25 to 1. Few levels give many ties."""
    real = _rng(draw).integers(-levels // 4, levels, shape) / levels
    return _add_nonfinite(
        draw, _stored(real, dtype, QuantizationInfo(0.005, 50 - 128 * (dtype == "int8")))
    )


@strategy_for(ops.BoxNms, FLOATS + BYTES)
def box_nms(draw: st.DrawFn, dtype: DType) -> Case:
    op = ops.BoxNms(
        _one_of(draw, 0.3, 0.5, 0.05, 0, 1),
        score_threshold=_one_of(draw, 0.05, 0.5, -math.inf),
        limit=_one_of(draw, 100, None, 1, 3, 20),
        method=_one_of(draw, "hard", *get_args(Method)),
        sigma=_one_of(draw, 0.5, 0.1),
        min_score=_one_of(draw, 0.001, 0.2, 0),
        min_size=_one_of(draw, None, 0, 4),
        convention=_one_of(draw, *get_args(Convention)),
    )
    rng, rows, classes, images = _rng(draw), _count(draw), draw(st.integers(1, 4)), 1
    decays = op.method in ("linear", "gaussian")
    boxes = _boxes(rng, rows, classes, reach=_one_of(draw, 40, 8)).reshape(rows, 4 * classes)
    values = {
        "scores": _scores(
            draw, (rows, classes), dtype, 2**20 if decays else _one_of(draw, 8, 2**20)
        ),
        "boxes": _add_nonfinite(draw, _stored(boxes, _box_type(dtype))),
    }
    if draw(st.booleans()):
        images = _count(draw, st.integers(1, 4))
        splits = rng.integers(-1, 2 * rows // max(images, 1) + 2, images, np.int32)
        values["batch_splits"] = Value(splits, TensorInfo.of(splits))
    if draw(st.booleans()):
        values["image_sizes"] = _image_sizes(draw, images, _box_type(dtype))
    while decays and not _is_stable(op, values):
        # Lower the limit until rounding cannot change the result. With a limit of 1, nothing
        # decays.
        op = replace(op, limit=min(op.limit or rows, rows) // 2 or 1)
        decays = op.limit != 1
    return _case(op, values, rois=OutputInfo(_one_of(draw, None, None, FLOAT32, UINT16)))


def _is_stable(op: ops.BoxNms, values: dict[str, Value]) -> bool:
    """Whether the same boxes are kept when any two scores are nudged past each other."""
    scores = values["scores"].real
    _, levels = np.unique(scores, return_inverse=True)
    inputs = {slot: value.stored for slot, value in values.items()}
    infos = {slot: value.info for slot, value in values.items() if slot != "scores"}

    def kept(nudge: float, sigma: float) -> list[list[int]]:
        nudged = (scores * (1 + nudge * (levels + 1))).astype(FLOAT32)
        outputs = reference.run(replace(op, sigma=sigma), inputs | {"scores": nudged}, **infos)
        return [outputs[slot].tolist() for slot in ("indices", "classes", "count")]

    # Equal scores are nudged alike, and only a change in their decay can part them.
    trials = (1e-5, op.sigma * 1.0001), (-1e-5, op.sigma * 0.9999)
    expected = kept(0, op.sigma)
    return all(kept(*trial) == expected for trial in trials)


@tolerance_for(ops.BoxNms)
def box_nms_tolerance(case: Case, slot: str) -> Interval | None:
    """Only scores that decay are computed. All else is copied or counted."""
    assert isinstance(case.op, ops.BoxNms)
    if slot != "roi_scores" or case.op.method not in ("linear", "gaussian"):
        return None
    error = FUNCTION_ERROR * magnitude(case.expected[slot].astype(np.float64)) + NEGLIGIBLE
    return within(case, slot, 1 if case.infos[slot].quantization else error)


@strategy_for(ops.GenerateProposals, FLOATS + BYTES)
def generate_proposals(draw: st.DrawFn, dtype: DType) -> Case:
    op = ops.GenerateProposals(
        _spatial_scale(draw, 1 / 8, 1 / 4, 1),
        pre_nms_limit=_one_of(draw, 6000, 40, None, 1, 7),
        post_nms_limit=_one_of(draw, 300, 20, None, 3),
        iou_threshold=_one_of(draw, 0.7, 0.3, 0.5),
        min_size=_one_of(draw, 4, 0, 16),
        layout=draw(layouts),
        convention=_one_of(draw, *get_args(Convention)),
    )
    rng, images = _rng(draw), _count(draw, st.integers(1, 3))
    plane = _count(draw, st.integers(1, 9)), draw(st.integers(1, 9))
    per_cell = draw(st.integers(1, 5))
    anchors = rng.integers(4, 24, (per_cell, 4)) * (-1, -1, 1, 1) / 2
    # Sizes either stay or outgrow the image, so no box depends on the last bits of exp.
    deltas = rng.integers(-16, 16, (images, *plane, per_cell, 4)) / 32
    deltas[..., 2:] = 5 * (rng.random(deltas[..., 2:].shape) < 0.1)
    deltas = deltas.reshape(images, *plane, 4 * per_cell).transpose(in_layout(range(4), op.layout))
    shape = in_layout((images, *plane, per_cell), op.layout)
    steps = QuantizationInfo(1 / 32, 20 - 128 * (dtype == "int8"))
    values = {
        "scores": _scores(draw, shape, dtype, _one_of(draw, 2**20, 8)),
        "deltas": _add_nonfinite(draw, _stored(deltas, dtype, steps)),
        "anchors": _stored(anchors, dtype if dtype in FLOATS else INT16),
        "image_sizes": _image_sizes(draw, images, _box_type(dtype)),
    }
    return _case(op, values)


@tolerance_for(ops.GenerateProposals)
def proposals_tolerance(case: Case, slot: str) -> Interval | None:
    if slot != "rois":
        return None
    error = 32 * EPSILON * float(real_magnitude(case, "image_sizes").max(initial=0))
    low, high, _ = within(case, slot, 1 if case.infos[slot].quantization else error)
    low[:, 0] = high[:, 0] = case.expected[slot][:, 0]
    return Interval(low, high)


@strategy_for(ops.RoiAlign, FLOATS + BYTES)
def roi_align(draw: st.DrawFn, dtype: DType) -> Case:
    op = ops.RoiAlign(
        (draw(st.integers(1, 4)), draw(st.integers(1, 7))),
        spatial_scale=_spatial_scale(draw, 1 / 4, 1 / 16, 1),
        sampling_ratio=_one_of(draw, 0, 2, 1, (3, 0)),
        aligned=draw(st.booleans()),
        layout=draw(layouts),
    )
    rng, images = _rng(draw), _count(draw, st.integers(1, 3))
    plane = draw(st.integers(1, 12)), draw(st.integers(1, 12))
    src = numeric(draw, dtype, in_layout((images, *plane, draw(sizes)), op.layout))
    boxes = _boxes(rng, _count(draw, st.integers(1, 9)), reach=24) - 5.875
    rois = _add_nonfinite(draw, _rois(draw, boxes, images, _box_type(dtype)))
    for roi, box in zip(rois.stored, rois.real[:, 1:], strict=True):
        # A sample drops to zero one cell outside the image, so disable rois with one on that edge.
        for axis, extent in enumerate(plane):
            positions = sample_positions(op, box, axis).reshape(-1, 1)
            if np.isclose(positions, (-1, extent), rtol=0, atol=1e-3).any():
                roi[0] = images
    # Rounding decides whether a cell has a tiny weight or none, so cells must be finite.
    values = {"src": Value(draw(tensors(src, extremes=dtype not in FLOATS)), src), "rois": rois}
    return _case(op, values, dst=requantized(draw, src))


@tolerance_for(ops.RoiAlign)
def roi_align_tolerance(case: Case, slot: str) -> Interval | None:
    """A sample's position is rounded, which moves it along the slope between two cells."""
    assert isinstance(case.op, ops.RoiAlign)
    cells = max(channels_last(case.infos["src"].shape, case.op.layout)[1:3])
    error = (32 + 8 * cells) * EPSILON * float(real_magnitude(case, "src").max(initial=0))
    if is_float(case):
        return within(case, slot, error)
    return within(case, slot, 1 + math.floor(error / float(scales(case.infos[slot]))))


@strategy_for(ops.RoiPool, FLOATS + BYTES)
def roi_pool(draw: st.DrawFn, dtype: DType) -> Case:
    op = ops.RoiPool(
        (draw(st.integers(1, 4)), draw(st.integers(1, 7))),
        spatial_scale=_spatial_scale(draw, 1 / 4, 0.3, 1),
        layout=draw(layouts),
    )
    images, plane = _count(draw, st.integers(1, 3)), [draw(st.integers(1, 12)) for _ in range(2)]
    src = numeric(draw, dtype, in_layout((images, *plane, draw(sizes)), op.layout))
    boxes = _boxes(_rng(draw), _count(draw, st.integers(1, 9)), reach=24) - 6
    rois = _add_nonfinite(draw, _rois(draw, boxes, images, _box_type(dtype)))
    values = {"src": Value(draw(tensors(src)), src), "rois": rois}
    return _case(op, values, dst=requantized(draw, src))


@strategy_for(ops.DetectionPostprocess, FLOATS + BYTES)
def detection_postprocess(draw: st.DrawFn, dtype: DType) -> Case:
    op = ops.DetectionPostprocess(
        _one_of(draw, 0.3, 0.5, 0.05),
        score_threshold=_one_of(draw, 0, 0.5, -math.inf),
        limit=_one_of(draw, 10, 1, 3, 100),
        method=_one_of(draw, "fast", "regular"),
        class_limit=_one_of(draw, 100, 1, 4),
        classes_per_box=_one_of(draw, 1, 2, 5),
        weights=_one_of(draw, (10, 10, 5, 5), (4, 5, 6, 7)),
        has_background=draw(st.booleans()),
        first_label=draw(st.integers(0, 1)),
        convention=_one_of(draw, "tflite", "nnapi"),
    )
    rng, images, rows = _rng(draw), _count(draw, st.integers(1, 3)), _count(draw)
    classes = op.has_background + _one_of(draw, 3, 1, 2, 20)
    anchors = np.column_stack([rng.integers(0, 40, (rows, 2)), rng.integers(-1, 48, (rows, 2))]) / 2
    deltas = rng.normal(0, 1.5, (images, rows, _one_of(draw, 4, 4, 7)))
    steps = QuantizationInfo(0.05, 100)
    values = {
        "scores": _scores(draw, (images, rows, classes), dtype, _one_of(draw, 2**20, 8)),
        "deltas": _add_nonfinite(draw, _stored(deltas, dtype, steps)),
        "anchors": _stored(anchors, _one_of(draw, dtype, FLOAT32), QuantizationInfo(0.5, 2)),
    }
    stricter, laxer = (
        _case(replace(op, iou_threshold=op.iou_threshold + nudge), values).expected
        for nudge in (-1e-4, 1e-4)
    )
    if any(stricter[slot].tobytes() != laxer[slot].tobytes() for slot in stricter):
        # An IoU is too near the threshold. With zero deltas, boxes equal their anchors exactly.
        values["deltas"] = _stored(np.zeros_like(deltas), dtype, steps)
    return _case(op, values)


@tolerance_for(ops.DetectionPostprocess)
def postprocess_tolerance(case: Case, slot: str) -> Interval | None:
    """Only boxes are computed. A corner's error scales with its box and with the anchors."""
    if slot != "boxes":
        return None
    reach = magnitude(case.expected[slot].astype(np.float64)).max(axis=-1, keepdims=True)
    is_found = np.arange(reach.shape[1]) < case.expected["count"][:, None]
    reach += real_magnitude(case, "anchors").max(initial=0) * is_found[..., None]
    return within(case, slot, 32 * EPSILON * reach)
