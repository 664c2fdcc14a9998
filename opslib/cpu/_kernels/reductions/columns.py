"""Reductions that keep the innermost axis."""

from opslib._core.arrays import ceil_div, round_up
from opslib._core.sizes import largest, varies
from opslib._core.tensor_info import INT16, INT32
from opslib._lowering.ir.formulas.folds import identity
from opslib._lowering.ir.strides import count
from opslib._lowering.ir.tasks.reductions import Reduction
from opslib._lowering.ir.tensors import Tensor, Written
from opslib.cpu._codegen import Ptr, Scalar, Span, Strip, Vec, VectorFormula, loop, strips
from opslib.cpu._codegen.values import scalar
from opslib.cpu._plan import CpuPlan, MayVary, Scratch, Units
from ..common.coordinates import coordinates, lanes_for, offsets, part_sizes
from ..common.folds import RunningBest, combine_all
from .folding import ENOUGH_UNITS, Folding, cycles_of, sums_plain_bytes

_BLOCK_BYTES, _SHARE_BYTES = 8192, 2048
_ROWS_AT_ONCE = 8


def plan_columns(plan: CpuPlan, task: Reduction, folding: Folding) -> Tensor:
    """Gives ``task.dst``, or else the results of parts, which are still to be reduced."""
    total, width, planes = task.load.dtype, largest(folding.width), count(folding.kept)
    register = plan.target.vector_bytes // total.itemsize
    blocks = ceil_div(width * total.itemsize, _BLOCK_BYTES)
    cycles = cycles_of(
        task, min(register, width), planes * (1 if varies(folding.width) else blocks)
    )
    # A cached tensor that is wide enough for threads to share its columns needs no parts.
    fits = largest(task.src.info.nbytes) <= plan.machine.l2_bytes
    most_blocks = ceil_div(width * total.itemsize, _SHARE_BYTES) if fits else blocks
    folding, task = folding.cut(task, planes * most_blocks)
    lines, lanes = planes * folding.parts, lanes_for(width, 2 * register)
    if largest(lines) < ENOUGH_UNITS and largest(lines) % plan.threads:
        blocks = round_up(blocks, plan.threads)
    block = min(width, round_up(ceil_div(width, blocks), 2 * lanes))
    plan.step(
        f"{task.fold} across rows",
        reduce_columns,
        src=task.src,
        dst=Written(task.dst),
        load=task.load,
        finish=task.finish,
        beats=task.arg_compare.beats if task.arg_compare and task.src.dtype.itemsize == 4 else None,
        one=total.type(1),
        totals=Scratch(block + lanes, total),
        units=Units(lines * ceil_div(folding.width, block), cycles),
        folding=MayVary(folding),
        block=block,
        lanes=lanes,
        adds_bytes=sums_plain_bytes(task),
    )
    return task.dst


def reduce_columns(
    src: Ptr,
    dst: Ptr,
    load: VectorFormula,
    finish: VectorFormula,
    beats: VectorFormula | None,
    one: Scalar,
    totals: Ptr,
    units: Span,
    *,
    folding: Folding,
    block: int,
    lanes: int,
    adds_bytes: bool,
) -> None:
    """A unit is a block of columns, whose totals stay in L1."""
    kept, folded, width, fold, _, parts, _ = folding
    combine = folding.combining(one)
    nothing = Vec.full(identity(fold, load.dtype), load.dtype, lanes)

    def rows_at(x: Ptr, numbers: list[Scalar]) -> list[tuple[Ptr, Scalar]]:
        return [(x + offsets(n, folded, 1)[0], n.to(INT32)) for n in numbers]

    def fold_rows(rows: list[tuple[Ptr, Scalar]], strip: Strip, total: Vec) -> Vec:
        cells = [(row.load(strip), position) for row, position in rows]
        if beats:
            best = RunningBest(beats, *cells[0])
            for cell in cells[1:]:
                best.update(*cell)
            cells = [(best.element.value, best.position.value)]
        # A few rows of bytes add up in 16 bits, where a register holds twice as many.
        terms = [cell.to(INT16) if adds_bytes else load(cell, at) for cell, at in cells]
        return combine(combine_all(combine, terms).to(load.dtype), total)

    def add_rows(x: Ptr, columns: int, numbers: list[Scalar]) -> None:
        rows = rows_at(x, numbers)
        for strip in strips(columns, lanes):
            place = Strip.whole(strip.offset, lanes)
            totals.store(place, fold_rows(rows, strip, totals.load(place)))

    # Without parts, the last rows go straight to the output, so a few rows need no totals at all.
    is_known = parts == 1 and isinstance(count(folded), int)
    last_rows = (count(folded) - 1) % _ROWS_AT_ONCE + 1 if is_known else 0
    has_totals = not is_known or last_rows < count(folded)
    with loop(units) as unit:
        line, index = coordinates(unit, (0, ceil_div(width, block)))
        part, output = folding.part_and_rest(line)
        x = src + offsets(output, kept, 1)[0] + index * block
        y = dst + (line * width + index * block)
        begin, end = folding.share(count(folded) - last_rows, part, grain=_ROWS_AT_ONCE)
        groups = (end - begin) // _ROWS_AT_ONCE
        for columns in part_sizes(index, width, block):
            if has_totals:
                with loop(0, columns, lanes) as offset:
                    totals.store(Strip.whole(offset, lanes), nothing)
                with loop(groups) as group:
                    # Rows that are far apart are each a stream that the hardware fetches ahead of.
                    add_rows(x, columns, [begin + group + n * groups for n in range(_ROWS_AT_ONCE)])
            if not is_known:
                with loop(begin + _ROWS_AT_ONCE * groups, end) as row:
                    add_rows(x, columns, [row])
            rows = rows_at(x, [scalar(end + n) for n in range(last_rows)])
            for strip in strips(columns, lanes):
                # The identity always takes part, since a sum of negative zeros is +0.
                total = totals.load(Strip.whole(strip.offset, lanes)) if has_totals else nothing
                y.store(strip, finish(fold_rows(rows, strip, total) if rows else total))
