"""Tilings for a number of images or of pixels that varies.

The planners see fixed stand-in sizes. Their tiling then gets the real ones, blocks that are cut at
run time, and several tile heights, among which each run chooses.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from opslib._core.arrays import even_share
from opslib._core.sizes import indicator, is_within, largest, smallest, varies
from opslib._core.tensor_info import TensorInfo
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.ir.tensors import Tensor, image_steps
from opslib.cpu._codegen import amx, cases
from opslib.cpu._plan import CpuPlan
from opslib.ops._sliding import Axis
from ..cuts import Cut
from ..tile_shapes import MANY_PIXELS, MAX_SCATTERED_ROWS
from .packed_input import PackedAxis, PackedInput
from .tiling import Tiling

# Up to this many rows get tiles that are several panels wide.
_FEW_ROWS = 2


def with_fewest_images(task: Product) -> Product:
    """What is planned for the fewest images has enough units for the threads, whatever comes."""
    is_fixed = not varies(task.src.shape[0], task.dst.shape[0], task.weights.shape[0])
    return task if is_fixed else _with_images(task, lambda count: max(smallest(count), 1))


def of_one_image(task: Product) -> Product:
    """What decides how the weights are packed must not depend on the batch."""
    return _with_images(task, lambda count: 1)


def _with_images(task: Product, change: Callable[[int], int]) -> Product:
    def fixed(tensor: Tensor) -> Tensor:
        count, *rest = tensor.shape
        return replace(tensor, info=TensorInfo((change(count), *rest), tensor.dtype))

    return replace(task, src=fixed(task.src), dst=fixed(task.dst), weights=fixed(task.weights))


def with_pixels(task: Product, pixels: int) -> Product:
    """The task with a fixed number of pixels in its one row."""
    columns = replace(Axis(*map(largest, vars(task.columns).values())), outputs=pixels)
    columns = replace(columns, size=(pixels - 1) * columns.stride + columns.reach)

    def fixed(tensor: Tensor, width: int) -> Tensor:
        images, _, _, channels = tensor.shape
        return replace(tensor, info=TensorInfo((images, 1, width, channels), tensor.dtype))

    src, dst = fixed(task.src, columns.size), fixed(task.dst, pixels)
    return replace(task, src=src, dst=dst, columns=columns)


def stand_in(task: Product) -> Product:
    task = with_fewest_images(task)
    return with_pixels(task, MANY_PIXELS) if task.columns.varies else task


def tilings_for(
    plan: CpuPlan, task: Product, planner: Callable[[Product], Tiling], least: int
) -> list[tuple[Tiling, int]]:
    """The tilings for ``least`` pixels or more, each with a size that is 1 where it applies."""
    tiling, pixels = planner(stand_in(task)), task.columns.outputs
    if not task.columns.varies:
        return [(tiling._replace(src_steps=image_steps(task.src)), 1)]
    least, most = max(smallest(pixels), least), largest(pixels)
    tilings = []
    while task.packs_once and least <= _FEW_ROWS and least < most:
        wide = planner(with_pixels(with_fewest_images(task), least))
        if wide.panels.abreast == 1 or wide.tile_height != least:
            break
        tilings.append((_varying(plan, task, wide, least, least), is_within(pixels, least, least)))
        least += 1
    return [*tilings, (_varying(plan, task, tiling, least, most), is_within(pixels, least, most))]


def _varying(plan: CpuPlan, task: Product, tiling: Tiling, least: int, most: int) -> Tiling:
    """The tiling for any number of pixels from ``least`` to ``most``."""
    pixels = task.columns.outputs
    if tiling.in_matrix_tiles:
        # A matrix tile takes as long however high it is, so powers of two will do.
        tallest = min(amx.ROWS, 1 << most.bit_length() - 1)
        options = [
            1 << n for n in range(min(least, tallest).bit_length() - 1, tallest.bit_length())
        ]
        height = options[0] + sum(n // 2 * indicator(pixels + 1 - n) for n in options[1:])
        grain = 2 * tallest
    else:
        grain = tallest = min(tiling.tile_height, MAX_SCATTERED_ROWS, most)
        height = even_share(pixels, tallest)
        counts = range(least, min(most, max(least, tallest**2)) + 1)
        options = sorted({even_share(count, tallest) for count in counts})
    others = max(smallest(task.dst.shape[0]), 1) * tiling.panels.total
    across = Cut.varying(pixels, tiling.across.largest, grain, plan.threads, others)
    across = across._replace(estimates=(min(across.smallest, most), min(across.largest, most)))
    packed_input = None
    if tiling.packed_input or task.columns.leaves_input:
        axes = PackedAxis.of(task.rows, 1), PackedAxis.of(task.columns, across.largest)
        packed_input = PackedInput(*axes, tiling.channels)
    return tiling._replace(
        columns=task.columns,
        src_steps=image_steps(task.src),
        tile_height=tallest,
        across=across,
        packed_input=packed_input,
        heights=(height, tuple(reversed(options))),
    )


def each_height(tiling: Tiling) -> Iterator[Tiling]:
    """Emits the ``for`` body for each height that a run may take."""
    if tiling.heights is None:
        yield tiling
        return
    for height in cases(*tiling.heights):
        own = tiling._replace(tile_height=height)
        # Two tiles would be higher, so this one is all of the pixels, and needs no k-blocks.
        is_lone = 2 * height <= tiling.tile_height or tiling.across.largest == height
        if is_lone and not tiling.in_matrix_tiles:
            whole = tiling.panels.segments, max(1, tiling.panels.run_words)
            own = own._replace(
                across=Cut(height, 1), k_block_segments=whole[0], k_block_words=whole[1]
            )
        yield own
