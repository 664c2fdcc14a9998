"""Products of plain float32 matrices, which can be read where they lie."""

from typing import NamedTuple

from opslib._core.tensor_info import FLOAT32
from opslib._lowering.ir.strides import LoopAxis
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.ir.tensors import image_steps, pitch_of
from opslib.cpu._codegen import Ptr, Scalar
from opslib.cpu._kernels.common.coordinates import offsets
from ..cuts import batch_of


class Matrices(NamedTuple):
    rows: int
    depth: int
    filters: int
    batch: tuple[LoopAxis, ...]
    pitch: int
    # The elements from one matrix and one row of the input to the next.
    src_steps: tuple[int, ...]

    @staticmethod
    def of(task: Product) -> "Matrices | None":
        depth, filters = task.src.shape[-1], task.dst.shape[-1]
        if not (task.is_matrix and task.groups == 1 and task.src.dtype == FLOAT32 and depth):
            return None
        pitch, steps = pitch_of(task.dst), image_steps(task.src)[::2]
        return Matrices(task.columns.size, depth, filters, batch_of(task), pitch, steps)

    def operands(self, image: Scalar, src: Ptr, weights: Ptr) -> tuple[Ptr, Ptr]:
        src_image, weight_set = offsets(image, self.batch, 2)
        return (
            src + src_image * self.src_steps[0],
            weights + weight_set * (self.filters * self.depth),
        )
