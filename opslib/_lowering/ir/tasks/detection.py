"""The tasks of detection. Box conventions and element types are all inside their formulas.

Where a formula takes ``*size``, that is the image's row of ``image_sizes`` as it is stored: two or
three values, or none without that tensor. An ``image`` formula turns a stored batch index into an
int32 that is in range, or else is -1.
"""

from dataclasses import dataclass
from typing import NamedTuple

from opslib._core.arrays import Array
from ..formulas.tracing import Formula
from ..tensors import Tensor


@dataclass(frozen=True)
class BoxDecoding:
    """``dst[r, k, column] = decode(column, low, high, shift, growth, *size)``; column is int32.

    With ``axis = column % 2``, low and high are coordinates ``axis`` and ``axis + 2`` of the last
    four in ``boxes[r]``, and shift and growth those of ``deltas[r, k]``. The image is
    ``image(boxes[r, 0])``, or 0 without that formula. Image -1 gives zeros.
    """

    boxes: Tensor
    deltas: Tensor
    image_sizes: Tensor | None
    dst: Tensor
    image: Formula | None
    decode: Formula


class Detections(NamedTuple):
    rois: Tensor
    scores: Tensor
    classes: Tensor
    indices: Tensor
    counts: Tensor


@dataclass(frozen=True)
class Suppression:
    """Greedy selection among ``scores`` (rows, classes) and ``boxes`` (rows, 4 * classes).

    Boxes of four columns serve all classes. Images take ``batch_splits`` rows each, in turn,
    clamped between 0 and the rows that remain. In each image and each of ``classes``, the
    candidates are the rows whose ``load_score`` passes ``is_eligible``, which -inf does not, and
    whose four ``load_coordinate`` pass ``admits(*box, *size)``. The best one is selected, the lower
    row on a tie, up to ``class_limit`` times. After each selection:

    - unless ``is_soft``, those for which ``rival(*selected, *box)`` is true are gone;
    - if ``is_soft``, each score becomes ``rival(*selected, *box, score)``, and -inf is gone.

    An image then keeps its ``limit`` best, the earlier on a tie. They are written in the order of
    image, class and selection, a roi as ``store_image(int32)`` and four ``store_coordinate``.
    Unless ``is_packed``, each image has ``limit`` rows of its own. The remaining rows are zeros,
    and their scores ``store_score(-inf)``.
    """

    scores: Tensor
    boxes: Tensor
    batch_splits: Tensor | None
    image_sizes: Tensor | None
    dst: Detections
    classes: range
    class_limit: int
    limit: int
    is_soft: bool
    is_packed: bool
    load_score: Formula
    load_coordinate: Formula
    is_eligible: Formula
    admits: Formula
    rival: Formula
    store_score: Formula
    store_coordinate: Formula
    store_image: Formula

    @property
    def box_strides(self) -> tuple[int, int]:
        """The strides in ``boxes``, in elements, from row to row and from class to class."""
        width = self.boxes.shape[1]
        return width, 0 if width == 4 else 4


class Bins(NamedTuple):
    """Where a roi lies on one axis. Each formula takes its two stored ends, and gives a float32.

    Bin ``p`` has samples at ``start + p * size + (i + 0.5) * size / samples``. If ``samples`` is
    0 there are none, and the other two may be anything. It is at most 2^25 + 1, so a backend must
    visit only the samples that are near the image.
    """

    start: Formula
    size: Formula
    samples: Formula


@dataclass(frozen=True)
class RoiSampling:
    """``dst[r, y, x] = finish(mean of the bin's bilinear samples of load(src))``, in NHWC.

    A sample outside [-1, extent] on either axis counts as 0, and any other is clamped into the
    image. The mean is 0 without samples, and where ``image(rois[r, 0])`` is -1.
    """

    src: Tensor
    rois: Tensor
    dst: Tensor
    image: Formula
    rows: Bins
    columns: Bins
    load: Formula
    finish: Formula


class Cells(NamedTuple):
    """The cells of a bin on one axis, from ``first`` up to ``stop``. Both are within the image.

    Each formula takes the bin's number and the roi's two stored ends, and gives an int32.
    """

    first: Formula
    stop: Formula


@dataclass(frozen=True)
class RoiPooling:
    """``dst[r, y, x] = finish(largest load(cell) of the bin)``, in NHWC. NaN is the largest.

    That is ``zero`` without cells, and where ``image(rois[r, 0])`` is -1.
    """

    src: Tensor
    rois: Tensor
    dst: Tensor
    image: Formula
    rows: Cells
    columns: Cells
    load: Formula
    finish: Formula
    zero: Array
