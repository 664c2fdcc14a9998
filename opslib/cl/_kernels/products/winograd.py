"""3x3 float convolution on a GPU by Winograd's algorithm, in three launches.

1. The input transform turns each patch into (side + 2)^2 positions, and applies the guard.
2. A batch of GEMMs, one for each position, multiplies them by the transformed filters.
3. The output transform turns each patch's sums into side x side finished outputs. It uses plain
   convolution for the patches that may have lost too much accuracy.
"""

import math
from typing import Any, NamedTuple

from opslib._core.arrays import Array, ceil_div
from opslib._core.sizes import largest, smallest
from opslib._core.tensor_info import BOOL, FLOAT32, FLOATS, TensorInfo
from opslib._lowering.ir.formulas.quantization import widening
from opslib._lowering.ir.formulas.tracing import trace
from opslib._lowering.ir.tasks.products import BatchAxis, Epilogue, Product
from opslib._lowering.ir.tensors import Tensor, Written, temporary
from opslib._lowering.rules.products import winograd
from opslib.cl._formulas import c_literal
from opslib.cl._plan import ClPlan, Size
from opslib.ops._sliding import Axis
from ..common.sliding import window_sizes
from .epilogue import epilogue_arguments

_LANES = 2
# The cost model: a compute unit's throughput, and the cost of one more launch.
_PRODUCTS_PER_CYCLE, _BYTES_PER_CYCLE, _LAUNCH_CYCLES = 80, 16, 8_000
_FULL_TILE = 64
# The transforms take many registers, so small work-groups fill a compute unit best.
_SMALL_GROUP = 64


class _Guard(NamedTuple):
    gains: Tensor
    allowance: Tensor | None
    # The verdict on each patch.
    failed: Written


def choose_side(plan: ClPlan, task: Product) -> int | None:
    """The side of the patches that are quickest, or None if plain convolution is."""
    eligible = task.src.dtype in FLOATS and winograd.is_eligible(task)
    if not (plan.winograd and eligible and plan.specialises(task.dst.info.size)):
        return None
    channels, filters = task.src.shape[-1], task.dst.shape[-1]

    def cycles(side: int | None) -> float:
        count, positions = winograd.patch_count(task, side or 1), (side + 2) ** 2 if side else 9
        most_bytes = 4 * positions * (largest(count) * (channels + filters) + channels * filters)
        count = max(smallest(count), 1)
        products = positions * channels * math.prod(max(n, _FULL_TILE) for n in (count, filters))
        if side and most_bytes > plan.device.allocation_bytes // 8:
            return math.inf
        transformed = 4 * positions * (count * (channels + filters) + channels * filters)
        work = products / _PRODUCTS_PER_CYCLE + bool(side) * 2 * transformed / _BYTES_PER_CYCLE
        return work / plan.device.compute_units + bool(side) * 2 * _LAUNCH_CYCLES

    return min(plan.device.winograd_sides, key=cycles)


def plan_winograd(plan: ClPlan, task: Product, side: int) -> None:
    channels, filters = task.src.shape[-1], task.dst.shape[-1]
    count, positions = winograd.patch_count(task, side), (side + 2) ** 2
    with plan.packing():
        # Each filter is transformed as if it were an image of a single patch.
        taps, whole = task.weights.viewed((filters, 3, 3, channels)), Axis(3, 1)
        weights = _transform(plan, taps, whole, whole, side, winograd.taps_matrix(side))
        gains, allowance = winograd.plan_guard(plan, task, side)
    failed = temporary(TensorInfo((count,), BOOL))
    matrix, guard = winograd.cells_matrix(side), _Guard(gains, allowance, Written(failed))
    cells = _transform(plan, task.src, task.rows, task.columns, side, matrix, guard)
    sums = temporary(TensorInfo((positions, 1, count, filters), FLOAT32))
    plan.add(
        Product(
            src=cells.viewed((positions, 1, count, channels)),
            weights=weights,
            bias=None,
            dst=sums,
            epilogue=Epilogue(trace(lambda x: x, FLOAT32)),
            rows=Axis(1, 1),
            columns=Axis(count, count),
            batch=(BatchAxis(positions, 1, 1),),
        )
    )
    sizes = _sizes(count, task.rows, task.columns, channels)
    group = min(plan.device.group, _SMALL_GROUP)
    plan.step(
        f"Winograd {side}x{side} outputs",
        "patches epilogue winograd_outputs",
        groups=ceil_div(count * ceil_div(filters, _LANES), group),
        group=group,
        **epilogue_arguments(
            task, sizes, sums=sums, failed=failed, src=task.src, weights=task.weights
        ),
        **_defines(side, winograd.outputs_matrix(side)),
        RUN_FILTERS=_LANES,
    )


def _transform(
    plan: ClPlan,
    src: Tensor,
    rows: Axis,
    columns: Axis,
    side: int,
    matrix: Array,
    guard: _Guard | None = None,
) -> Tensor:
    """Transforms each patch of the images, into (positions, patches, channels)."""
    images, _, _, channels = src.shape
    count = images * ceil_div(rows.outputs, side) * ceil_div(columns.outputs, side)
    dst = temporary(TensorInfo((len(matrix) ** 2, count, channels), FLOAT32))
    # The guard keeps this many floats of local memory for each work-item.
    measures = 1 + (matrix.size if guard and guard.allowance else 0)
    most = min(plan.device.group, max(_SMALL_GROUP, ceil_div(channels, _LANES)))
    while 4 * measures * most > plan.device.local_bytes:
        most //= 2
    rounds = ceil_div(channels, _LANES * most)
    team = ceil_div(channels, _LANES * rounds)
    plan.step(
        f"Winograd {side}x{side} inputs",
        "patches winograd_guard winograd_inputs",
        groups=ceil_div(count, most // team),
        group=most // team * team,
        tensors={"src": src, "dst": Written(dst), **(guard._asdict() if guard else {})},
        formulas={"widen": widening(src.dtype, 0)},
        sizes=_sizes(count, rows, columns, channels),
        **_defines(side, matrix),
        TEAM=team,
        ROUNDS=rounds,
        MEASURES=measures,
        MAX_PEAK=c_literal(winograd.MAX_PEAK, FLOAT32),
    )
    return dst


def _sizes(count: int, rows: Axis, columns: Axis, channels: int) -> dict[str, Size]:
    return window_sizes(rows, columns) | {"PATCHES": count, "CHANNELS": channels}


def _defines(side: int, matrix: Array) -> dict[str, Any]:
    factors = "".join(f"(n) == {n} ? {c_literal(x, FLOAT32)} : " for n, x in enumerate(matrix.flat))
    results, terms = matrix.shape
    sizes = {"SIDE": side, "LANES": _LANES, "RESULTS": results, "TERMS": terms}
    return sizes | {"FACTOR(n)": f"({factors}0)"}
