"""Pooling of regions of interest."""

from dataclasses import KW_ONLY, dataclass

from .._arguments import boolean, integer_in, several
from .._operator import Infos, Operator, Slots, parameter
from .._tensor_info import BYTES, OutputInfo, TensorInfo
from ._boxes import Scale, require_boxes, require_indexable, scale_pair
from ._rules import (
    Layout,
    channels_last,
    in_layout,
    layout_name,
    require_rank,
    require_type,
    result_like,
)
from ._sliding import Pair, pair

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
