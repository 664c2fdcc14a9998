"""Operators that make, move and choose boxes. A box is (x1, y1, x2, y2), in pixels."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

from .._arguments import (
    boolean,
    bound,
    choice,
    finite,
    non_negative,
    optional,
    positive,
    positive_finite,
    several,
)
from .._operator import Infos, Operator, Slots, parameter
from .._tensor_info import BYTES, INT16, INT32, OutputInfo, TensorInfo
from ._boxes import (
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
from ._rules import require_rank, require_type
from ._sliding import Pair

Method = Literal["hard", "linear", "gaussian", "original"]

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

        capacity = min(rows * len(self._foreground(scores)), images * (self.limit or MAX_BOXES))
        kept = box_result(self, "rois", (capacity, 5), rois, boxes)
        require_indexable(self, "batch_splits", images, kept)
        return {
            "rois": kept,
            "roi_scores": TensorInfo((capacity,), scores.dtype, scores.quantization),
            "classes": TensorInfo((capacity,), INT32),
            "indices": TensorInfo((capacity,), INT32),
            "count": TensorInfo((images,), INT32),
        }
