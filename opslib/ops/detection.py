"""The operators for detection. A box is (x1, y1, x2, y2), in pixels."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

from opslib._core.arguments import (
    boolean,
    bound,
    choice,
    finite,
    integer_in,
    non_negative,
    optional,
    positive,
    positive_finite,
    several,
)
from opslib._core.operator import Infos, Operator, Slots, parameter
from opslib._core.sizes import size_min
from opslib._core.tensor_info import BYTES, FLOAT32, INT16, INT32, UINT16, OutputInfo, TensorInfo
from ._boxes import (
    EIGHTHS,
    GEOMETRIES,
    MAX_BOXES,
    Convention,
    Scale,
    box_result,
    convention_name,
    fraction,
    length,
    require_boxes,
    require_image_sizes,
    require_indexable,
    scale_pair,
)
from ._checks import (
    Layout,
    channels_last,
    in_layout,
    layout_name,
    require_rank,
    require_type,
    result_like,
)
from ._sliding import Pair, pair
from .elementwise import Cast, Dequantize, Quantize
from .graph import Graph, GraphBuilder
from .movement import Permute, Reshape, Slice

__all__ = [
    "BoxNms",
    "BoxTransform",
    "ComputeAnchors",
    "DetectionPostprocess",
    "GenerateProposals",
    "RoiAlign",
    "RoiPool",
]


cell_counts = several(non_negative, 2)


def require_anchors(op: Operator, slot: str, info: TensorInfo) -> None:
    if info.shape[1:] != (4,):
        raise op._error(slot, expected="of shape (anchors, 4)", got=info)
    require_type(op, slot, info, quantized=(INT16,))


@dataclass(frozen=True, repr=False)
class ComputeAnchors(Operator):
    """The A boxes of ``src``, moved to each cell of a feature map of ``size``, (height, width).

    Row ``(y * width + x) * A + a`` is box ``a``, moved by ``(x, y) / spatial_scale``.
    """

    size: Pair = parameter(cell_counts)
    _: KW_ONLY
    spatial_scale: Scale = parameter(scale_pair, 1.0)

    _slots = Slots()

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        require_anchors(self, "src", src)
        rows = math.prod(cell_counts(self.size)) * src.shape[0]
        if rows > MAX_BOXES:
            expected = f"one that gives at most {MAX_BOXES} boxes"
            raise self._error("size", expected=expected, got=self.size)
        return {"dst": TensorInfo((rows, 4), src.dtype, src.quantization)}


@dataclass(frozen=True, repr=False)
class BoxTransform(Operator):
    """Moves and resizes each of ``boxes`` by the (dx, dy, dw, dh) of each class in ``deltas``.

    With ``image_sizes``, a box is divided by its image's scale first and clipped to it last. Its
    image is named by a leading fifth column. ``max_size_delta`` is by default the convention's.
    """

    convention: Convention = parameter(convention_name, "acl")
    _: KW_ONLY
    weights: Sequence[float] = parameter(several(positive_finite, 4), 1.0)
    max_size_delta: float | None = parameter(optional(bound), None)
    apply_scale: bool = parameter(boolean, False)

    _slots = Slots(inputs=("boxes", "deltas", "image_sizes"), optional=("image_sizes",))

    def _infer(
        self,
        boxes: TensorInfo,
        deltas: TensorInfo,
        dst: OutputInfo,
        image_sizes: TensorInfo | None = None,
    ) -> Infos:
        require_boxes(self, "boxes", boxes, (4, 5), "(rows, 4), or (rows, 5) with a batch index")
        rows, columns = boxes.shape
        if deltas.ndim != 2 or deltas.shape[0] != rows or deltas.shape[1] % 4:
            raise self._error("deltas", expected=f"of shape ({rows}, 4 * classes)", got=deltas)
        require_type(self, "deltas", deltas, quantized=BYTES)
        if image_sizes is not None:
            require_image_sizes(self, image_sizes, 1 if columns == 4 else None)
            require_indexable(self, "image_sizes", image_sizes.shape[0], boxes)
            if rows and not image_sizes.size:
                raise self._error("image_sizes", expected="for an image or more", got=image_sizes)
        return {"dst": box_result(self, "dst", deltas.shape, dst, boxes)}


Method = Literal["hard", "linear", "gaussian", "original"]


@dataclass(frozen=True, repr=False)
class BoxNms(Operator):
    """Non-maximum suppression in each class of each image, then the image's ``limit`` best.

    ``batch_splits`` has the number of rows of each image. Class 0 is background, unless it is the
    only one. Results are packed by image, class and order of selection, and zeros follow them.
    """

    iou_threshold: float = parameter(fraction, 0.3)
    _: KW_ONLY
    score_threshold: float = parameter(bound, 0.05)
    limit: int | None = parameter(optional(positive), 100)
    method: Method = parameter(choice(get_args(Method)), "hard")
    sigma: float = parameter(positive_finite, 0.5)
    min_score: float = parameter(finite, 0.001)
    min_size: float | None = parameter(optional(length), None)
    convention: Convention = parameter(convention_name, "acl")

    _slots = Slots(
        inputs=("scores", "boxes", "batch_splits", "image_sizes"),
        outputs=("rois", "roi_scores", "classes", "indices", "count"),
        optional=("batch_splits", "image_sizes"),
    )

    @staticmethod
    def _foreground(scores: TensorInfo) -> range:
        return range(scores.shape[1] > 1, scores.shape[1])

    def _infer(
        self,
        scores: TensorInfo,
        boxes: TensorInfo,
        rois: OutputInfo,
        batch_splits: TensorInfo | None = None,
        image_sizes: TensorInfo | None = None,
        **other_outputs: OutputInfo,
    ) -> Infos:
        require_rank(self, "scores", scores, 2, "(rows, classes)")
        require_type(self, "scores", scores, quantized=BYTES)
        rows, classes = scores.shape
        if not classes or scores.size > MAX_BOXES:
            expected = f"for a class or more, and at most {MAX_BOXES} in all"
            raise self._error("scores", expected=expected, got=scores)
        axes = f"({rows}, {4 * classes}), a box for each score"
        require_boxes(self, "boxes", boxes, (4 * classes,), axes)
        if boxes.shape[0] != rows:
            raise self._error("boxes", expected=f"of shape {axes}", got=boxes)
        images = 1
        if batch_splits is not None:
            require_rank(self, "batch_splits", batch_splits, 1, "the rows of each image")
            require_type(self, "batch_splits", batch_splits, plain=(INT32,), quantized=())
            images = batch_splits.size
        if image_sizes is not None:
            require_image_sizes(self, image_sizes, images)

        capacity = size_min(
            rows * len(self._foreground(scores)), images * (self.limit or MAX_BOXES)
        )
        kept = box_result(self, "rois", (capacity, 5), rois, boxes)
        require_indexable(self, "batch_splits", images, kept)
        return {
            "rois": kept,
            "roi_scores": TensorInfo((capacity,), scores.dtype, scores.quantization),
            "classes": TensorInfo((capacity,), INT32),
            "indices": TensorInfo((capacity,), INT32),
            "count": TensorInfo((images,), INT32),
        }


# Beyond this, float32 no longer tells one cell of a feature map from the next.
MAX_COORDINATE = 2.0**24

sample_counts = several(integer_in(0, 1024), 2)


@dataclass(frozen=True, repr=False)
class RoiAlign(Operator):
    """Cuts each of ``rois``, (batch index, x1, y1, x2, y2), into ``size`` bins of ``src``.

    A bin is the mean of ``sampling_ratio`` bilinear samples on each axis; 0 takes about one for
    each cell. ``aligned`` moves the rois by half a cell and lets them be smaller than one.
    """

    size: Pair = parameter(pair)
    _: KW_ONLY
    spatial_scale: Scale = parameter(scale_pair, 1.0)
    sampling_ratio: Pair = parameter(sample_counts, 0)
    aligned: bool = parameter(boolean, False)
    layout: Layout = parameter(layout_name, "nhwc")

    _slots = Slots(inputs=("src", "rois"))

    def _infer(self, src: TensorInfo, rois: TensorInfo, dst: OutputInfo) -> Infos:
        return {"dst": binned_result(self, src, rois, dst, self.size, self.layout)}


@dataclass(frozen=True, repr=False)
class RoiPool(Operator):
    """Cuts each of ``rois``, (batch index, x1, y1, x2, y2), into ``size`` bins of ``src``.

    A roi's corners are rounded to cells, and both belong to it. A bin is the largest of the cells
    that it touches, or zero if it lies outside the map.
    """

    size: Pair = parameter(pair)
    _: KW_ONLY
    spatial_scale: Scale = parameter(scale_pair, 1.0)
    layout: Layout = parameter(layout_name, "nhwc")

    _slots = Slots(inputs=("src", "rois"))

    def _infer(self, src: TensorInfo, rois: TensorInfo, dst: OutputInfo) -> Infos:
        return {"dst": binned_result(self, src, rois, dst, self.size, self.layout)}


def binned_result(
    op: Operator, src: TensorInfo, rois: TensorInfo, dst: OutputInfo, size: Pair, layout: Layout
) -> TensorInfo:
    """Checks a feature map and its rois, and gives ``size`` bins for each roi."""
    require_rank(op, "src", src, 4, layout.upper())
    require_type(op, "src", src, quantized=BYTES)
    require_boxes(op, "rois", rois, (5,), "(rois, 5): batch index, x1, y1, x2, y2")
    images, height, width, channels = channels_last(src.shape, layout)
    if not (0 < height < MAX_COORDINATE and 0 < width < MAX_COORDINATE):
        expected = f"from 1 to {MAX_COORDINATE - 1:.0f} cells high and wide"
        raise op._error("src", expected=expected, got=src)
    require_indexable(op, "src", images, rois)
    shape = in_layout((rois.shape[0], *pair(size), channels), layout)
    return result_like(op, src, dst, shape, src.quantization)


Selection = Literal["fast", "regular"]
Runtime = Literal["tflite", "nnapi"]


@dataclass(frozen=True, repr=False)
class DetectionPostprocess(Operator):
    """Decodes a box, (y1, x1, y2, x2), for each anchor and keeps the ``limit`` best of each image.

    An anchor is (center y, center x, height, width), and a delta (dy, dx, dh, dw). ``"regular"``
    suppresses within each class, and keeps at most ``class_limit`` of one. ``"fast"`` suppresses
    by each box's best score, and gives a row for each of its ``classes_per_box`` best classes.
    The first class after any background has the label ``first_label``.
    """

    iou_threshold: float = parameter(fraction, 0.6)
    _: KW_ONLY
    score_threshold: float = parameter(bound, 0.0)
    limit: int = parameter(positive, 10)
    method: Selection = parameter(choice(get_args(Selection)), "fast")
    class_limit: int = parameter(positive, 100)
    classes_per_box: int = parameter(positive, 1)
    weights: Sequence[float] = parameter(several(positive_finite, 4), (10.0, 10.0, 5.0, 5.0))
    has_background: bool = parameter(boolean, True)
    first_label: int = parameter(integer_in(0, 1), 0)
    convention: Runtime = parameter(choice(get_args(Runtime)), "tflite")

    _slots = Slots(
        inputs=("scores", "deltas", "anchors"), outputs=("boxes", "box_scores", "classes", "count")
    )

    def _foreground(self, scores: TensorInfo) -> range:
        return range(self.has_background, scores.shape[2])

    def _infer(
        self, scores: TensorInfo, deltas: TensorInfo, anchors: TensorInfo, **outputs: OutputInfo
    ) -> Infos:
        for slot, info in zip(self._slots.inputs, (scores, deltas, anchors), strict=True):
            require_type(self, slot, info, quantized=BYTES)
        require_rank(self, "scores", scores, 3, "(images, anchors, classes)")
        images, rows, _ = scores.shape
        if not self._foreground(scores) or scores.size > MAX_BOXES:
            expected = f"for a class that is not background, and at most {MAX_BOXES} in all"
            raise self._error("scores", expected=expected, got=scores)
        if deltas.shape[:-1] != (images, rows) or deltas.shape[2] < 4:
            raise self._error("deltas", expected=f"of shape ({images}, {rows}, 4 up)", got=deltas)
        if anchors.shape != (rows, 4):
            raise self._error("anchors", expected=f"of shape ({rows}, 4)", got=anchors)
        capacity = self.limit * (self.classes_per_box if self.method == "fast" else 1)
        if images * capacity > MAX_BOXES:
            expected = f"one that gives at most {MAX_BOXES} rows in all"
            raise self._error("limit", expected=expected, got=self.limit)

        box_type, score_type = (FLOAT32 if x.quantization else x.dtype for x in (anchors, scores))
        return {
            "boxes": TensorInfo((images, capacity, 4), box_type),
            "box_scores": TensorInfo((images, capacity), score_type),
            "classes": TensorInfo((images, capacity), INT32),
            "count": TensorInfo((images,), INT32),
        }


@dataclass(frozen=True, repr=False)
class GenerateProposals(Operator):
    """The regions that a region proposal network's ``scores`` and ``deltas`` stand for.

    In each image, the ``pre_nms_limit`` best anchors are decoded, clipped, filtered by size and
    suppressed, until ``post_nms_limit`` are found. Results are packed, and zeros follow them.
    """

    spatial_scale: Scale = parameter(scale_pair, 1.0)
    _: KW_ONLY
    pre_nms_limit: int | None = parameter(optional(positive), 6000)
    post_nms_limit: int | None = parameter(optional(positive), 300)
    iou_threshold: float = parameter(fraction, 0.7)
    min_size: float = parameter(length, 16.0)
    layout: Layout = parameter(layout_name, "nhwc")
    convention: Convention = parameter(convention_name, "acl")

    _slots = Slots(
        inputs=("scores", "deltas", "anchors", "image_sizes"),
        outputs=("rois", "roi_scores", "count"),
    )

    def _infer(
        self,
        scores: TensorInfo,
        deltas: TensorInfo,
        anchors: TensorInfo,
        image_sizes: TensorInfo,
        **outputs: OutputInfo,
    ) -> Infos:
        require_rank(self, "scores", scores, 4, f"{self.layout.upper()}, a channel for each anchor")
        require_type(self, "scores", scores, quantized=BYTES)
        if scores.size > MAX_BOXES:
            raise self._error("scores", expected=f"at most {MAX_BOXES} in all", got=scores)
        images, height, width, per_cell = channels_last(scores.shape, self.layout)
        is_quantized = scores.quantization is not None
        require_type(self, "deltas", deltas, quantized=BYTES)
        require_anchors(self, "anchors", anchors)
        deltas_shape = in_layout((images, height, width, 4 * per_cell), self.layout)
        for slot, info, shape, dtype in (
            ("deltas", deltas, deltas_shape, scores.dtype),
            ("anchors", anchors, (per_cell, 4), INT16 if is_quantized else scores.dtype),
        ):
            if (info.shape, info.dtype) != (shape, dtype):
                expected = f"{dtype} of shape {shape}, to go with the scores"
                raise self._error(slot, expected=expected, got=info)
        require_image_sizes(self, image_sizes, images)

        rows = images * min(self._candidates(scores), self.post_nms_limit or MAX_BOXES)
        box_type = (UINT16, EIGHTHS) if is_quantized else (scores.dtype, None)
        rois = TensorInfo((rows, 5), *box_type)
        require_indexable(self, "scores", images, rois)
        return {
            "rois": rois,
            "roi_scores": TensorInfo((rows,), scores.dtype, scores.quantization),
            "count": TensorInfo((images,), INT32),
        }

    def _candidates(self, scores: TensorInfo) -> int:
        return min(math.prod(scores.shape[1:]), self.pre_nms_limit or MAX_BOXES)

    def _expanded(self, infos: Infos) -> Graph:
        """This operator as a graph of others. It decodes only the best anchors, in float32."""
        images, height, width, per_cell = channels_last(infos["scores"].shape, self.layout)
        is_quantized = infos["scores"].quantization is not None
        graph = GraphBuilder()

        def by_anchor(name: str, values: int) -> str:
            if self.layout == "nchw":
                name = graph.add(Permute((0, 2, 3, 1)), src=name)
            return str(graph.add(Reshape((images, height * width * per_cell, values)), src=name))

        anchors = "anchors"
        if infos["anchors"].dtype != FLOAT32:
            anchors = graph.add(Dequantize() if is_quantized else Cast(FLOAT32), src=anchors)
        spread = ComputeAnchors((height, width), spatial_scale=self.spatial_scale)
        scores, deltas, boxes, batch_splits = graph.add(
            BestAnchors(self._candidates(infos["scores"])),
            scores=by_anchor("scores", 1),
            deltas=by_anchor("deltas", 4),
            anchors=graph.add(spread, src=anchors),
        )
        # The anchors are in the scaled image's pixels already: its scale is for min_size alone.
        sizes = "image_sizes"
        if infos[sizes].shape[1] == 3:
            sizes = graph.add(Slice([slice(None), slice(2)]), src=sizes)
        decode = BoxTransform(self.convention)
        boxes = graph.add(decode, boxes=boxes, deltas=deltas, image_sizes=sizes)
        if is_quantized and GEOMETRIES[self.convention].rounds_early:
            boxes = graph.add(Quantize(), src=boxes, dst=OutputInfo(UINT16, EIGHTHS))
        suppress = BoxNms(
            self.iou_threshold,
            score_threshold=-math.inf,
            limit=self.post_nms_limit,
            min_size=self.min_size,
            convention=self.convention,
        )
        rois, roi_scores, _, _, count = graph.add(
            suppress,
            scores=scores,
            boxes=boxes,
            batch_splits=batch_splits,
            image_sizes="image_sizes",
        )
        return graph.build(rois=rois, roi_scores=roi_scores, count=count)


@dataclass(frozen=True, repr=False)
class BestAnchors(Operator):
    """Private: the rows of each image's ``count`` best anchors, as BoxTransform takes them."""

    count: int = parameter(non_negative)

    _slots = Slots(
        inputs=("scores", "deltas", "anchors"),
        outputs=("best_scores", "best_deltas", "rois", "batch_splits"),
    )

    def _infer(
        self, scores: TensorInfo, deltas: TensorInfo, anchors: TensorInfo, **outputs: OutputInfo
    ) -> Infos:
        images = scores.shape[0]
        rows = images * self.count
        return {
            "best_scores": TensorInfo((rows, 1), scores.dtype, scores.quantization),
            "best_deltas": TensorInfo((rows, 4), deltas.dtype, deltas.quantization),
            "rois": TensorInfo((rows, 5), anchors.dtype),
            "batch_splits": TensorInfo((images,), INT32),
        }
