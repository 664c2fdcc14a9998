"""The detection operators: worked examples, values that make no sense, and refusals."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opslib import ConfigError, OutputInfo, QuantizationInfo, TensorInfo, ops, testing
from opslib.ops.detection import DetectionPostprocess, RoiPool

CONVENTIONS = "acl", "caffe2", "nnapi"
EIGHTHS = QuantizationInfo(0.125)
SPECIAL = [math.nan, math.inf, -math.inf, 3e38, -3e38]


def run(backend, op, infos=None, **inputs):
    """The outputs, once they are seen to agree with the reference."""
    case = testing.Case(op, inputs, **(infos or {}))
    outputs = backend.configure(op, **case.infos)(**inputs)
    testing.check_outputs(case, outputs)
    return outputs


def kept_rows(backend, op, boxes, scores, dtype="float32", **inputs):
    scores = np.array(scores, dtype)[:, None]
    *_, indices, count = run(backend, op, scores=scores, boxes=np.array(boxes, dtype), **inputs)
    return indices[: count.sum()].tolist()


def apart(count):
    return np.float32([[10 * n, 0, 10 * n + 4, 4] for n in range(count)])


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_equal_scores_go_to_the_lower_row(backend, convention):
    op = ops.BoxNms(0.5, convention=convention)
    assert kept_rows(backend, op, [[0, 0, 4, 4]] * 3, [0.5] * 3) == [0]


def test_both_zeros_are_equal_scores(backend):
    op = ops.BoxNms(score_threshold=-1)
    assert kept_rows(backend, op, apart(3), [-0.0, 0.0, -0.0]) == [0, 1, 2]


def test_a_suppressed_box_suppresses_nothing(backend):
    boxes = [[0, 0, 4, 1], [1, 0, 5, 1], [2, 0, 6, 1]]
    op = ops.BoxNms(0.5, convention="nnapi")
    assert kept_rows(backend, op, boxes, [0.9, 0.8, 0.7]) == [0, 2]


@pytest.mark.parametrize(
    ("convention", "boxes", "threshold", "kept"),
    [
        ("acl", [[0, 0, 1, 1], [0, 0, 1, 0]], 0.5, [0, 1]),
        ("caffe2", [[0, 0, 1, 1], [0, 0, 1, 0]], 0.5, [0, 1]),
        ("nnapi", [[0, 0, 2, 2], [0, 0, 2, 1]], 0.5, [0]),
        ("nnapi", [[0, 0, 2, 2], [0, 0, 2, 1]], 0.501, [0, 1]),
        ("acl", [[0, 0, 2, 2], [0, 0, 2, 1]], 0.66, [0]),
        ("acl", [[0, 0, 2, 2], [0, 0, 2, 1]], 0.67, [0, 1]),
    ],
)
def test_iou_at_the_threshold_and_the_extra_pixel(backend, convention, boxes, threshold, kept):
    op = ops.BoxNms(threshold, convention=convention)
    assert kept_rows(backend, op, boxes, [0.9, 0.8]) == kept


@pytest.mark.parametrize("method", ["hard", "linear", "gaussian", "original"])
def test_boxes_without_area_do_not_overlap(backend, method):
    op = ops.BoxNms(0.5, method=method, convention="nnapi")
    assert kept_rows(backend, op, [[1, 1, 1, 1]] * 2, [0.9, 0.8]) == [0, 1]


@pytest.mark.parametrize(("threshold", "kept"), [(0.9666, [0]), (0.9668, [0, 1])])
def test_areas_beyond_float16(backend, threshold, kept):
    boxes, op = [[0, 0, 300, 300], [0, 0, 300, 290]], ops.BoxNms(threshold, convention="nnapi")
    assert kept_rows(backend, op, boxes, [0.9, 0.8], "float16") == kept


def test_size_deltas_are_capped(backend):
    boxes, deltas = np.float32([[0, 0, 15, 15]]), np.float32([[0, 0, 100, 0]])
    ((x1, _, x2, _),) = run(backend, ops.BoxTransform(), boxes=boxes, deltas=deltas)
    assert x2 - x1 == pytest.approx(1000)


def test_the_limit_cuts_ties_by_class_and_then_by_row(backend):
    scores, boxes = np.full((3, 3), 0.5, "float32"), np.tile(apart(3), 3)
    scores[2, 2] = 0.9
    _, _, classes, indices, count = run(backend, ops.BoxNms(limit=3), scores=scores, boxes=boxes)
    assert (classes.tolist(), indices.tolist(), count.tolist()) == ([1, 1, 2], [0, 1, 2], [3])


@pytest.mark.parametrize("limit", [None, 70])
@pytest.mark.parametrize("method", ["hard", "linear", "gaussian", "original"])
def test_hundreds_of_boxes_in_several_classes_and_images(backend, method, limit):
    rng = np.random.default_rng(0)
    corners = rng.integers(0, 150, (500, 3, 2))
    boxes = np.concatenate([corners, corners + rng.integers(8, 30, corners.shape)], axis=2)
    *_, count = run(
        backend,
        ops.BoxNms(method=method, limit=limit, min_score=0.3),
        scores=rng.random((500, 3), "float32"),
        boxes=boxes.reshape(500, 12).astype("float32"),
        batch_splits=np.int32([300, 0, 200]),
    )
    assert (count >= [70, 0, 70]).all()


def three_cells():
    deltas = np.zeros((1, 1, 3, 4), "float32")
    deltas[0, 0, 1] = 0.25, 0, math.log(2), 0
    return {
        "scores": np.float32([0.9, 0.8, 0.7]).reshape(1, 1, 3, 1),
        "deltas": deltas,
        "anchors": np.float32([[0, 0, 15, 15]]),
        "image_sizes": np.float32([[32, 80, 1]]),
    }


@pytest.mark.parametrize(
    ("convention", "boxes"),
    [
        ("acl", [[0, 0, 16, 16], [28, 0, 60, 16], [64, 0, 79, 16]]),
        ("caffe2", [[0, 0, 15, 15], [28, 0, 59, 15], [64, 0, 79, 15]]),
        ("nnapi", [[0, 0, 15, 15], [28.25, 0, 58.25, 15], [64, 0, 79, 15]]),
    ],
)
def test_proposals_that_do_not_touch_all_survive(backend, convention, boxes):
    op, inputs = ops.GenerateProposals(1 / 32, min_size=4, convention=convention), three_cells()
    rois, scores, count = run(backend, op, **inputs)
    assert count.tolist() == [3]
    assert_allclose(rois, np.pad(boxes, ((0, 0), (1, 0))), atol=1e-5)
    assert_array_equal(scores, inputs["scores"].ravel())


def test_quantized_proposals_have_a_plain_batch_index_and_end_in_real_zeros(backend):
    inputs = {
        "scores": np.uint8([90, 200, 150, 120]).reshape(2, 1, 1, 2),
        "deltas": np.full((2, 1, 1, 8), 128, "uint8"),
        "anchors": np.int16([[0, 0, 160, 160]] * 2),
        "image_sizes": np.uint16([[800, 800]] * 2),
    }
    steps = {"scores": QuantizationInfo(0.01, 100), "deltas": QuantizationInfo(0.05, 128)}
    infos = {slot: TensorInfo.of(x, steps.get(slot, EIGHTHS)) for slot, x in inputs.items()}
    rois, scores, count = run(backend, ops.GenerateProposals(convention="caffe2"), infos, **inputs)
    assert rois.tolist() == [[0, 0, 0, 160, 160], [1, 0, 0, 160, 160], [0] * 5, [0] * 5]
    assert (scores.tolist(), count.tolist()) == ([200, 150, 100, 100], [1, 1])


@pytest.mark.parametrize("spread", [0, 2**-18, 1, 1e30])
def test_the_best_of_many_anchors_however_close_their_scores(backend, spread):
    noise = np.random.default_rng(0).standard_normal((2, 40, 50, 1))
    scores = (0.5 + spread * noise).astype("float32")
    rois, _, _ = run(
        backend,
        ops.GenerateProposals(1 / 8, pre_nms_limit=500, post_nms_limit=None, min_size=0),
        scores=scores,
        deltas=np.zeros((2, 40, 50, 4), "float32"),
        anchors=np.float32([[0, 0, 3, 3]]),
        image_sizes=np.float32([[320, 400]] * 2),
    )
    best = np.argsort(-scores.reshape(2, -1), kind="stable")[:, :500]
    assert_array_equal(rois[:, 2] / 8 * 50 + rois[:, 1] / 8, best.ravel())


@pytest.mark.parametrize(("aligned", "first"), [(False, 2), (True, 1.5)])
def test_roi_align_of_a_ramp_gives_the_centers_of_its_bins(backend, aligned, first):
    src = np.tile(np.arange(8, dtype="float32"), (8, 1)).reshape(1, 8, 8, 1)
    op = ops.RoiAlign((1, 2), aligned=aligned)
    result = run(backend, op, src=src, rois=np.float32([[0, 1, 1, 5, 5]]))
    assert_allclose(result.ravel(), [first, first + 2], atol=1e-6)


@pytest.mark.parametrize("method", ["hard", "linear", "gaussian", "original"])
def test_nan_scores_and_boxes_that_are_not_finite_are_no_candidates(backend, method):
    boxes = apart(7)
    boxes[3, 0], boxes[4, 2] = math.nan, math.inf
    boxes[6] = -3e38, -3e38, 3e38, 3e38
    scores = [math.nan, -math.inf, 0.5, 0.9, 0.9, math.inf, 0.25]
    op = ops.BoxNms(score_threshold=-math.inf, method=method)
    assert kept_rows(backend, op, boxes, scores) == [5, 2, 6]


@pytest.mark.parametrize(
    ("splits", "counts"),
    [([2**31 - 1] * 3, [5, 0, 0]), ([-(2**31), 2, 9], [0, 2, 3]), ([1, 0, 1], [1, 0, 1])],
)
def test_batch_splits_that_do_not_add_up(backend, splits, counts):
    inputs = {"scores": np.ones((5, 1), "float32"), "boxes": apart(5)}
    *_, count = run(backend, ops.BoxNms(), **inputs, batch_splits=np.int32(splits))
    assert count.tolist() == counts


@pytest.mark.parametrize("index", [-1, -0.5, 2, 2**31, *SPECIAL])
def test_a_batch_index_out_of_range_gives_zeros(backend, index):
    rois = np.float32([[index, 1, 1, 3, 3], [1, 1, 1, 3, 3]])
    pooled = run(backend, ops.RoiAlign(2), src=np.ones((2, 4, 4, 3), "float32"), rois=rois)
    deltas, sizes = np.zeros((2, 4), "float32"), np.float32([[9, 9]] * 2)
    moved = run(backend, ops.BoxTransform(), boxes=rois, deltas=deltas, image_sizes=sizes)
    for result in (pooled, moved):
        assert not result[0].any()
        assert result[1].all()


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_rois_that_are_not_finite_give_zeros(backend, aligned, sampling_ratio):
    rois = np.tile(np.float32([0, 1, 1, 3, 3]), (4 * len(SPECIAL), 1))
    for n, roi in enumerate(rois):
        roi[1 + n % 4] = SPECIAL[n // 4]
    op = ops.RoiAlign(2, aligned=aligned, sampling_ratio=sampling_ratio)
    assert not run(backend, op, src=np.ones((1, 4, 4, 3), "float32"), rois=rois).any()


def test_a_vast_roi_costs_no_more_than_the_image(backend):
    src = np.ones((1, 4, 4, 1), "float32")
    rois = np.tile(np.float32([0, -4e6, -4e6, 4e6, 4e6]), (20_000, 1))
    kernel = backend.configure(ops.RoiAlign(1), src=TensorInfo.of(src), rois=TensorInfo.of(rois))
    assert_allclose(kernel(src=src, rois=rois), (5 / 8e6) ** 2, rtol=1e-5)


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("slot", ["scores", "deltas", "anchors", "image_sizes"])
def test_proposals_from_values_that_are_not_finite(backend, convention, slot):
    op = ops.GenerateProposals(1 / 32, pre_nms_limit=2, min_size=4, convention=convention)
    for value in (math.nan, math.inf, -math.inf):
        for position in range(3):
            inputs = three_cells()
            inputs[slot].flat[position] = value
            run(backend, op, **inputs)


def test_roi_pool_rounds_corners_away_and_includes_both(backend):
    src = -np.arange(1, 7, dtype=np.float32).reshape(1, 1, 6, 1)
    rois = np.float32([[0, 0.5, 0, 2.5, 0], [0, 4, 0, 7, 0], [0, 3, 0, 1, 0]])
    dst = run(backend, RoiPool((1, 2)), src=src, rois=rois)
    assert dst.reshape(3, 2).tolist() == [[-2, -3], [-5, 0], [-4, -4]]


def test_roi_pool_gives_zeros_for_rois_that_make_no_sense(backend):
    rois = np.tile(np.float32([0, -1e7, -1e7, 1e7, 1e7]), (5, len(SPECIAL), 1))
    for column in range(5):
        rois[column, :, column] = SPECIAL
    rois = np.float32([*rois.reshape(-1, 5), [0, -1e7, -1e7, 1e7, 1e7]])
    dst = run(backend, RoiPool(1), src=np.ones((1, 2, 2, 1), np.float32), rois=rois)
    assert dst.ravel().tolist() == [0] * (len(rois) - 1) + [1]


def detect(backend, op, scores, anchors):
    """The scores and classes that are found in one image, whose boxes are its anchors."""
    inputs = {"scores": np.float32([scores]), "anchors": np.float32(anchors)}
    deltas = np.zeros((1, len(anchors), 4), np.float32)
    _, box_scores, classes, (count,) = run(backend, op, **inputs, deltas=deltas)
    return list(zip(box_scores[0, :count].tolist(), classes[0, :count].tolist(), strict=True))


@pytest.mark.parametrize(("convention", "kept"), [("tflite", [3, 2, 1]), ("nnapi", [3])])
def test_postprocessing_conventions_differ_at_both_thresholds(backend, convention, kept):
    op = DetectionPostprocess(0.5, score_threshold=1, convention=convention)
    anchors = [[0, 0, 2, 2], [0, 0, 2, 1], [9, 9, 1, 1]]
    assert detect(backend, op, [[9, 3], [9, 2], [9, 1]], anchors) == [(n, 0) for n in kept]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [(5, 0), (-1, 1)]),
        ({"classes_per_box": 3, "first_label": 1}, [(5, 1), (2, 2), (-1, 2), (-2, 1)]),
        ({"has_background": False}, [(9, 0), (9, 0)]),
        ({"method": "regular"}, [(5, 0), (4, 1), (-1, 1), (-2, 0)]),
        ({"method": "regular", "class_limit": 1}, [(5, 0), (4, 1)]),
        ({"method": "regular", "limit": 3}, [(5, 0), (4, 1), (-1, 1)]),
    ],
)
def test_postprocessing_methods(backend, settings, expected):
    op = DetectionPostprocess(score_threshold=-math.inf, **settings)
    anchors = [[0, 0, 2, 2], [0, 0, 2, 2], [9, 9, 1, 1]]
    assert detect(backend, op, [[9, 5, 2], [9, 3, 4], [9, -2, -1]], anchors) == expected


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: ops.BoxNms(1.5), "iou_threshold"),
        (lambda: ops.BoxNms(limit=0), "limit"),
        (lambda: ops.BoxNms(method="soft"), "method"),
        (lambda: ops.BoxNms(score_threshold=math.nan), "score_threshold"),
        (lambda: ops.BoxTransform("onnx"), "convention"),
        (lambda: ops.BoxTransform(weights=(1, 1, 0, 1)), "weights"),
        (lambda: ops.ComputeAnchors((1, 2, 3)), "size"),
        (lambda: ops.GenerateProposals(0), "spatial_scale"),
        (lambda: ops.GenerateProposals(min_size=-1), "min_size"),
        (lambda: DetectionPostprocess(limit=0), "limit"),
        (lambda: DetectionPostprocess(convention="acl"), "convention"),
        (lambda: RoiPool(0), "size"),
        (lambda: ops.RoiAlign(7, sampling_ratio=-1), "sampling_ratio"),
    ],
)
def test_bad_parameters_are_refused(build, name):
    with pytest.raises(ConfigError, match=f": {name} must be"):
        build()


def floats(*shape):
    return TensorInfo(shape, "float32")


VALID = {
    ops.ComputeAnchors(2): {"src": floats(3, 4)},
    ops.BoxTransform(): {"boxes": floats(3, 4), "deltas": floats(3, 8)},
    ops.BoxNms(): {"scores": floats(3, 2), "boxes": floats(3, 8)},
    ops.RoiAlign(2): {"src": floats(1, 4, 4, 3), "rois": TensorInfo((2, 5), "float16")},
    ops.GenerateProposals(): {slot: TensorInfo.of(x) for slot, x in three_cells().items()},
    RoiPool(2): {"src": floats(1, 4, 4, 3), "rois": floats(2, 5)},
    DetectionPostprocess(): {
        "scores": floats(1, 3, 2),
        "deltas": floats(1, 3, 6),
        "anchors": floats(3, 4),
    },
}


@pytest.mark.parametrize(
    ("op", "slot", "info"),
    [
        (ops.ComputeAnchors(2), "src", floats(3, 5)),
        (ops.BoxTransform(), "boxes", TensorInfo((3, 4), "uint16", QuantizationInfo(0.25))),
        (ops.BoxTransform(), "deltas", floats(3, 6)),
        (ops.BoxTransform(), "image_sizes", floats(2, 2)),
        (ops.BoxTransform(), "dst", OutputInfo("int32")),
        (ops.BoxNms(), "boxes", floats(3, 4)),
        (ops.BoxNms(), "batch_splits", floats(1)),
        (ops.BoxNms(), "count", OutputInfo("uint32")),
        (ops.RoiAlign(2), "rois", floats(2, 4)),
        (ops.RoiAlign(2), "src", floats(1, 0, 4, 3)),
        (ops.RoiAlign(2), "src", floats(2049, 4, 4, 3)),
        (ops.GenerateProposals(), "deltas", TensorInfo((1, 1, 3, 4), "float16")),
        (ops.GenerateProposals(), "anchors", floats(2, 4)),
        (ops.GenerateProposals(), "image_sizes", floats(2, 3)),
        (ops.GenerateProposals(), "rois", floats(4, 5)),
        (RoiPool(2), "rois", floats(2, 4)),
        (DetectionPostprocess(), "scores", floats(1, 3, 1)),
        (DetectionPostprocess(), "deltas", floats(1, 3, 3)),
        (DetectionPostprocess(), "deltas", floats(3, 4)),
        (DetectionPostprocess(), "anchors", floats(2, 4)),
        (DetectionPostprocess(), "anchors", TensorInfo((3, 4), "uint8")),
    ],
)
def test_bad_infos_are_refused(backend, op, slot, info):
    assert backend.validate(op, **VALID[op])
    with pytest.raises(ConfigError, match=f"^{type(op).__name__}: {slot} must be"):
        backend.configure(op, **VALID[op] | {slot: info})


def test_the_example_finds_every_object_and_draws_it(tmp_path):
    image = pytest.importorskip("PIL.Image")
    script = Path(__file__).parents[2] / "examples" / "proposals.py"
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert "5 of 5 objects" in done.stdout
    with image.open(tmp_path / "proposals.png") as picture:
        assert picture.size == (640, 416)
