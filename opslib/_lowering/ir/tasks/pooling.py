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

    def takes(self, field: str, tensor: Tensor) -> bool:
        has_rows = tensor.pitch is not None if field == "dst" else tensor.has_dense_rows
        # Single channels are pooled with neighbouring pixels in the lanes.
        return has_rows and tensor.shape[-1] != 1
