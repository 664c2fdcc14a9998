"""Region proposals, as a graph of the other operators."""

import math
from dataclasses import KW_ONLY, dataclass

from .._arguments import non_negative, optional, positive
from .._operator import Infos, Operator, Slots, parameter
from .._tensor_info import BYTES, FLOAT32, INT16, INT32, UINT16, OutputInfo, TensorInfo
from ._boxes import (
    EIGHTHS,
    GEOMETRIES,
    MAX_BOXES,
    Convention,
    Scale,
    convention_name,
    fraction,
    length,
    require_image_sizes,
    require_indexable,
    scale_pair,
)
from ._rules import Layout, channels_last, in_layout, layout_name, require_rank, require_type
from .boxes import BoxNms, BoxTransform, ComputeAnchors, require_anchors
from .convert import Cast, Dequantize, Quantize
from .graph import Graph, GraphBuilder
from .permute import Permute
from .reshape import Reshape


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
        """Boxes are float32 on the way, and only the best anchors are decoded."""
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
            sizes = graph.add(FirstColumns(2), src=sizes)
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


@dataclass(frozen=True, repr=False)
class FirstColumns(Operator):
    """Private: ``src[:, :count]``."""

    count: int = parameter(positive)

    _slots = Slots()

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        return {"dst": TensorInfo((src.shape[0], self.count), src.dtype, src.quantization)}
