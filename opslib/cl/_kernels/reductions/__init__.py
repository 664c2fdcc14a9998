"""The kernels of reductions and running sums."""

from collections.abc import Mapping

from opslib._core.arrays import ceil_div, round_up
from opslib._core.sizes import largest
from opslib._core.tensor_info import FLOAT32, FLOAT64, FLOATS, TensorInfo
from opslib._lowering.ir.formulas.folds import combining, identity
from opslib._lowering.ir.formulas.tracing import trace
from opslib._lowering.ir.strides import collapse, count, dense_strides
from opslib._lowering.ir.tasks.reductions import Reduction, Scan
from opslib._lowering.ir.tensors import Written, temporary
from opslib.cl._formulas import c_literal
from opslib.cl._plan import Argument, ClPlan, kernel_for
from ..common.teams import groups_of_teams, line_sizes, team_size

# The work-groups that it takes to keep one compute unit busy.
_GROUPS_PER_UNIT = 16
_TERMS_PER_ITEM = 16


def _is_wide_sum_of_floats(task: Reduction) -> bool:
    only_widens = all(step.primitive in ("input", "convert") for step in task.load.code)
    is_wide_sum = task.fold == "sum" and task.load.dtype == FLOAT64
    return is_wide_sum and only_widens and task.src.dtype in FLOATS


@kernel_for(Reduction)
def plan_reduction(plan: ClPlan, task: Reduction) -> None:
    shape = task.src.shape
    dims = collapse(shape, dense_strides(shape), task.dst_strides)
    kept, folded = ([dim for dim in dims if (dim.strides[1] != 0) == k] for k in (True, False))
    outputs, terms = count(kept), count(folded)
    side_by_side = dims[-1].size if dims and dims[-1].strides[1] != 0 else 1
    team = team_size(plan, terms, _TERMS_PER_ITEM, side_by_side)
    blocks = groups_of_teams(plan, outputs, team)

    # A few long reductions would leave the device idle, so they are split and combined afterwards.
    wanted = _GROUPS_PER_UNIT * plan.device.compute_units // largest(blocks)
    parts = max(1, min(wanted, largest(terms) // (4 * _TERMS_PER_ITEM * team)))
    part_terms = round_up(ceil_div(terms, parts), team)
    total, dst, finish = task.load.dtype, task.dst, task.finish
    if parts > 1:
        dst, finish = temporary(TensorInfo((parts, outputs), total)), trace(lambda x: x, total)
    is_compensated = not plan.device.has_float64 and _is_wide_sum_of_floats(task)
    load_float = trace(lambda x: x.to(FLOAT32), task.src.dtype) if is_compensated else None
    plan.step(
        f"{task.fold} by teams",
        "teams reduce",
        groups=blocks * parts,
        tensors={"src": task.src, "dst": Written(dst)},
        formulas={
            "load": task.load,
            "combine": combining(task.fold, total),
            "finish": finish,
            "load_float": load_float,
        },
        sizes={
            "OUTPUTS": outputs,
            "TERMS": terms,
            "PART_TERMS": part_terms,
            "TEAM": team,
            "MEMBERS_ADJOIN": int(side_by_side == 1),
            "KEPT_RANK": len(kept),
            "KEPT_SIZE": [dim.size for dim in kept],
            "KEPT_STRIDE": [dim.strides[0] for dim in kept],
            "FOLDED_RANK": len(folded),
            "FOLDED_SIZE": [dim.size for dim in folded],
            "FOLDED_STRIDE": [dim.strides[0] for dim in folded],
        },
        IDENTITY=c_literal(identity(task.fold, total), total),
        IS_COMPENSATED=int(is_compensated),
    )
    if parts > 1:
        plan_reduction(plan, task.of_partial_results(dst))


_SCANNED_AT_ONCE = 4
_MIN_ROUNDS = 4


@kernel_for(Scan)
def plan_scan(plan: ClPlan, task: Scan) -> None:
    outer, length, inner = task.src.shape
    lines, team = outer * inner, team_size(plan, length, _SCANNED_AT_ONCE, inner)
    # A few long lines would leave the device idle. Those are cut into parts, which are summed
    # first, so that each knows what it starts from.
    wanted = (
        _GROUPS_PER_UNIT * plan.device.compute_units // groups_of_teams(plan, largest(lines), team)
    )
    per_round = team * _SCANNED_AT_ONCE
    share = max(
        round_up(ceil_div(largest(length), max(wanted, 1)), per_round), _MIN_ROUNDS * per_round
    )
    share = min(share, largest(length))
    parts = ceil_div(length, share)

    def step(label: str, tensors: Mapping[str, Argument]) -> None:
        load = trace(lambda x: x.to(task.total), task.src.dtype)
        store = trace(lambda x: x.to(task.dst.dtype), task.total)
        plan.step(
            label,
            "teams scan",
            groups=groups_of_teams(plan, lines * parts, team),
            tensors={"src": task.src, **tensors},
            formulas={"load": load, "add": combining("sum", task.total), "store": store},
            sizes=line_sizes(task.src, team, share)
            | {"EXCLUSIVE": int(task.exclusive), "REVERSE": int(task.reverse)},
            EACH=_SCANNED_AT_ONCE,
        )

    starts = None
    if largest(parts) > 1:
        totals, starts = (temporary(TensorInfo((lines, parts, 1), task.total)) for _ in range(2))
        step("sums of parts", {"totals": Written(totals)})
        plan_scan(plan, Scan(totals, starts, task.total, exclusive=True, reverse=False))
    step("running sums by teams", {"starts": starts, "dst": Written(task.dst)})
