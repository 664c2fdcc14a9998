"""Products of plain float32 matrices, which can be read where they lie."""

from typing import NamedTuple

from ...._lowering.epilogues import Extent
from ...._lowering.strides import Dim
from ...._lowering.tasks import Product
from ...._tensor_info import FLOAT32
from ...codegen import Ptr, Scalar
from .._indexing import offsets, open_ended


def batch_of(task: Product) -> tuple[Dim, ...]:
    return open_ended([Dim(x.size, (x.src_stride, x.weights_stride)) for x in task.batch])


class Matrices(NamedTuple):
    rows: int
    depth: int
    filters: int
    batch: tuple[Dim, ...]
    extents: tuple[Extent, ...]
    pitch: int

    @staticmethod
    def of(task: Product) -> "Matrices | None":
        depth, filters = task.src.shape[-1], task.dst.shape[-1]
        if not (task.is_matrix and task.groups == 1 and task.src.dtype == FLOAT32 and depth):
            return None
        extents, pitch = task.epilogue.extents(filters), task.pitch or filters
        return Matrices(task.columns.size, depth, filters, batch_of(task), extents, pitch)

    def operands(self, image: Scalar, src: Ptr, weights: Ptr) -> tuple[Ptr, Ptr]:
        src_image, weight_set = offsets(image, self.batch, 2)
        return (
            src + src_image * (self.rows * self.depth),
            weights + weight_set * (self.filters * self.depth),
        )
