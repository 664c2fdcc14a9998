"""The share of each sum that the weights' zero point accounts for.

It is the same for all filters of a pixel, so a block works it out once for all of its panels.
"""

from opslib._core.tensor_info import INT32
from opslib.cpu._codegen import Ptr, Scalar, Var, Vec, current_target, loop, strips
from opslib.cpu._codegen.dot import add_codes
from .panel import Cells
from .tiling import Tiling


def fill_pixel_terms(
    terms: Ptr,
    cells: Cells,
    zeros: tuple[Scalar, Scalar],
    extent: tuple[Scalar, Scalar],
    tiling: Tiling,
) -> None:
    """``zeros`` are the zero points of the converted source and weights."""
    panels, (down, across) = tiling.panels, cells.output_steps
    lanes = current_target().vector_bytes // cells.origin.dtype.itemsize
    src_zero, weights_zero = (zero.to(INT32) for zero in zeros)
    with loop(extent[0]) as y:
        with loop(extent[1]) as x:
            total = Var(Vec.full(0, INT32))
            with loop(panels.segments) as segment:
                run = cells.origin + (y * down + x * across + cells.tap(segment, tiling))
                for strip in strips(panels.run, lanes):
                    total.value = add_codes(total.value, run.load(strip))
            real_sum = total.value.sum() - src_zero * (panels.segments * panels.run)
            terms[y * tiling.columns.outputs + x] = real_sum * -weights_zero
