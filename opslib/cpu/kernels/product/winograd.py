"""3x3 convolution by Winograd's algorithm, which takes up to four times fewer multiplications.

The output is cut into square *patches*. Once transformed, each of a patch's positions is a matrix
product of its own. A block of patches goes through all three stages while it is in the cache.
If the blocks are too few for the threads, each stage may be a step of its own instead.
"""

import numpy as np

from ...._lowering.epilogues import Extent
from ...._lowering.plan import Written, temporary
from ...._lowering.tasks import Product
from ...._lowering.winograd import plan_guard
from ...._tensor_info import BOOL, FLOAT32, TensorInfo
from ..._step import CpuPlan, Scratch, Units
from ...codegen import Ptr, Span, VectorFormula, loop
from ...codegen.values import scalar
from .._epilogue import Finish
from .._indexing import coordinates, rows_of
from .arithmetic import centred_arithmetic
from .patches import Patches, choose_patches
from .tiling import filters_in
from .winograd_guard import Fallback, Limits, Source
from .winograd_stages import Ends, multiply, transform_input, transform_output
from .winograd_weights import plan_weights


def plan_winograd(plan: CpuPlan, task: Product, side: int) -> None:
    arithmetic = centred_arithmetic(task)
    patches = choose_patches(plan, task, side, arithmetic)
    with plan.packing():
        taps, weights = plan_weights(plan, task, arithmetic, patches)
        # Integers are exact, and so need no guard.
        limits = plan_guard(plan, task, side) if arithmetic.total == FLOAT32 else None

    # A kernel of one step has a window that can be split, so no first step becomes three.
    follows_a_step = len(plan.steps) > len(plan.packing_steps)
    in_steps = follows_a_step and patches.too_few_for(plan.threads)
    patches = patches.in_one_block() if in_steps else patches.shared(plan.threads)
    width, count, panels = patches.panel_width, patches.blocks.size, patches.panels
    label = f"Winograd {side}x{side}, {patches.tile_height}x{width} {arithmetic.name} tiles"
    zeros = np.full(patches.channels, task.src_zero_point, task.src.dtype)
    source = task.src, zeros, arithmetic.convert_src
    ends = task.bias, Written(task.dst), *task.epilogue
    layout = {
        "extents": task.epilogue.extents(patches.filters),
        "pitch": task.pitch or patches.filters,
    }
    cells_size = patches.positions * patches.plane(patches.depth) * patches.word
    inward, multiplying, outward = patches.cycles

    if not in_steps:
        kept = patches.blocks.largest if patches.slabs > 1 else 1
        cycles = count * (inward + multiplying + outward)
        plan.step(
            label,
            convolve,
            *(source, limits and (limits, taps, Scratch(patches.blocks.largest, BOOL))),
            *(weights, *ends),
            Scratch(cells_size, weights.dtype),
            Scratch(patches.products_size, arithmetic.total),
            Scratch(kept * side**2 * width, arithmetic.total),
            Units(patches.blocks.parts * panels, cycles, patches.blocks.largest * inward),
            patches=patches,
            **layout,
        )
        return
    cells = temporary(TensorInfo((cells_size,), weights.dtype))
    products = temporary(
        TensorInfo((panels, patches.slabs, patches.products_size), arithmetic.total)
    )
    failures = temporary(TensorInfo((count,), BOOL))
    guard, units = limits and (limits, Written(failures)), Units(count, count * inward)
    plan.step(label, all_inputs, source, guard, Written(cells), units, patches=patches)
    units = Units(patches.positions * panels, count * multiplying)
    plan.step(label, all_products, cells, weights, Written(products), units, patches=patches)
    plan.step(
        label,
        all_outputs,
        limits and (source, taps, failures),
        *(products, *ends, Scratch(side**2 * width, arithmetic.total)),
        Units(count * panels, count * outward),
        patches=patches,
        **layout,
    )


def convolve(
    source: tuple[Ptr, Ptr, VectorFormula],
    guard: tuple[Limits, Ptr, Ptr] | None,
    weights: Ptr,
    bias: Ptr | None,
    dst: Ptr,
    formula: VectorFormula,
    operands: tuple[Ptr, ...],
    cells: Ptr,
    products: Ptr,
    totals: Ptr,
    units: Span,
    *,
    patches: Patches,
    extents: tuple[Extent, ...],
    pitch: int,
) -> None:
    """A unit is one panel of one block. ``guard`` has the limits, the taps and the failures."""
    fallback = guard and Fallback(Source(*source), *guard[1:])
    ends = Ends(bias, Finish(formula, operands, extents, patches.filters), dst, pitch)
    width = patches.panel_width
    kept = patches.side**2 * width if patches.slabs > 1 else 0
    with rows_of(units, patches.panels) as (block, panels):
        first, count = patches.blocks.bounds(block)
        with loop(count) as n:
            own_cells = cells + n * (patches.depth * patches.word)
            own_guard = guard and (guard[0], guard[2] + n)
            transform_input(Source(*source), own_cells, first + n, patches, own_guard)
        with loop(panels) as panel:
            own, own_ends = weights + panel * patches.panel_size, ends.moved(panel * width)
            for filters in filters_in(panel, patches.panel_width, patches.filters):
                with loop(patches.slabs) as slab:
                    with loop(patches.positions) as position:
                        multiply(
                            *(cells, own, products),
                            count=count,
                            filters=filters,
                            position=position,
                            slab=slab,
                            next_weights=patches.panel_size // patches.positions,
                            patches=patches,
                        )
                    with loop(count) as n:
                        places = products + n * width, totals + n * kept
                        plain = fallback and fallback.moved(
                            patches=n, weights=panel * patches.taps_size
                        )
                        transform_output(
                            *places, first + n, filters, slab, own_ends, patches, plain
                        )


def all_inputs(
    source: tuple[Ptr, Ptr, VectorFormula],
    guard: tuple[Limits, Ptr] | None,
    cells: Ptr,
    units: Span,
    *,
    patches: Patches,
) -> None:
    """A unit is a patch."""
    with loop(units) as patch:
        own = cells + patch * (patches.depth * patches.word)
        transform_input(
            Source(*source), own, patch, patches, guard and (guard[0], guard[1] + patch)
        )


def all_products(cells: Ptr, weights: Ptr, products: Ptr, units: Span, *, patches: Patches) -> None:
    """A unit is one panel of one position, so a thread reads only its own cells and weights."""
    with loop(units) as unit:
        position, panel = coordinates(unit, (0, patches.panels))
        for filters in filters_in(panel, patches.panel_width, patches.filters):
            with loop(patches.slabs) as slab:
                multiply(
                    cells,
                    weights + panel * patches.panel_size,
                    products + (panel * patches.slabs + slab) * patches.products_size,
                    count=scalar(patches.blocks.size),
                    filters=filters,
                    position=position,
                    slab=slab,
                    next_weights=patches.panel_size,
                    patches=patches,
                )


def all_outputs(
    guard: tuple[tuple[Ptr, Ptr, VectorFormula], Ptr, Ptr] | None,
    products: Ptr,
    bias: Ptr | None,
    dst: Ptr,
    formula: VectorFormula,
    operands: tuple[Ptr, ...],
    totals: Ptr,
    units: Span,
    *,
    patches: Patches,
    extents: tuple[Extent, ...],
    pitch: int,
) -> None:
    """A unit is one panel of one patch. ``guard`` has the source, the taps and the failures."""
    fallback = guard and Fallback(Source(*guard[0]), *guard[1:])
    ends = Ends(bias, Finish(formula, operands, extents, patches.filters), dst, pitch)
    width = patches.panel_width
    with loop(units) as unit:
        patch, panel = coordinates(unit, (0, patches.panels))
        for filters in filters_in(panel, patches.panel_width, patches.filters):
            with loop(patches.slabs) as slab:
                own = products + (
                    (panel * patches.slabs + slab) * patches.products_size + patch * width
                )
                plain = fallback and fallback.moved(
                    patches=patch, weights=panel * patches.taps_size
                )
                transform_output(
                    own, totals, patch, filters, slab, ends.moved(panel * width), patches, plain
                )
