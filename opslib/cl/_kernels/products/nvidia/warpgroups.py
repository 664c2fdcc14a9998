"""Products of 16-bit floats and 8-bit integers by Hopper's warpgroups; see `warpgroups.cl`."""

from typing import Any, NamedTuple

from opslib._core.arrays import ceil_div, round_up
from opslib._core.sizes import largest, size_min
from opslib._core.tensor_info import BYTES, HALVES, TensorInfo
from opslib._lowering.ir.formulas.tracing import cost
from opslib._lowering.ir.tasks.products import Product
from opslib._lowering.ir.tensors import Tensor, Written, temporary
from opslib.cl._devices import HOPPER_LOCAL_BYTES
from opslib.cl._plan import ClPlan
from ...common.nvidia.wgmma import wgmma_macro
from ..epilogue import epilogue_arguments, split_k
from ..gemm import Gemm

CHUNK_BYTES = 128
# Room to align the stages, and for their barriers.
_SPARE_BYTES = 2048
_MOST_STAGES = 8
# A product that takes longer hides the time of its launch.
_BRIEF_CYCLES = 20_000
# The launch that adds up the parts of a split depth takes about so long.
_SUMMING_CYCLES = 7500
# Weights that L2 cannot keep are walked in stripes of this many rows of tiles.
_LARGE_WEIGHT_BYTES, _STRIPE = 16 * 2**20, 12


class WarpgroupTile(NamedTuple):
    pixels: int
    filters: int
    # Whether the two consumers take turns with whole tiles, rather than share each.
    turns: bool

    @property
    def chunk_bytes(self) -> int:
        return CHUNK_BYTES

    @property
    def stage_bytes(self) -> int:
        return (self.pixels + self.filters) * CHUNK_BYTES


TILES = (
    *(WarpgroupTile(128, filters, False) for filters in (256, 192, 160, 128, 96, 64)),
    *(WarpgroupTile(128, filters, True) for filters in (128, 96, 64, 32)),
    *(WarpgroupTile(64, filters, True) for filters in (256, 128, 96, 64, 32)),
    *(WarpgroupTile(256, filters, True) for filters in (64, 32)),
)


def suits_warpgroups(plan: ClPlan, task: Product) -> bool:
    gemm, dtype = Gemm.of(task), task.src.dtype
    is_in_pieces = task.src.shape[-1] // task.groups * dtype.itemsize % 16 == 0
    # The kernel of warps has narrower and shallower tiles, which such products fill better.
    if dtype in BYTES:
        is_slight = gemm.filters < 48 or gemm.depth < CHUNK_BYTES
    else:
        is_slight = task.groups > 1 and min(gemm.filters, gemm.depth) < 48
    return plan.device.has_wgmma and dtype in (*HALVES, *BYTES) and is_in_pieces and not is_slight


def cycles(tile: WarpgroupTile, parts: int, task: Product, compute_units: int) -> float:
    """Estimated cycles for the busiest compute unit. The constants fit timings on an H200."""
    gemm, chunk = Gemm.of(task).typical, CHUNK_BYTES // task.src.dtype.itemsize
    rounds = ceil_div(gemm.tiles(*tile[:2]) * parts, compute_units)
    sums, fetching = tile.pixels * tile.filters, 2.4 * tile.pixels + 0.9 * tile.filters + 120
    multiplying = gemm.depth_per_part(parts, chunk) // chunk * max(sums / 27 + 40, fetching)
    finishing = 70 + sums * (16 + cost(task.epilogue.formula.code) * (parts == 1)) / 120
    if tile.turns:
        # One tile leaves the second consumer idle, and more hide a part of each epilogue.
        finishing *= 0.8 if rounds > 1 else 1.3
    elif tile.filters >= 192 and rounds > 1:
        # Wide tiles read less for each product, which counts once the card is at its power limit.
        multiplying, finishing = 0.89 * multiplying, 0.89 * finishing
    return rounds * (multiplying + finishing) + gemm.summing_cycles(
        parts, compute_units, _SUMMING_CYCLES
    )


def _staged_weights(plan: ClPlan, task: Product, gemm: Gemm) -> Tensor:
    itemsize, matrices = task.weights.dtype.itemsize, task.weights.shape[0] * gemm.groups
    chunks, padded = ceil_div(gemm.depth * itemsize, CHUNK_BYTES), round_up(gemm.filters, 32)
    shape = matrices, chunks, padded, CHUNK_BYTES // itemsize
    staged = temporary(TensorInfo(shape, task.weights.dtype))
    items = staged.info.nbytes // 16
    with plan.packing():
        plan.step(
            "staging weights",
            "staged_weights",
            groups=plan.groups_for(items),
            tensors={"src": task.weights, "dst": Written(staged)},
            sizes={
                "ITEMS": items,
                "PADDED": padded,
                "CHUNKS": chunks,
                "GROUP_FILTERS": gemm.filters,
                "DEPTH": gemm.depth,
            },
            LANES=16 // itemsize,
        )
    return staged


def _span_words(task: Product, tile: WarpgroupTile) -> int:
    """The registers that a work-item's operands take, for one span of filters."""
    rows = {"single": 0, "filter": 1, "element": tile.pixels // (32 if tile.turns else 64)}
    pairs = zip(task.epilogue.operands, task.epilogue.extents(task.dst.shape[-1]), strict=True)
    nbytes = sum(x.dtype.itemsize * rows[extent] for x, extent in pairs)
    nbytes += (task.bias.dtype.itemsize if task.bias else 0) + 4 * (task.src.dtype in BYTES)
    return max(2 * nbytes, 1)


def plan_warpgroups(
    plan: ClPlan, task: Product, tile: WarpgroupTile, parts: int, zero_point_sums: Tensor | None
) -> None:
    gemm, dtype, units = Gemm.of(task), task.src.dtype, plan.device.compute_units
    tiles, chunk = gemm.tiles(tile.pixels, tile.filters) * parts, CHUNK_BYTES // dtype.itemsize
    stages = min((HOPPER_LOCAL_BYTES - _SPARE_BYTES) // tile.stage_bytes, _MOST_STAGES)
    local_bytes = stages * tile.stage_bytes + _SPARE_BYTES
    weights = _staged_weights(plan, task, gemm)
    product: dict[str, Any] = {"MULTIPLY(sums, lhs, rhs)": wgmma_macro(tile.filters, dtype)}
    with split_k(plan, task, parts) as summing:
        plan.step(
            f"wgmma, {tile.pixels}x{tile.filters} tiles" + " in turns" * tile.turns,
            "epilogue windows staging mma hopper mbarriers spans warpgroups",
            groups=size_min(tiles, units),
            group=384,
            **epilogue_arguments(
                summing,
                gemm.sizes(task, parts, chunk) | {"TILES": tiles},
                src=task.src,
                weights=weights,
                zero_point_sums=zero_point_sums,
            ),
            **product,
            local_bytes=local_bytes,
            uses_wgmma=True,
            is_brief=cycles(tile, parts, task, units) < _BRIEF_CYCLES,
            LOCAL_BYTES=local_bytes,
            PADDING=f"{(task.src_zero_point & 0xFF) * 0x01010101}u",
            total_t="widen_src_t",
            TILE_PIXELS=tile.pixels,
            TILE_FILTERS=tile.filters,
            TURNS=int(tile.turns),
            RUN_FILTERS=8,
            STAGES=stages,
            STRIPE=_STRIPE if largest(task.weights.info.nbytes) > _LARGE_WEIGHT_BYTES else 1,
            SPAN_WORDS=_span_words(summing, tile),
            COMPUTE_UNITS=units,
        )
