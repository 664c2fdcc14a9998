"""One row times packed weights, added up exactly as `dots` adds raw ones.

There, lane ``n`` of ``partials`` sums every term whose depth is ``n`` modulo ``partials``, and a
tree joins the lanes. Here the lanes are filters, so each of those partial sums is a row of vectors.
"""

from itertools import product

from opslib._core.arrays import ceil_div, even_share
from opslib._core.tensor_info import FLOAT32
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.ir.tensors import Tensor, Written
from opslib.cpu._codegen import (
    Ptr,
    Scalar,
    Span,
    Strip,
    Vec,
    current_target,
    loop,
    minimum,
    multiply_add,
    strips,
)
from opslib.cpu._codegen.dot import INDEPENDENT_SUMS
from opslib.cpu._kernels.common.coordinates import coordinates, offsets, part_sizes
from opslib.cpu._kernels.common.epilogue import Finish, Piece, finish_of
from opslib.cpu._plan import CpuPlan, MayVary, Units
from ..cuts import Panels, filter_strips
from .dots import partial_sums
from .matrices import Matrices

# Memory serves this many panels side by side twice as fast as one after another.
_STREAMS = 4


def plan_lone_row(plan: CpuPlan, task: Product, packed: Tensor, panels: Panels) -> None:
    images, streams = task.dst.shape[0], even_share(panels.total, _STREAMS)
    cycles = images * packed.info.nbytes / plan.machine.l3_bandwidth
    plan.step(
        f"one row, {streams * panels.width} filters at a time",
        multiply,
        src=task.src,
        packed=packed,
        bias=task.bias,
        dst=Written(task.dst),
        finish=finish_of(task),
        units=Units(images * ceil_div(panels.total, streams), cycles),
        shape=MayVary(Matrices.of(task)),
        panels=panels,
        streams=streams,
    )


def multiply(
    src: Ptr,
    packed: Ptr,
    bias: Ptr | None,
    dst: Ptr,
    finish: Finish,
    units: Span,
    *,
    shape: Matrices,
    panels: Panels,
    streams: int,
) -> None:
    """A unit is ``streams`` panels. The partial sums are too many for registers."""
    lanes, width = current_target().lanes, panels.width
    partials = partial_sums(1, min(shape.filters, INDEPENDENT_SUMS))
    vectors = [Strip.whole(n, lanes) for n in range(0, width, lanes)]
    sums = Ptr.on_stack(FLOAT32, partials * streams * width)

    def total_of(stream: Scalar, strip: Strip) -> Vec:
        terms = [(sums + (n * streams + stream) * width).load(strip) for n in range(partials)]
        # In `dots`, the lanes beyond a last, partial vector add zeros, which turns -0 into 0.
        terms = [x + 0.0 if 0 < shape.depth % partials <= n else x for n, x in enumerate(terms)]
        while half := len(terms) // 2:
            terms = [a + b for a, b in zip(terms[:half], terms[half:], strict=True)]
        return terms[0]

    with loop(units) as unit:
        image, group = coordinates(unit, (0, ceil_div(panels.total, streams)))
        x, first = src + offsets(image, shape.batch, 2)[0] * shape.src_steps[0], group * streams
        starts = [
            packed + minimum(first + n, panels.total - 1) * panels.size for n in range(streams)
        ]
        for strip in strips(partials * streams * width):
            sums.store(strip, 0)
        with loop(shape.depth) as k:
            cell = x[k]
            for (n, start), strip in product(enumerate(starts), vectors):
                own, weights = sums + (k % partials * streams + n) * width, start + k * width
                own.store(strip, multiply_add(weights.load(strip), cell, own.load(strip)))
        with loop(minimum(panels.total - first, streams)) as stream:
            left = (first + stream) * width
            for count in part_sizes(first + stream, shape.filters, width):
                pieces = []
                for whole, strip in zip(vectors, filter_strips(count), strict=False):
                    total = total_of(stream, whole)
                    total = total if bias is None else total + (bias + left).load(strip)
                    pieces.append(Piece(image, strip, total))
                finish.moved(0, left).store(pieces, dst + left, shape.pitch)
