"""Any formula over broadcast tensors."""

import math
from collections.abc import Callable

from opslib._core.arrays import PAGE, ceil_div
from opslib._core.sizes import largest
from opslib._core.sizes import varies as has_sizes
from opslib._core.tensor_info import BOOL, INT64
from opslib._lowering.ir.formulas.tracing import cost
from opslib._lowering.ir.strides import LoopAxis, collapse, count, in_rows
from opslib._lowering.ir.tasks.elementwise import Map
from opslib._lowering.ir.tensors import Written, strides_in
from .._codegen import (
    Index,
    Ptr,
    Scalar,
    Span,
    Strip,
    Target,
    Vec,
    VectorFormula,
    cases,
    current_target,
    loop,
    minimum,
    strips,
    when,
    where,
)
from .._codegen.control import loop_until
from .._codegen.memory import Loaded, finish_streaming
from .._codegen.values import scalar
from .._plan import CpuPlan, MayVary, Units, kernel_for
from .common.coordinates import if_positive, lanes_for, offsets, open_ended, rows_of

# Rows whose width varies are taken as one run, this many at a time, while they are this narrow.
_NARROW_GROUP, _NARROW_VECTORS = 32, 4


@kernel_for(Map)
def plan_map(plan: CpuPlan, task: Map) -> None:
    shape = task.dst.shape
    strides = [strides_in(source, len(shape)) for source in task.sources]
    dims = in_rows(collapse(shape, *strides, task.dst.steps), len(strides) + 1)
    *outer, row = dims
    widest = max(instruction.dtype.itemsize for instruction in task.formula.code)
    operations = cost(task.formula.code) / 2 + len(strides) + 1
    cycles = count(dims) * widest / plan.target.vector_bytes * operations
    sources, dst = task.sources, Written(task.dst)

    if (
        outer
        and not has_sizes(row.size)
        and row.size < plan.target.lanes
        and _repeats_simply(outer[-1], row)
    ):
        *outer, rows = outer
        group = plan.target.lanes
        plan.step(
            "element-wise, short rows",
            map_short_rows,
            sources=sources,
            dst=dst,
            formula=task.formula,
            whole_groups=rows.size // group,
            units=Units(count(outer) * ceil_div(rows.size, group), cycles),
            outer=MayVary(open_ended(outer)),
            rows=MayVary(LoopAxis(rows.size % group, rows.strides)),
            row=row,
            group=group,
        )
        return
    if not (outer and has_sizes(row.size) and _repeats_simply(outer[-1], row)):
        _plan_rows(plan, task, dims, cycles)
        return
    with plan.choosing():
        for is_narrow, width in plan.narrow_and_wide(row.size, _NARROW_VECTORS * plan.target.lanes):
            if not is_narrow:
                _plan_rows(plan, task, dims, cycles)
                continue
            *planes, rows = outer
            plan.step(
                "element-wise, narrow rows",
                map_narrow_rows,
                sources=sources,
                dst=dst,
                formula=task.formula,
                height=rows.size,
                width=width,
                units=Units(count(planes) * ceil_div(rows.size, _NARROW_GROUP), cycles),
                outer=MayVary(open_ended(planes)),
                moves=tuple(
                    (a != 0, b != 0) for a, b in zip(rows.strides, row.strides, strict=True)
                ),
            )


def _plan_rows(plan: CpuPlan, task: Map, dims: list[LoopAxis], cycles: float) -> None:
    (*outer, row), lanes = dims, _lanes(task, plan.target)
    sources, dst = task.sources, Written(task.dst)
    nbytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in (*sources, task.dst))
    is_long = largest(row.size) * task.dst.dtype.itemsize >= PAGE
    plan.step(
        "element-wise",
        map_rows,
        sources=sources,
        dst=dst,
        formula=task.formula,
        whole_strips=row.size // lanes,
        units=Units(count(outer) * ceil_div(row.size, lanes), cycles),
        outer=MayVary(open_ended(outer)),
        varying=tuple(map(bool, row.strides)),
        lanes=lanes,
        remainder=MayVary(row.size % lanes),
        is_long=is_long,
        prefetches=plan.machine.prefetches_input(nbytes),
        prefetches_output=is_long and plan.machine.prefetches_output(nbytes),
        streams=MayVary(plan.machine.streaming(nbytes) if is_long else 0),
    )


def _lanes(task: Map, target: Target) -> int:
    """The elements in a pass: a register of the narrowest type, and four or more of the widest."""
    narrowest = min(tensor.dtype.itemsize for tensor in (*task.sources, task.dst))
    widest = max(instruction.dtype.itemsize for instruction in task.formula.code)
    return max(target.vector_bytes // narrowest, 4 * target.vector_bytes // widest)


def _repeats_simply(rows: LoopAxis, row: LoopAxis) -> bool:
    """Whether each tensor's part of several rows is one dense run."""
    steps = zip(rows.strides, row.strides, strict=True)
    return all(step in ((row.size, 1), (0, 1), (1, 0), (0, 0)) for step in steps)


def map_rows(
    sources: tuple[Ptr, ...],
    dst: Ptr,
    formula: VectorFormula,
    whole_strips: Scalar,
    units: Span,
    *,
    outer: tuple[LoopAxis, ...],
    varying: tuple[bool, ...],
    lanes: int,
    remainder: Index,
    is_long: bool,
    prefetches: bool,
    prefetches_output: bool,
    streams: Index,
) -> None:
    """A unit is one strip of a row. ``dst`` may be a source: loads precede their stores."""
    with rows_of(units, whole_strips + minimum(remainder, 1)) as (row, part):
        starts = offsets(row, outer, len(varying))
        *rows, out = (tensor + start for tensor, start in zip((*sources, dst), starts, strict=True))
        fixed = [None if varies else x[0] for x, varies in zip(rows, varying, strict=False)]

        def compute(strip: Strip, store: Callable[[Strip, Vec], None] = out.store) -> None:
            pairs = zip(rows, fixed, strict=True)
            result = formula(*(Loaded(x, strip) if one is None else one for x, one in pairs))
            store(strip, result.broadcast(strip.lanes))

        # Non-temporal stores need alignment, and do not pay in place, where lines are cached.
        may_stream = (out.address & 15).eq(0) & (streams > 0)
        for x in rows:
            may_stream &= x.address.ne(out.address)
        streamed = [x for x, varies in zip(rows, varying, strict=False) if varies]
        prefetched = streamed if prefetches else []
        begin, end = part.begin * lanes, minimum(part.end, whole_strips) * lanes
        alike = [x for x in streamed if x.dtype.itemsize == out.dtype.itemsize]
        direction: Index = 1
        if is_long and formula.is_long and alike:
            backward = _trails_closely(out, alike)
            begin, end = where(backward, end - lanes, begin), where(backward, begin - lanes, end)
            direction = where(backward, -1, 1)
        for streaming in cases(may_stream.to(INT64), (1, 0)) if streams != 0 else (0,):
            with loop_until(begin, end, direction * lanes) as offset:
                for x in [*prefetched, out] if prefetches_output and not streaming else prefetched:
                    (x + offset).prefetch_stream(lanes, direction)
                compute(Strip.whole(offset, lanes), out.stream if streaming else out.store)
        if remainder != 0:
            with when(part.end > whole_strips):
                # A remainder that varies is not worth a whole pass of masked vectors.
                own = lanes_for(remainder, lanes) if isinstance(remainder, int) else None
                for strip in strips(remainder, own or min(lanes, current_target().lanes)):
                    compute(strip._replace(offset=whole_strips * lanes + strip.offset))
    for _ in if_positive(streams):
        finish_streaming()


def _trails_closely(out: Ptr, sources: list[Ptr]) -> Scalar:
    """Whether an ascending loop would suffer 4K aliasing: loads at recent stores' page offsets.

    Cores make such a load wait for the store, and so for the whole formula before it.
    """
    result = Vec.full(False, BOOL, 1)
    for x in sources:
        result |= ((out.address - x.address - 1) & PAGE - 1) < PAGE // 8
    return result


def map_short_rows(
    sources: tuple[Ptr, ...],
    dst: Ptr,
    formula: VectorFormula,
    whole_groups: Scalar,
    units: Span,
    *,
    outer: tuple[LoopAxis, ...],
    rows: LoopAxis,
    row: LoopAxis,
    group: int,
) -> None:
    """Rows narrower than a vector, such as RGB pixels. A unit is ``group`` rows, in whole vectors.

    ``rows.size`` is the number of rows that are left after the whole groups.
    """
    with rows_of(units, whole_groups + minimum(rows.size, 1)) as (plane, part):
        starts = offsets(plane, outer, len(row.strides))
        planes = [tensor + start for tensor, start in zip((*sources, dst), starts, strict=True)]

        def compute(first_row: Scalar, height: int) -> None:
            *inputs, out = (
                x + first_row * step for x, step in zip(planes, rows.strides, strict=True)
            )
            for start in range(0, height * row.size, group):
                cells = [divmod(n, row.size) for n in range(start, start + group)]
                strip = Strip(start, min(group, height * row.size - start), group)
                values = []
                for x, down, across in zip(inputs, rows.strides, row.strides, strict=False):
                    if down and across:
                        values.append(x.load(strip))
                        continue
                    run = x.load(Strip(0, height if down else row.size if across else 1, group))
                    values.append(run.shuffle(r * down + c * across for r, c in cells))
                out.store(strip, formula(*values))

        with loop(part.begin, minimum(part.end, whole_groups)) as index:
            compute(index * group, group)
        if rows.size != 0:
            with when(part.end > whole_groups):
                height = rows.size if isinstance(rows.size, int) else 1
                with loop(0, rows.size, height) as first:
                    compute(whole_groups * group + first, height)


def map_narrow_rows(
    sources: tuple[Ptr, ...],
    dst: Ptr,
    formula: VectorFormula,
    height: Scalar,
    width: Scalar,
    units: Span,
    *,
    outer: tuple[LoopAxis, ...],
    moves: tuple[tuple[bool, bool], ...],
) -> None:
    """A unit is a group of rows, for which the sources that broadcast are first written out.

    ``moves`` tells whether each tensor changes from row to row, and whether it does along one.
    """
    lanes = current_target().lanes
    room = (_NARROW_GROUP * _NARROW_VECTORS + 1) * lanes
    copies = [
        Ptr.on_stack(x.dtype, room) if down != across else None
        for x, (down, across) in zip(sources, moves, strict=False)
    ]

    def write_out(copy: Ptr, count: Scalar, value: Callable[[Scalar, Scalar], Vec]) -> None:
        # Each row's last vector spills into the next row, so the last vectors are written first.
        with loop_until((width - 1) // lanes * lanes, scalar(-lanes), -lanes) as offset:
            with loop(count) as n:
                copy.store(Strip.whole(n * width + offset, lanes), value(n, offset))

    with rows_of(units, (height + _NARROW_GROUP - 1) // _NARROW_GROUP) as (plane, part):
        starts = offsets(plane, outer, len(moves))
        *planes, out = (x + start for x, start in zip((*sources, dst), starts, strict=True))
        for x, copy, (down, _) in zip(planes, copies, moves, strict=False):
            if copy and not down:
                write_out(
                    copy,
                    minimum(height, _NARROW_GROUP),
                    lambda _, offset, x=x: x.load(
                        Strip(offset, minimum(width - offset, lanes), lanes)
                    ),  # type: ignore[misc]
                )
        with loop(part) as group:
            top = group * _NARROW_GROUP
            rows, runs = minimum(height - top, _NARROW_GROUP), list[Ptr | Vec]()
            for x, copy, (down, _) in zip(planes, copies, moves, strict=False):
                if copy and down:
                    write_out(copy, rows, lambda n, _, x=x: x[top + n])  # type: ignore[misc]
                runs.append(copy or (x + top * width if down else x[0]))
            for strip in strips(rows * width):
                values = (Loaded(x, strip) if isinstance(x, Ptr) else x for x in runs)
                (out + top * width).store(strip, formula(*values).broadcast(lanes))
