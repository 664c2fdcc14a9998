"""The implicit GEMM: a convolution or a matrix product, with no im2col matrix ever built.

    dst[pixels, filters] = src[pixels, depth] @ weights[depth, filters]

The depth runs over a window's rows, then its columns, then the channels. The weights are packed
beforehand into *panels*. With BLIS's names for the sizes in brackets, the loops are:

    for each block of pixels             (MC: its input stays in L2)
      pack its input, if that must be padded or converted
      for each panel of filters          (NR: a few vectors wide; block x panel is one unit of work)
        for each k-block of the depth    (KC: its weights stay in L1)
          for each tile of pixels        (MR: its sums stay in registers)
            for each step of the k-block: sums += broadcast(input) * row of the panel
            store the sums through the epilogue, or spill them until the next k-block

This file has the two outer loops. `panel` has the others, and `amx.matrix_tiles` has AMX's.
"""

import numpy as np

from opslib._lowering.ir.strides import LoopAxis
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.ir.tensors import Tensor, Written, pitch_of
from opslib.cpu._codegen import Ptr, Scalar, Span, VectorFormula, loop
from opslib.cpu._kernels.common.coordinates import coordinates, offsets, part_sizes, rows_of
from opslib.cpu._kernels.common.epilogue import Finish, finish_of
from opslib.cpu._plan import CpuPlan, MayVary, Scratch, Units
from ..arithmetic import Arithmetic
from ..cuts import batch_of
from .panel import Cells, Panel
from .pixel_terms import fill_pixel_terms
from .streams import Stream
from .tiling import Tiling, stay_cached
from .varying import each_height


def plan_gemm(
    plan: CpuPlan,
    task: Product,
    arithmetic: Arithmetic,
    packed: Tensor,
    tiling: Tiling,
    panel_kind: type[Panel],
) -> None:
    images = task.dst.shape[0]
    steps = tiling.panels.words / (5 if tiling.in_matrix_tiles else 1)
    cycles = task.dst.info.size * (steps + 4) / (2 * plan.target.lanes)
    nbytes, machine = packed.info.nbytes, plan.machine
    bandwidth = machine.l2_bandwidth if stay_cached(nbytes, machine) else machine.l3_bandwidth
    cycles += nbytes / bandwidth
    packed_elements = tiling.packed_input.elements if tiling.packed_input else 0
    filling = packed_elements / (4 * arithmetic.word)
    pixels, has_terms = tiling.down.largest * tiling.across.largest, bool(arithmetic.weights_zero)
    filling += has_terms * pixels * (tiling.panels.words / plan.target.lanes + 3)
    name = "implicit GEMM" + " on flattened input" * tiling.input_is_flat
    types = "AMX " * tiling.in_matrix_tiles + arithmetic.name
    plan.step(
        f"{name}, {tiling.tile_height}x{tiling.panels.width} {types} tiles",
        multiply,
        src=task.src,
        packed=packed,
        bias=task.bias,
        dst=Written(task.dst),
        convert=arithmetic.convert_src,
        padding=arithmetic.padding,
        finish=finish_of(task),
        packed_input=Scratch(packed_elements, arithmetic.convert_src.dtype),
        partial_sums=Scratch(tiling.spilled_sums, arithmetic.total),
        weights_zero=np.int32(arithmetic.weights_zero) if has_terms else None,
        pixel_terms=Scratch(pixels, arithmetic.total) if has_terms else None,
        units=Units(images * tiling.blocks * tiling.panels.total, cycles, filling),
        tiling=MayVary(tiling),
        panel_kind=panel_kind,
        has_plain_sums=arithmetic.in_matrix_tiles,
        batch=MayVary(batch_of(task)),
        pitch=pitch_of(task.dst),
    )


def multiply(
    src: Ptr,
    packed: Ptr,
    bias: Ptr | None,
    dst: Ptr,
    convert: VectorFormula,
    padding: Scalar,
    finish: Finish,
    packed_input: Ptr,
    partial_sums: Ptr,
    weights_zero: Scalar | None,
    pixel_terms: Ptr | None,
    units: Span,
    *,
    tiling: Tiling,
    panel_kind: type[Panel],
    has_plain_sums: bool,
    batch: tuple[LoopAxis, ...],
    pitch: int,
) -> None:
    """A unit is one panel of one block."""

    def multiply_with(tiling: Tiling) -> None:
        rows, columns, panels = tiling.rows, tiling.columns, tiling.panels
        group_channels = tiling.channels // panels.groups
        running = panel_kind.running(
            tiling, partial_sums, dst, pitch, finish, pixel_terms is not None
        )
        with running as make_panel, rows_of(units, panels.total) as (block, block_panels):
            image, down, across = coordinates(block, (0, tiling.down.parts, tiling.across.parts))
            (top, high), (left, wide) = tiling.down.bounds(down), tiling.across.bounds(across)
            src_image, weight_set = offsets(image, batch, 2)
            x = src + src_image * tiling.src_steps[0]
            if tiling.packed_input:
                tiling.packed_input.fill(
                    packed_input,
                    x,
                    tiling.src_steps[1:],
                    convert,
                    padding,
                    (top, left),
                    (high, wide),
                )
                cells = Cells(packed_input, *tiling.packed_input.steps, (top, left))
            else:
                cells = _image_cells(x, top, left, tiling)
            if pixel_terms and weights_zero is not None:
                fill_pixel_terms(pixel_terms, cells, (padding, weights_zero), (high, wide), tiling)
            pixel = (image * rows.outputs + top) * columns.outputs + left
            matrices = [(dst + pixel * pitch, pitch), *finish.moved(pixel, 0).matrices]
            matrices += _input_rows(x, top, left, tiling)
            streams = [Stream.after_block(*matrix, tiling) for matrix in matrices if tiling.streams]

            with loop(block_panels) as index:
                group, within = coordinates(index, (0, panels.per_group))
                number = (weight_set * panels.groups + group) * panels.packed.per_group
                number += within * panels.abreast
                first = group * panels.filters + within * panels.width
                for count in part_sizes(within, panels.filters, panels.width):
                    make_panel(
                        tiling,
                        count,
                        cells._replace(origin=cells.origin + group * group_channels),
                        (high, wide),
                        packed + number * (panels.packed.size * panels.word),
                        None if bias is None else bias + first,
                        dst + (pixel * pitch + first),
                        pitch,
                        finish.moved(pixel, first),
                        partial_sums,
                        pixel_terms,
                        [
                            stream.skipped(index * (panels.words * tiling.tiles))
                            for stream in streams
                        ],
                        padding if has_plain_sums else None,
                    ).run()

    for own in each_height(tiling):
        multiply_with(own)


def _input_rows(image: Ptr, top: Scalar, left: Scalar, tiling: Tiling) -> list[tuple[Ptr, int]]:
    """The input rows that a block is first to read, as a start and the elements a pixel.

    The list is empty if the windows leave gaps, since prefetching would then waste bandwidth.
    """
    rows, columns = tiling.rows, tiling.columns
    rows_each = rows.stride if rows.outputs > 1 else 1
    _, row_step, cell = tiling.src_steps
    if rows_each > rows.reach or columns.stride > columns.reach or cell != tiling.channels:
        return []
    run = rows_each * columns.stride * tiling.channels
    row = top * rows_each + (rows.reach - rows.before - 1)
    return [(image + (row * row_step + left * run), run)]


def _image_cells(image: Ptr, top: Scalar, left: Scalar, tiling: Tiling) -> Cells:
    rows, columns, (_, pitch, cell) = tiling.rows, tiling.columns, tiling.src_steps
    steps = rows.stride * pitch, columns.stride * cell
    padding = rows.before * pitch + columns.before * cell
    origin = image + (top * steps[0] + left * steps[1] - padding)
    return Cells(origin, steps, (rows.dilation * pitch, columns.dilation * cell), (top, left))
