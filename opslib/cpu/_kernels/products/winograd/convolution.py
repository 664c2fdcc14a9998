"""3x3 convolution by Winograd's algorithm, which takes up to four times fewer multiplications.

The output is cut into square *patches* of 2x2 or 4x4 pixels, which read 4x4 or 6x6 input cells.
The transforms turn those cells, and the 3x3 taps, into as many *positions*. Each position is then a
matrix product of its own:

    products[position, patch, filter] = cells[position, patch, :] @ weights[position, :, filter]

    for each block of patches              (its transformed cells stay in L2)
      for each patch: transform the input, and check that floats stay accurate (`guard`)
      for each panel of filters            (a few vectors wide; block x panel is one unit of work)
        for each k-block of channels       (just one, except for bytes, whose sums must fit int32)
          for each position: multiply, in register tiles of patches
          for each patch: transform the output, and store it after the last k-block

If the blocks are too few for the threads, each of the three stages is a step of its own instead.
"""

from functools import partial

import numpy as np

from opslib._core.sizes import varies
from opslib._core.tensor_info import BOOL, FLOAT32, TensorInfo
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.ir.tensors import Written, image_steps, pitch_of, temporary
from opslib._lowering.rules.products.winograd import patch_count, plan_guard
from opslib.cpu._codegen import Ptr, Span, loop
from opslib.cpu._codegen.values import scalar
from opslib.cpu._kernels.common.coordinates import coordinates, part_sizes, rows_of
from opslib.cpu._kernels.common.epilogue import finish_of
from opslib.cpu._plan import CpuPlan, MayVary, Record, Scratch, Units
from ..arithmetic import centred_arithmetic
from ..cuts import Cut
from ..gemm.varying import with_fewest_images
from .guard import Fallback, Guard, Source
from .patches import Patches, choose_patches
from .stages import Output, multiply, transform_input, transform_output
from .weights import plan_weights


def plan_winograd(plan: CpuPlan, task: Product, side: int) -> None:
    arithmetic = centred_arithmetic(task)
    patches = choose_patches(plan, with_fewest_images(task), side, arithmetic)
    with plan.packing():
        taps, weights = plan_weights(plan, task, arithmetic, patches)
        # Integers are exact, and so need no guard.
        limits = plan_guard(plan, task, side) if arithmetic.total == FLOAT32 else None

    # Callers can split the window of a one-step kernel, so a first step is never cut in three.
    follows_a_step = len(plan.steps) > len(plan.packing_steps)
    # With two or more threads a block, each would transform the same input again.
    in_steps = follows_a_step and plan.threads >= 2 * patches.blocks.parts
    blocks = patches.blocks.shared(plan.threads, patches.panels, width=1, tile=patches.tile_height)
    if varies(count := patch_count(task, side)):
        wanted, height = patches.blocks.largest, patches.tile_height
        blocks, in_steps = Cut.varying(count, wanted, height, plan.threads, patches.panels), False
    blocks = Cut(blocks.size, 1) if in_steps else blocks
    patches = patches._replace(blocks=blocks, src_steps=image_steps(task.src))
    width, panels = patches.panel_width, patches.panels
    label = f"Winograd {side}x{side}, {patches.tile_height}x{width} {arithmetic.name} tiles"
    zeros = np.full(patches.channels, task.src_zero_point, task.src.dtype)
    source = Record(Source, images=task.src, zeros=zeros, convert=arithmetic.convert_src)
    output = Record(
        partial(Output, pitch=pitch_of(task.dst)),
        bias=task.bias,
        finish=finish_of(task),
        dst=Written(task.dst),
    )

    def guard(failures: object) -> Record | None:
        return limits and Record(Guard, gains=limits[0], allowance=limits[1], failures=failures)

    cells_size = patches.positions * patches.plane(patches.depth) * patches.word
    inward, multiplying, outward = patches.cycles

    if not in_steps:
        kept = patches.blocks.largest if patches.k_blocks > 1 else 1
        cycles = count * (inward + multiplying + outward)
        plan.step(
            label,
            convolve,
            source=source,
            guard=guard(Scratch(patches.blocks.largest, BOOL)),
            taps=limits and taps,
            weights=weights,
            output=output,
            cells=Scratch(cells_size, weights.dtype),
            products=Scratch(patches.products_size, arithmetic.total),
            totals=Scratch(kept * side**2 * width, arithmetic.total),
            units=Units(blocks.parts * panels, cycles, blocks.largest * inward),
            patches=MayVary(patches),
        )
        return
    cells = temporary(TensorInfo((cells_size,), weights.dtype))
    products = temporary(
        TensorInfo((panels, patches.k_blocks, patches.products_size), arithmetic.total)
    )
    failures = temporary(TensorInfo((count,), BOOL))
    stage = partial(plan.step, label, patches=patches)
    units = Units(count, count * inward)
    stage(
        all_inputs, source=source, guard=guard(Written(failures)), cells=Written(cells), units=units
    )
    units = Units(patches.positions * panels, count * multiplying)
    stage(all_products, cells=cells, weights=weights, products=Written(products), units=units)
    stage(
        all_outputs,
        fallback=limits and Record(Fallback, source=source, taps=taps, failures=failures),
        products=products,
        output=output,
        totals=Scratch(side**2 * width, arithmetic.total),
        units=Units(count * panels, count * outward),
    )


def convolve(
    source: Source,
    guard: Guard | None,
    taps: Ptr,
    weights: Ptr,
    output: Output,
    cells: Ptr,
    products: Ptr,
    totals: Ptr,
    units: Span,
    *,
    patches: Patches,
) -> None:
    """A unit is one panel of one block."""
    fallback, width = guard and Fallback(source, taps, guard.failures), patches.panel_width
    kept = patches.side**2 * width if patches.k_blocks > 1 else 0
    with rows_of(units, patches.panels) as (block, panels):
        first, count = patches.blocks.bounds(block)
        with loop(count) as n:
            own_cells = cells + n * (patches.depth * patches.word)
            transform_input(source, own_cells, first + n, patches, guard and guard.moved(n))
        with loop(panels) as panel:
            own, out = weights + panel * patches.panel_size, output.moved(panel * width)
            for filters in part_sizes(panel, patches.filters, patches.panel_width):
                with loop(patches.k_blocks) as k_block:
                    with loop(patches.positions) as position:
                        multiply(
                            cells,
                            own,
                            products,
                            count=count,
                            filters=filters,
                            position=position,
                            k_block=k_block,
                            next_weights=patches.panel_size // patches.positions,
                            patches=patches,
                        )
                    with loop(count) as n:
                        places = products + n * width, totals + n * kept
                        plain = fallback and fallback.moved(n, panel * patches.taps_size)
                        transform_output(*places, first + n, filters, k_block, out, patches, plain)


def all_inputs(
    source: Source, guard: Guard | None, cells: Ptr, units: Span, *, patches: Patches
) -> None:
    """A unit is a patch."""
    with loop(units) as patch:
        own = cells + patch * (patches.depth * patches.word)
        transform_input(source, own, patch, patches, guard and guard.moved(patch))


def all_products(cells: Ptr, weights: Ptr, products: Ptr, units: Span, *, patches: Patches) -> None:
    """A unit is one panel of one position, so a thread reads only its own cells and weights."""
    with loop(units) as unit:
        position, panel = coordinates(unit, (0, patches.panels))
        for filters in part_sizes(panel, patches.filters, patches.panel_width):
            with loop(patches.k_blocks) as k_block:
                multiply(
                    cells,
                    weights + panel * patches.panel_size,
                    products + (panel * patches.k_blocks + k_block) * patches.products_size,
                    count=scalar(patches.blocks.size),
                    filters=filters,
                    position=position,
                    k_block=k_block,
                    next_weights=patches.panel_size,
                    patches=patches,
                )


def all_outputs(
    fallback: Fallback | None,
    products: Ptr,
    output: Output,
    totals: Ptr,
    units: Span,
    *,
    patches: Patches,
) -> None:
    """A unit is one panel of one patch."""
    width = patches.panel_width
    with loop(units) as unit:
        patch, panel = coordinates(unit, (0, patches.panels))
        out = output.moved(panel * width)
        plain = fallback and fallback.moved(patch, panel * patches.taps_size)
        for filters in part_sizes(panel, patches.filters, patches.panel_width):
            with loop(patches.k_blocks) as k_block:
                start = (panel * patches.k_blocks + k_block) * patches.products_size + patch * width
                transform_output(
                    products + start, totals, patch, filters, k_block, out, patches, plain
                )
