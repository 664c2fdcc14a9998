"""Convolution, fully connected and matrix products. Those with no special kernel take `gemm`."""

from dataclasses import replace

from opslib._core.sizes import indicator, is_within, largest, smallest, varies
from opslib._core.tensor_info import FLOAT32
from opslib._lowering.ir.plan import Fork
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.rules.elementwise import mapped
from opslib.cpu._plan import CpuPlan, kernel_for
from . import interleaving  # noqa: F401
from .amx.matrix_tiles import MatrixPanel
from .amx.planner import amx_panels, amx_tiling, has_a_run
from .arithmetic import choose_arithmetic, in_vectors, multiplies_bfloats
from .depthwise import plan_depthwise, suits_depthwise
from .gemm.blocks import plan_gemm
from .gemm.panel import Panel
from .gemm.planner import vector_panels, vector_tiling
from .gemm.tiling import Tiling
from .gemm.varying import of_one_image, stand_in, tilings_for, with_pixels
from .halves import plan_halves, suits_halves
from .packing import plan_packing
from .thin import dots, unpacked
from .thin.lone_row import plan_lone_row
from .winograd import patches
from .winograd.convolution import plan_winograd


@kernel_for(Product)
def plan_product(plan: CpuPlan, task: Product) -> None:
    if suits_halves(task) and not multiplies_bfloats(task, plan.target):
        plan_halves(plan, task)
    elif task.src.dtype == FLOAT32 != task.weights.dtype:
        with plan.packing():
            weights = mapped(plan, lambda x: x.to(FLOAT32), task.weights)
        plan.can_unpack(task.weights, weights, lambda x: x.view(FLOAT32).astype(task.weights.dtype))
        plan_product(plan, replace(task, weights=weights))
    elif suits_depthwise(plan, task):
        plan_depthwise(plan, task)
    elif dots.suits_dots(task, plan.target):
        dots.plan_raw(plan, task)
    elif plan.winograd and (side := patches.choose_side(plan, of_one_image(stand_in(task)))):
        plan_winograd(plan, task, side)
    else:
        with plan.choosing():
            _plan_routes(plan, task)


def _plan_routes(plan: CpuPlan, task: Product) -> None:
    """Few rows read raw weights where they lie, since packing them would take most of the time."""
    rows, first = task.columns.outputs, len(plan.steps)
    thin = dots if task.depth_is_last else unpacked
    few = range(max(smallest(rows), 1), min(largest(rows), thin.most_rows(plan, task)) + 1)
    few = range(0) if task.is_repeated else few
    if not few or task.packs_once:
        _plan_packed(plan, task, 1, has_lone_row=1 in few and task.depth_is_last)
    if not few:
        return
    middle = len(plan.steps)
    if largest(rows) > few[-1]:
        with plan.only_if(indicator(rows - few[-1])):
            _plan_packed(plan, task, few.stop, has_lone_row=False)
    for count in few:
        with plan.only_if(is_within(rows, count, count)):
            thin.plan_raw(plan, with_pixels(task, count) if varies(rows) else task)
    if task.packs_once:
        ways = range(first, middle), range(middle, len(plan.steps))
        # Weights that move in a loop cannot be prepared, and neither can its counter.
        buffer, _, moves = task.weights.located()
        plan.forks.append(Fork(moves[0].counter if moves else buffer, *ways))


def _plan_packed(plan: CpuPlan, task: Product, least: int, *, has_lone_row: bool) -> None:
    """The steps for ``least`` rows or more."""
    rows, arithmetic = task.columns.outputs, choose_arithmetic(task, plan.target)
    vectors = in_vectors(arithmetic, task, plan.target)
    if arithmetic.in_matrix_tiles:
        panels = amx_panels(task, arithmetic)
    else:
        panels = vector_panels(plan, stand_in(task), arithmetic)

    def planner(fixed: Product) -> Tiling:
        if arithmetic.in_matrix_tiles and has_a_run(fixed):
            return amx_tiling(plan, fixed, arithmetic)
        return vector_tiling(plan, fixed, vectors, panels)

    with plan.packing():
        packed = plan_packing(plan, task, arithmetic, panels)
    if has_lone_row:
        with plan.only_if(is_within(rows, 1, 1)):
            plan_lone_row(plan, with_pixels(task, 1) if varies(rows) else task, packed, panels)
        least = 2
    for tiling, applies in (
        tilings_for(plan, task, planner, least) if largest(rows) >= least else ()
    ):
        own, kind = (arithmetic, MatrixPanel) if tiling.in_matrix_tiles else (vectors, Panel)
        with plan.only_if(applies):
            plan_gemm(plan, task, own, packed, tiling, kind)
