"""The kernels of products with weights that are quantized in blocks. They read them unpacked."""

from typing import Any

from opslib._core.arrays import ceil_div
from opslib._core.sizes import indicator
from opslib._core.tensor_info import FLOAT32, TensorInfo
from opslib._lowering.ir.formulas.tracing import Formula, trace
from opslib._lowering.ir.tasks.blocks import BlockProduct
from opslib._lowering.ir.tensors import Tensor, Written, pitch_of, temporary
from opslib.cl._plan import ClPlan, Size, kernel_for
from opslib.ops.blocks import NEGLIGIBLE_BLOCK
from ..common.teams import groups_of_teams, team_size
from ..products.epilogue import finishing_arguments
from .nvidia.block_warps import cut_for_warps, suits_warps

# Up to this many rows each stream the weights for themselves.
_FEW_ROWS = 4
_RUN_FILTERS = 4
# A work-item unpacks this many neighbouring codes at once.
_RUN = 8
# Where it can, a work-item of a few rows loads this much of a filter at once.
_PIECE_BYTES = 16


def _widening(tensor: Tensor | None) -> Formula | None:
    return trace(lambda x: x.to(FLOAT32), tensor.dtype) if tensor else None


@kernel_for(BlockProduct)
def plan_block_product(plan: ClPlan, task: BlockProduct) -> None:
    src = _rounded(plan, task) if task.quantizes_src else task.src
    (rows, depth), filters = src.shape, task.dst.shape[1]
    has_many = indicator(rows - _FEW_ROWS)

    def step(label: str, file: str, groups: int, own: dict[str, Size], **defines: Any) -> None:
        sizes: dict[str, Size] = {"ROWS": rows, "DEPTH": depth, "SRC_PITCH": pitch_of(src), **own}
        sizes |= {"BLOCKS": task.blocks, "ROW_BYTES": task.weights.shape[1]}
        inputs = {"src": src, "scales": task.scales, "zero_points": task.zero_points}
        formulas = {f"widen_{name}": _widening(x) for name, x in inputs.items()}
        plan.step(
            f"{task.bits}-bit weights, {label}",
            f"epilogue blocks {file}",
            groups=groups,
            **finishing_arguments(task, sizes, formulas, weights=task.weights, **inputs),
            IS_FLOAT=1,
            BITS=task.bits,
            BLOCK=task.block,
            RUN=_RUN,
            RUN_FILTERS=_RUN_FILTERS,
            **defines,
        )

    if has_many != 1 and suits_warps(plan, task):
        groups, macros = cut_for_warps(plan, task)
        step(
            "by rows on tensor cores",
            "mma block_warps",
            (1 - has_many) * rows * groups,
            {},
            **macros,
        )
    elif has_many != 1:
        # Small teams spend less on adding up, but a small matrix needs large ones to fill a GPU.
        pieces = ceil_div(depth * task.bits, 8 * _PIECE_BYTES)
        teams = ceil_div(filters, _RUN_FILTERS)
        options = [team_size(plan, pieces, each, 1) for each in (4, 2, 1)]
        enough = 3 * plan.device.compute_units // 2
        team = next((n for n in options if groups_of_teams(plan, teams, n) >= enough), options[-1])
        groups = groups_of_teams(plan, rows * teams, team)
        step("by rows", "block_rows", (1 - has_many) * groups, {}, TEAM=team)
    if has_many != 0:
        across = min(plan.device.group, 16)
        height, width = 4 * plan.device.group // across, across * _RUN_FILTERS
        parts = ceil_div(filters, width)
        groups = has_many * ceil_div(rows, height) * parts
        step(f"{height}x{width} tiles", "block_tiles", groups, {"PARTS": parts}, ACROSS=across)


def _rounded(plan: ClPlan, task: BlockProduct) -> Tensor:
    """The real values of the quantized rows. A GPU multiplies those as quickly as their codes."""
    (rows, depth), dst = task.src.shape, temporary(TensorInfo(task.src.shape, FLOAT32))
    team = team_size(plan, task.block, 8, 1)
    plan.step(
        "quantizing rows",
        "block_rounding",
        groups=groups_of_teams(plan, rows * task.blocks, team),
        tensors={"src": task.src, "dst": Written(dst)},
        formulas={"widen": _widening(task.src)},
        sizes={
            "ROWS": rows,
            "DEPTH": depth,
            "BLOCK": task.block,
            "BLOCKS": task.blocks,
            "SRC_PITCH": pitch_of(task.src),
        },
        TEAM=team,
        NEGLIGIBLE=f"{NEGLIGIBLE_BLOCK.hex()}f",
    )
    return dst
