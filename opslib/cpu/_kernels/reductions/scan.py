"""Running sums. ``dst`` may be ``src``: loads precede their stores."""

from collections.abc import Iterator

from opslib._core.arrays import ceil_div
from opslib._core.tensor_info import FLOAT32, DType
from opslib._lowering.ir.tasks.reductions import Scan
from opslib._lowering.ir.tensors import Written
from opslib.cpu._codegen import Ptr, Span, Strip, Var, Vec, loop, strips
from opslib.cpu._plan import CpuPlan, MayVary, Scratch, Units, kernel_for
from ..common.coordinates import coordinates, lanes_for, part_sizes

_BLOCK = 512


@kernel_for(Scan)
def plan_scan(plan: CpuPlan, task: Scan) -> None:
    outer, length, inner = task.src.shape
    register = plan.target.vector_bytes // task.total.itemsize
    lanes = lanes_for(length if inner == 1 else inner, 2 * register)
    vectors = task.src.info.size / min(lanes, register)
    arguments = {"src": task.src, "dst": Written(task.dst)}
    way = {
        "length": MayVary(length),
        "lanes": lanes,
        "exclusive": task.exclusive,
        "reverse": task.reverse,
    }
    if inner == 1:
        units = Units(outer, 4 * vectors)
        plan.step("running sums", scan_rows, rows=units, **arguments, total=task.total, **way)
        return
    plan.step(
        "running sums across rows",
        scan_columns,
        totals=Scratch(_BLOCK, task.total),
        units=Units(outer * ceil_div(inner, _BLOCK), 2 * vectors),
        **arguments,
        inner=MayVary(inner),
        **way,
    )


def _in_order(length: int, lanes: int, reverse: bool) -> Iterator[Strip]:
    for strip in strips(length, lanes):
        yield strip._replace(offset=length - strip.length - strip.offset) if reverse else strip


def _store(y: Ptr, strip: Strip, sums: Vec) -> None:
    y.store(strip, sums.to(FLOAT32).to(y.dtype) if sums.is_float else sums)


def _picked(x: Vec, lanes: list[int | None]) -> Vec:
    """Shuffles ``x``. A lane number of None gives a zero."""
    zeros = Vec.full(0, x.dtype, x.lanes)
    return x.shuffle((x.lanes if lane is None else lane for lane in lanes), zeros)


def _running(x: Vec, reverse: bool) -> Vec:
    """The prefix sums of the lanes. Each round adds a group's first half's total to its second."""
    for half in (1 << level for level in range(x.lanes.bit_length() - 1)):
        last = half if reverse else half - 1
        lanes = (n - n % (2 * half) + last for n in range(x.lanes))
        x += _picked(x, [at if bool(n & half) != reverse else None for n, at in enumerate(lanes)])
    return x


def scan_rows(
    src: Ptr,
    dst: Ptr,
    rows: Span,
    *,
    total: DType,
    length: int,
    lanes: int,
    exclusive: bool,
    reverse: bool,
) -> None:
    """Each strip is summed on its own, so that only one addition waits for the strip before."""
    earlier = [*range(1, lanes), None] if reverse else [None, *range(lanes - 1)]
    with loop(rows) as row:
        x, y = src + row * length, dst + row * length
        carried = Var(Vec.full(0, total, lanes))
        for strip in _in_order(length, lanes, reverse):
            sums = _running(x.load(strip).to(total), reverse)
            _store(y, strip, carried.value + (_picked(sums, earlier) if exclusive else sums))
            carried.value += sums.part(0 if reverse else lanes - 1, 1)


def scan_columns(
    src: Ptr,
    dst: Ptr,
    totals: Ptr,
    units: Span,
    *,
    length: int,
    inner: int,
    lanes: int,
    exclusive: bool,
    reverse: bool,
) -> None:
    """A unit is a block of columns, whose totals stay in L1."""
    with loop(units) as unit:
        plane, block = coordinates(unit, (0, ceil_div(inner, _BLOCK)))
        for width in part_sizes(block, inner, _BLOCK):
            with loop(0, width, lanes) as offset:
                totals.store(Strip.whole(offset, lanes), 0)
            with loop(length) as step:
                row = plane * length + (length - 1 - step if reverse else step)
                x, y = (tensor + (row * inner + block * _BLOCK) for tensor in (src, dst))
                for strip in strips(width, lanes):
                    padded = Strip.whole(strip.offset, lanes)
                    before = totals.load(padded)
                    after = before + x.load(strip).to(totals.dtype)
                    totals.store(padded, after)
                    _store(y, strip, before if exclusive else after)
