"""From the raw outputs of a single-shot detector to its detections."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

from .._arguments import boolean, bound, choice, integer_in, positive, positive_finite, several
from .._operator import Infos, Operator, Slots, parameter
from .._tensor_info import BYTES, FLOAT32, INT32, OutputInfo, TensorInfo
from ._boxes import MAX_BOXES, fraction
from ._rules import require_rank, require_type

Method = Literal["fast", "regular"]
Convention = Literal["tflite", "nnapi"]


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
    method: Method = parameter(choice(get_args(Method)), "fast")
    class_limit: int = parameter(positive, 100)
    classes_per_box: int = parameter(positive, 1)
    weights: Sequence[float] = parameter(several(positive_finite, 4), (10.0, 10.0, 5.0, 5.0))
    has_background: bool = parameter(boolean, True)
    first_label: int = parameter(integer_in(0, 1), 0)
    convention: Convention = parameter(choice(get_args(Convention)), "tflite")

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
