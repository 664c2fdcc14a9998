"""The tasks of pooling."""

from dataclasses import dataclass

from opslib.ops._sliding import Axis
from ..formulas.folds import Fold
from ..formulas.tracing import Formula
from ..tensors import Tensor


@dataclass(frozen=True)
class Pool:
    """``dst = finish(fold of load(cell) over each window, count)``, on NHWC images."""

    src: Tensor
    dst: Tensor
    rows: Axis
    columns: Axis
    fold: Fold
    load: Formula
    finish: Formula
    count_padding: bool
    pitch: int | None = None
