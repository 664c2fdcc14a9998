"""Runs the published NNAPI, ACL and Caffe2 cases of the detection operators on a backend."""

import math

import numpy as np

from opslib import TensorInfo, ops
from .operands import array_of, info_of


def run(backend, op, tensors, **outputs):
    """``tensors`` holds arrays, or (array, quantization) pairs."""
    pairs = {slot: x if isinstance(x, tuple) else (x, None) for slot, x in tensors.items()}
    infos = {slot: TensorInfo.of(*pair) for slot, pair in pairs.items()}
    return backend.configure(op, **infos, **outputs)(**{s: pair[0] for s, pair in pairs.items()})


def _limit(value):
    return value if value > 0 else None


def tensor_of(operand):
    return array_of(operand), info_of(operand).quantization


def scalars_of(operands):
    return [operand["values"][0] for operand in operands]


def rois_of(boxes, batch_index):
    corners, quantization = tensor_of(boxes)
    return np.column_stack([array_of(batch_index).astype(corners.dtype), corners]), quantization


def _nnapi_proposals(backend, case):
    ratio_h, ratio_w, before, after, iou_threshold, min_size, nchw = scalars_of(case["inputs"][4:])
    op = ops.GenerateProposals(
        (1 / ratio_h, 1 / ratio_w),
        pre_nms_limit=_limit(before),
        post_nms_limit=_limit(after),
        iou_threshold=iou_threshold,
        min_size=min_size,
        layout="nchw" if nchw else "nhwc",
        convention="nnapi",
    )
    slots = "scores", "deltas", "anchors", "image_sizes"
    tensors = dict(zip(slots, map(tensor_of, case["inputs"][:4]), strict=True))
    rois, scores, count = run(backend, op, tensors)
    found = count.sum()
    return [scores[:found], rois[:found, 1:], rois[:found, 0].astype(np.int32)]


def _nnapi_transform(backend, case):
    boxes, deltas, batch_index, image_sizes = case["inputs"]
    tensors = {
        "boxes": rois_of(boxes, batch_index),
        "deltas": tensor_of(deltas),
        "image_sizes": tensor_of(image_sizes),
    }
    return [run(backend, ops.BoxTransform("nnapi"), tensors)]


def _nnapi_nms(backend, case):
    scores, boxes, batch_index, *settings = case["inputs"]
    score_threshold, limit, kernel, iou_threshold, sigma, min_score = scalars_of(settings)
    op = ops.BoxNms(
        iou_threshold,
        score_threshold=score_threshold,
        limit=_limit(limit),
        method=("hard", "linear", "gaussian")[kernel],
        sigma=sigma,
        min_score=min_score,
        convention="nnapi",
    )
    splits = np.bincount(array_of(batch_index)).astype(np.int32)
    tensors = {"scores": tensor_of(scores), "boxes": tensor_of(boxes), "batch_splits": splits}
    *results, count = run(backend, op, tensors)
    rois, kept_scores, classes, _ = (result[: count.sum()] for result in results)
    return [kept_scores, rois[:, 1:], classes, rois[:, 0].astype(np.int32)]


def _nnapi_roi_align(backend, case):
    src, boxes, batch_index, *settings = case["inputs"]
    height, width, ratio_h, ratio_w, samples_h, samples_w, nchw = scalars_of(settings)
    op = ops.RoiAlign(
        (height, width),
        spatial_scale=(1 / ratio_h, 1 / ratio_w),
        sampling_ratio=(samples_h, samples_w),
        layout="nchw" if nchw else "nhwc",
    )
    tensors = {"src": tensor_of(src), "rois": rois_of(boxes, batch_index)}
    return [run(backend, op, tensors, dst=info_of(case["outputs"][0]))]


NNAPI = {
    "AXIS_ALIGNED_BBOX_TRANSFORM": _nnapi_transform,
    "BOX_WITH_NMS_LIMIT": _nnapi_nms,
    "GENERATE_PROPOSALS": _nnapi_proposals,
    "ROI_ALIGN": _nnapi_roi_align,
}


def _arrays(tensors):
    return {
        name: np.array(tensor["values"], tensor["dtype"]).reshape(tensor["shape"])
        for name, tensor in tensors.items()
    }


def _assert_close(actual, expected, tolerance):
    """Within the absolute or the relative tolerance, whichever is wider."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    error = np.abs(actual.astype(np.float64) - expected)
    if "l2_norm" in tolerance:
        assert np.linalg.norm(error) <= tolerance["l2_norm"]
    else:
        allowed = np.maximum(tolerance["atol"], tolerance.get("rtol", 0) * np.abs(expected))
        assert (error <= allowed).all(), f"expected {expected}, got {actual}"


def _proposals_op(params, iou_threshold, convention):
    return ops.GenerateProposals(
        params["spatial_scale"],
        pre_nms_limit=_limit(params["pre_nms_topN"]),
        post_nms_limit=_limit(params["post_nms_topN"]),
        iou_threshold=iou_threshold,
        min_size=params["min_size"],
        layout=params["layout"],
        convention=convention,
    )


def _check_proposals(results, expected_rois, expected_scores, tolerance):
    rois, scores, count = results
    found = count.sum()
    assert found == len(expected_rois)
    assert rois[:found, 0].tolist() == expected_rois[:, 0].tolist()
    _assert_close(rois[:found], expected_rois, tolerance)
    _assert_close(scores[:found], expected_scores, tolerance)
    assert not rois[found:].any()
    assert not scores[found:].any()


def _check_anchors(backend, case, size, spatial_scale):
    op = ops.ComputeAnchors(size, spatial_scale=spatial_scale)
    anchors = run(backend, op, {"src": _arrays(case["inputs"])["anchors"]})
    _assert_close(anchors, _arrays(case["outputs"])["all_anchors"], case["tolerance"])


def _check_acl_validation(backend, case, op):
    """ACL wants a row for every anchor and a uint32 count; here it is the limit, and int32."""
    infos = {name: TensorInfo(x["shape"], x["dtype"]) for name, x in case["inputs"].items()}
    infos["image_sizes"] = TensorInfo((1, 3), "float32")
    for slot, name in (("rois", "proposals"), ("roi_scores", "scores")):
        (rows, *rest), dtype = (case["outputs"][name][key] for key in ("shape", "dtype"))
        infos[slot] = TensorInfo((min(rows, op.post_nms_limit), *rest), dtype)
    count = case["outputs"]["num_valid_proposals"]
    dtype = "int32" if count["dtype"] == "uint32" else count["dtype"]
    infos["count"] = TensorInfo((math.prod(count["shape"]),), dtype)
    status = backend.validate(op, **infos)
    assert bool(status) == case["valid"], status.reason


def check_acl(backend, case):
    params = case["params"]
    if case["op"] == "compute_all_anchors":
        size = params["feat_height"], params["feat_width"]
        _check_anchors(backend, case, size, params["spatial_scale"])
        return
    op = _proposals_op(params, params["nms_thres"], "acl")
    if "valid" in case:
        _check_acl_validation(backend, case, op)
        return
    sizes = np.float32([[params["im_height"], params["im_width"], params["im_scale"]]])
    results = run(backend, op, {**_arrays(case["inputs"]), "image_sizes": sizes})
    expected = _arrays(case["outputs"])
    assert results[2].tolist() == expected["num_valid_proposals"].tolist()
    _check_proposals(results, expected["proposals"], expected["scores"], case["tolerance"])


def _check_caffe2_nms(backend, case):
    params, inputs, expected = case["params"], _arrays(case["inputs"]), _arrays(case["outputs"])
    if case["op"] == "nms":
        settings = {"iou_threshold": params["thresh"]}
    else:
        settings = {
            "iou_threshold": params["overlap_thresh"],
            "method": params["method"],
            "sigma": params["sigma"],
            "min_score": params["score_thresh"],
        }
    limit = _limit(params["topN"])
    op = ops.BoxNms(**settings, score_threshold=-math.inf, limit=limit, convention="caffe2")
    _, scores, _, indices, (count,) = run(
        backend, op, inputs | {"scores": inputs["scores"][:, None]}
    )
    assert indices[:count].tolist() == expected["keep"].tolist()
    # Caffe2's routine also has the decayed scores of boxes that it does not keep.
    final_scores = expected.get("scores", inputs["scores"])
    _assert_close(scores[:count], final_scores[expected["keep"]], case["tolerance"])


def check_caffe2(backend, case):
    params, inputs, expected = case["params"], _arrays(case["inputs"]), _arrays(case["outputs"])
    convention = "caffe2" if params.get("correct_transform_coords") else "acl"
    if case["op"] == "compute_all_anchors":
        size = params["height"], params["width"]
        _check_anchors(backend, case, size, 1 / params["feat_stride"])
    elif case["op"] == "bbox_transform":
        cap = params["bbox_xform_clip"]
        op = ops.BoxTransform(convention, weights=params["weights"], max_size_delta=cap)
        _assert_close(run(backend, op, inputs), expected["boxes"], case["tolerance"])
    elif case["op"] == "generate_proposals":
        inputs["image_sizes"] = inputs.pop("im_info")
        results = run(backend, _proposals_op(params, params["nms_thresh"], convention), inputs)
        _check_proposals(results, expected["rois"], expected["rois_probs"], case["tolerance"])
    else:
        _check_caffe2_nms(backend, case)
