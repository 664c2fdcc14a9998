"""The references of boxes, suppression, proposals and regions of interest."""

import math

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import FLOAT32, TensorInfo
from ._values import Value, reference_for, round_away, store
from ._windows import to_nhwc


@reference_for(ops.ComputeAnchors)
def compute_anchors(op: ops.ComputeAnchors, src: Value, dst: TensorInfo) -> Array:
    strides = 1 / np.array(op.spatial_scale, FLOAT32)
    y, x = np.indices(np.array(op.size).tolist()) * strides.reshape(2, 1, 1)
    shifts = np.stack([x, y, x, y], axis=-1).reshape(-1, 1, 4)
    return store((src.real + shifts).reshape(dst.shape), dst, ties_away=True)


def images_of(rois: Value, images: int) -> Array:
    """The image index of each roi, or -1 if it is out of range."""
    index = rois.stored[:, 0].astype(np.float64)
    return np.where((index >= 0) & (index < images), index, -1).astype(np.int64)


@reference_for(ops.BoxTransform)
def box_transform(
    op: ops.BoxTransform,
    boxes: Value,
    deltas: Value,
    dst: TensorInfo,
    image_sizes: Value | None = None,
) -> Array:
    rows, is_nnapi = len(boxes.stored), op.convention == "nnapi"
    images, scale = np.zeros(rows, np.int64), np.ones((rows, 1, 1))
    if image_sizes is not None:
        if boxes.info.shape[1] == 5:
            images = images_of(boxes, len(image_sizes.stored))
        sizes = image_sizes.real[images, None]
        scale = sizes[..., 2:] if sizes.shape[2] == 3 else scale

    corners = boxes.real[:, None, -4:] / scale
    changes = deltas.real.reshape(rows, dst.shape[1] // 4, 4) / op.weights
    cap = op.max_size_delta
    if cap is None:
        cap = math.inf if is_nnapi else math.log(1000 / 16)
    sides = corners[..., 2:] - corners[..., :2] + (not is_nnapi)
    centers = corners[..., :2] + sides / 2 + changes[..., :2] * sides
    # The exponential is rounded to float32, so that it overflows where a kernel's does.
    sides = sides * np.exp(np.minimum(changes[..., 2:], cap)).astype(FLOAT32)
    ends = centers - sides / 2, centers + sides / 2 - (op.convention == "caffe2")
    result = np.concatenate(ends, axis=-1)

    if image_sizes is not None:
        edges = sizes[..., [1, 0, 1, 0]] / scale
        edges = edges if is_nnapi else np.floor(edges + 0.5) - 1
        result = np.maximum(result, 0)
        result = np.where(result > edges, edges, result) * (scale if op.apply_scale else 1)
    result[images < 0] = 0
    return store(result.reshape(dst.shape), dst, ties_away=True)


def ious_of(box: Array, others: Array, extra: int) -> Array:
    """The IoU of ``box`` with each other box, in float32 so that overflows and ties match."""
    low, high = np.maximum(box[:2], others[:, :2]), np.minimum(box[2:], others[:, 2:])
    shared = np.maximum(high - low + extra, 0).prod(axis=1)
    areas = (others[:, 2:] - others[:, :2] + extra).prod(axis=1)
    ious = shared / ((box[2:] - box[:2] + extra).prod() + areas - shared)
    return np.where(np.isnan(ious), 0, ious)


def _candidates(op: ops.BoxNms, scores: Array, boxes: Array, size: Array | None) -> Array:
    is_nnapi = op.convention == "nnapi"
    sides = boxes[:, 2:] - boxes[:, :2] + int(not is_nnapi)
    passes = (scores > op.score_threshold) & np.isfinite(boxes).all(axis=1)
    if op.min_size is not None:
        scale = size[2] if size is not None and len(size) == 3 else 1
        passes &= (sides > op.min_size if is_nnapi else sides >= op.min_size * scale).all(axis=1)
    if size is not None:
        passes &= (boxes[:, :2] + sides / 2 < size[[1, 0]]).all(axis=1)
    return np.flatnonzero(passes)


def _select(op: ops.BoxNms, scores: Array, boxes: Array, rows: Array) -> list[tuple[int, float]]:
    """The rows that one class of one image keeps, with their scores."""
    is_nnapi = op.convention == "nnapi"
    scores = scores.copy()
    selected: list[tuple[int, float]] = []
    while len(rows) and len(selected) != op.limit:
        best = rows[np.argmax(scores[rows])]
        selected.append((best, scores[best]))
        rows = rows[rows != best]
        ious = ious_of(boxes[best], boxes[rows], int(not is_nnapi))
        overlaps = ious >= op.iou_threshold if is_nnapi else ious > op.iou_threshold
        if op.method == "hard":
            rows = rows[~overlaps]
            continue
        if op.method == "gaussian":
            scores[rows] *= np.exp(-(ious.astype(np.float64) ** 2) / op.sigma).astype(FLOAT32)
        else:
            scores[rows] *= np.where(overlaps, 1 - ious if op.method == "linear" else 0, 1)
        rows = rows[scores[rows] >= op.min_score]
    return selected


@reference_for(ops.BoxNms)
def box_nms(
    op: ops.BoxNms,
    scores: Value,
    boxes: Value,
    rois: TensorInfo,
    roi_scores: TensorInfo,
    batch_splits: Value | None = None,
    image_sizes: Value | None = None,
    **other_outputs: TensorInfo,
) -> tuple[Array, ...]:
    rows, classes = scores.info.shape
    real_scores, corners = scores.real, boxes.real.astype(FLOAT32).reshape(rows, classes, 4)
    splits = [rows] if batch_splits is None else batch_splits.stored.tolist()
    # The columns are image, box, score, class and row.
    table, counts, start = np.zeros((rois.shape[0], 8)), list[int](), 0
    for image, split in enumerate(splits):
        own = slice(start, min(start + max(split, 0), rows))
        size = None if image_sizes is None else image_sizes.real[image].astype(FLOAT32)
        found = []
        for label in range(1, classes) if classes > 1 else [0]:
            tensors = real_scores[own, label], corners[own, label]
            for row, score in _select(op, *tensors, _candidates(op, *tensors, size)):
                found.append((image, *corners[start + row, label], score, label, start + row))
        best = np.argsort([-entry[5] for entry in found], kind="stable")[: op.limit]
        for place, number in enumerate(sorted(best), start=sum(counts)):
            table[place] = found[number]
        counts.append(len(best))
        start = own.stop

    stored_rois = store(table[:, :5], rois, ties_away=True)
    stored_rois[:, 0] = table[:, 0]
    integers = (np.array(column, np.int32) for column in (table[:, 6], table[:, 7], counts))
    return stored_rois, store(table[:, 5], roi_scores), *integers


def _plain(array: Array) -> Value:
    stored = array.astype(FLOAT32)
    return Value(stored, TensorInfo.of(stored))


@reference_for(ops.GenerateProposals)
def generate_proposals(
    op: ops.GenerateProposals,
    scores: Value,
    deltas: Value,
    anchors: Value,
    image_sizes: Value,
    rois: TensorInfo,
    roi_scores: TensorInfo,
    count: TensorInfo,
) -> tuple[Array, ...]:
    images, height, width, per_cell = to_nhwc(scores.stored, op.layout).shape
    total = height * width * per_cell
    all_scores = to_nhwc(scores.real, op.layout).reshape(images, total)
    all_deltas = to_nhwc(deltas.real, op.layout).reshape(images, total, 4)
    spread = ops.ComputeAnchors((height, width), spatial_scale=op.spatial_scale)
    all_anchors = compute_anchors(spread, anchors, TensorInfo((total, 4), FLOAT32))

    best = np.argsort(-all_scores, axis=1, kind="stable")[:, : op.pre_nms_limit]
    image, anchor = np.repeat(np.arange(images), best.shape[1]), best.ravel()
    boxes = box_transform(
        ops.BoxTransform(op.convention),
        _plain(np.column_stack([image, all_anchors[anchor]])),
        _plain(all_deltas[image, anchor]),
        TensorInfo((best.size, 4), FLOAT32),
        _plain(image_sizes.real[:, :2]),
    )
    if rois.quantization and op.convention == "acl":
        boxes = store(boxes, rois) / 8
    suppress = ops.BoxNms(
        op.iou_threshold,
        score_threshold=-math.inf,
        limit=op.post_nms_limit,
        min_size=op.min_size,
        convention=op.convention,
    )
    splits = np.full(images, best.shape[1], np.int32)
    candidates = _plain(all_scores[image, anchor, None]), _plain(boxes)
    results = box_nms(suppress, *candidates, rois, roi_scores, Value(splits, count), image_sizes)
    return results[0], results[1], results[4]


def sample_positions(op: ops.RoiAlign, box: Array, axis: int) -> Array:
    """(bins, samples) positions on the feature map, down (axis 0) or across (axis 1)."""
    bins, scale, ratio = (
        np.array(pair)[axis].item() for pair in (op.size, op.spatial_scale, op.sampling_ratio)
    )
    low, high = box[1 - axis :: 2] * scale
    if not (abs(low) < 2**24 and abs(high) < 2**24):
        return np.zeros((bins, 0))
    size = (high - low if op.aligned else max(high - low, 1)) / bins
    samples = ratio or max(math.ceil(np.float32(size)), 0)
    offsets = np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / samples
    return np.asarray(low - 0.5 * op.aligned + offsets * size)


def _weights(positions: Array, extent: int) -> Array:
    weights = np.zeros((len(positions), extent))
    for row, samples in zip(weights, positions, strict=True):
        inside = np.clip(samples[(samples >= -1) & (samples <= extent)], 0, extent - 1)
        row += np.maximum(1 - np.abs(inside[:, None] - np.arange(extent)), 0).sum(axis=0)
    return np.asarray(weights / max(positions.shape[1], 1))


@reference_for(ops.RoiAlign)
def roi_align(op: ops.RoiAlign, src: Value, rois: Value, dst: TensorInfo) -> Array:
    result = np.zeros(dst.shape)
    maps, bins = to_nhwc(src.real, op.layout), to_nhwc(result, op.layout)
    boxes = rois.real[:, 1:]
    for out, box, image in zip(bins, boxes, images_of(rois, len(maps)), strict=True):
        if image < 0:
            continue
        down, across = (_weights(sample_positions(op, box, n), maps.shape[1 + n]) for n in (0, 1))
        for y, x in np.ndindex(out.shape[:2]):
            # Cells without weight are left out, since they may hold NaN.
            rows, columns = np.flatnonzero(down[y]), np.flatnonzero(across[x])
            cells = maps[image][np.ix_(rows, columns)]
            out[y, x] = np.einsum("i,j,ijc->c", down[y, rows], across[x, columns], cells)
    return store(result, dst)


def _bins(ends: Array, count: int) -> list[slice]:
    """The cells of each bin along one axis. Edges are found in float32, as kernels find them."""
    low, high = map(int, round_away(ends))
    size = np.float32(max(high - low + 1, 1)) / np.float32(count)
    edges = np.arange(count + 1).astype(FLOAT32) * size
    pairs = zip(np.floor(edges[:-1]), np.ceil(edges[1:]), strict=True)
    return [slice(max(low + int(first), 0), max(low + int(stop), 0)) for first, stop in pairs]


@reference_for(ops.RoiPool)
def roi_pool(op: ops.RoiPool, src: Value, rois: Value, dst: TensorInfo) -> Array:
    result = np.zeros(dst.shape)
    maps, bins = to_nhwc(src.real, op.layout), to_nhwc(result, op.layout)
    scales = np.array(op.spatial_scale)[[1, 0, 1, 0]]
    boxes = (rois.real[:, 1:] * scales).astype(FLOAT32).astype(np.float64)
    for out, box, image in zip(bins, boxes, images_of(rois, len(maps)), strict=True):
        if image < 0 or not (np.abs(box) < 2**24).all():
            continue
        down, across = _bins(box[1::2], out.shape[0]), _bins(box[::2], out.shape[1])
        for y, x in np.ndindex(out.shape[:2]):
            if (cells := maps[image, down[y], across[x]]).size:
                out[y, x] = cells.max(axis=(0, 1))
    return store(result, dst)


def decoded(op: ops.DetectionPostprocess, deltas: Value, anchors: Value) -> Array:
    changes, sides = deltas.real[..., :4] / op.weights, anchors.real[:, 2:]
    centers = anchors.real[:, :2] + changes[..., :2] * sides
    # The exponential is rounded to float32, so that it overflows where a kernel's does.
    halves = np.exp(changes[..., 2:]).astype(FLOAT32) * sides / 2
    return np.concatenate([centers - halves, centers + halves], axis=-1).astype(FLOAT32)


def _select_in_class(
    op: ops.DetectionPostprocess, scores: Array, boxes: Array, limit: int
) -> list[int]:
    is_nnapi = op.convention == "nnapi"
    passes = scores > op.score_threshold if is_nnapi else scores >= op.score_threshold
    rows = np.flatnonzero(passes & (scores > -np.inf) & np.isfinite(boxes).all(axis=1))
    selected: list[int] = []
    while len(rows) and len(selected) < limit:
        selected.append(best := rows[np.argmax(scores[rows])])
        ious = ious_of(boxes[best], boxes[rows], 0)
        overlaps = ious >= op.iou_threshold if is_nnapi else ious > op.iou_threshold
        rows = rows[~overlaps & (rows != best)]
    return selected


def _detect(op: ops.DetectionPostprocess, scores: Array, boxes: Array) -> list[tuple[int, int]]:
    """The anchor and the class of each row of the result."""
    if op.method == "regular":
        found = [
            (row, label)
            for label, column in enumerate(scores.T)
            for row in _select_in_class(op, column, boxes, op.class_limit)
        ]
        return sorted(found, key=lambda place: -scores[place])[: op.limit]
    ranked = np.where(np.isnan(scores), -np.inf, scores)
    return [
        (row, label)
        for row in _select_in_class(op, ranked.max(axis=1), boxes, op.limit)
        for label in np.argsort(-ranked[row], kind="stable")[: op.classes_per_box]
    ]


@reference_for(ops.DetectionPostprocess)
def detection_postprocess(
    op: ops.DetectionPostprocess,
    scores: Value,
    deltas: Value,
    anchors: Value,
    **outputs: TensorInfo,
) -> tuple[Array, ...]:
    boxes, box_scores, classes, count = (np.zeros(x.shape, x.dtype) for x in outputs.values())
    foreground = scores.real[..., int(op.has_background) :]
    for image, corners in enumerate(decoded(op, deltas, anchors)):
        found = _detect(op, foreground[image], corners)
        count[image] = len(found)
        for place, (row, label) in enumerate(found):
            boxes[image, place] = corners[row]
            box_scores[image, place] = foreground[image, row, label]
            classes[image, place] = label + op.first_label
    return boxes, box_scores, classes, count
