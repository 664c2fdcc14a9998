"""Normalizations and running sums, in which a team of work-items takes a line or a part of one."""

from collections.abc import Mapping

from ..._arrays import ceil_div, round_up
from ..._lowering.folds import combining
from ..._lowering.formula import setting, trace
from ..._lowering.line_tasks import UNIT, GroupStatistics, Response, Scan, Standardization
from ..._lowering.plan import Tensor, Written, temporary
from ..._tensor_info import FLOAT32, FLOAT64, TensorInfo
from .._step import Argument, ClPlan
from .teams import GROUPS_TO_FILL_A_UNIT, MOST_HELD, team_size

# A member's share of a part whose moments are stored.
_TERMS_AN_ITEM = 32
_SCANNED_AT_ONCE = 4
_LEAST_ROUNDS_A_PART = 4


def _groups(plan: ClPlan, teams: int, team: int) -> int:
    return ceil_div(teams, plan.device.group // team)


def _line_sizes(src: Tensor, team: int, share: int) -> dict[str, int]:
    outer, length, inner = src.shape
    return {
        "LINES": outer * inner,
        "LENGTH": length,
        "INNER": inner,
        "PARTS": ceil_div(length, share),
        "SHARE": share,
        "TEAM": team,
        "MEMBERS_ADJOIN": int(inner == 1),
    }


def plan_standardization(plan: ClPlan, task: Standardization) -> None:
    outer, length, inner = task.src.shape
    large = plan.specialises(task.src.info.size)
    # Every member finds the line's coefficients, which takes long if float64 is emulated.
    each = (16 if large else 4) if plan.device.has_float64 else 32
    team = team_size(plan, length, each, inner)
    load, center, factor = task.statistics
    period, runs = task.weights_shape
    plan.step(
        "standardize by teams",
        "teams moments standardize",
        groups=_groups(plan, outer * inner, team),
        tensors={"src": task.src, "scale": task.scale, "bias": task.bias, "dst": Written(task.dst)},
        formulas={"load": load, "factor": factor, "unit_of": UNIT, "finish": task.finish},
        sizes=_line_sizes(task.src, team, length)
        | {"CENTER": int(center), "PERIOD": period, "RUN": length // runs},
        HELD=ceil_div(length, team) if large and length <= MOST_HELD * team else 4,
    )


def plan_group_statistics(plan: ClPlan, task: GroupStatistics) -> None:
    outer, length, inner = task.src.shape
    team = team_size(plan, length, _TERMS_AN_ITEM, inner)
    share = team * _TERMS_AN_ITEM
    lines, parts = outer * inner, ceil_div(length, share)
    partials = temporary(TensorInfo((lines, parts, 4), FLOAT64))
    load, center, factor = task.statistics
    plan.step(
        "moments by teams",
        "teams moments standardize",
        groups=_groups(plan, lines * parts, team),
        tensors={"src": task.src, "partials": Written(partials)},
        formulas={"load": load},
        sizes=_line_sizes(task.src, team, share),
        CENTER=int(center),
        HELD=_TERMS_AN_ITEM if plan.specialises(task.src.info.size) else 1,
    )
    team = team_size(plan, task.width * parts, 4, 1)
    written = {name: Written(tensor) for name, tensor in task.dst._asdict().items()}
    plan.step(
        "moments of groups",
        "teams moments group_moments",
        groups=_groups(plan, lines // task.width, team),
        tensors={"partials": partials, "scale": task.scale, "bias": task.bias, **written},
        formulas={"factor": factor, "unit_of": UNIT},
        sizes={
            "GROUPS": lines // task.width,
            "PARTS": task.width * parts,
            "TERMS": task.width * length,
            "WIDTH": task.width,
            "CHANNELS": task.channels,
            "TEAM": team,
        },
        CENTER=int(center),
        MEMBERS_ADJOIN=1,
    )


def plan_response(plan: ClPlan, task: Response) -> None:
    _, length, inner = task.src.shape
    low, high = (setting(bound, FLOAT32) for bound in task.safe_squares)
    plan.step(
        "response",
        "response",
        groups=plan.groups_for(task.src.info.size),
        tensors={"src": task.src, "dst": Written(task.dst)},
        formulas={
            "load": trace(lambda x: x.to(FLOAT32), task.src.dtype),
            "finish": task.finish,
            "is_safe": trace(lambda squares: ~((squares < low) | (squares > high)), FLOAT32),
            "wide_finish": task.wide_finish,
        },
        sizes={
            "ITEMS": task.src.info.size,
            "LENGTH": length,
            "INNER": inner,
            "BEFORE": task.before,
            "AFTER": task.after,
        },
    )


def plan_scan(plan: ClPlan, task: Scan) -> None:
    outer, length, inner = task.src.shape
    lines, team = outer * inner, team_size(plan, length, _SCANNED_AT_ONCE, inner)
    # A few long lines would leave the device idle. Those are cut into parts, which are summed
    # first, so that each knows what it starts from.
    wanted = GROUPS_TO_FILL_A_UNIT * plan.device.compute_units // _groups(plan, lines, team)
    a_round = team * _SCANNED_AT_ONCE
    share = max(round_up(ceil_div(length, max(wanted, 1)), a_round), _LEAST_ROUNDS_A_PART * a_round)
    share = min(share, length)
    parts = ceil_div(length, share)

    def step(label: str, tensors: Mapping[str, Argument]) -> None:
        load = trace(lambda x: x.to(task.total), task.src.dtype)
        store = trace(lambda x: x.to(task.dst.dtype), task.total)
        plan.step(
            label,
            "teams scan",
            groups=_groups(plan, lines * parts, team),
            tensors={"src": task.src, **tensors},
            formulas={"load": load, "add": combining("sum", task.total), "store": store},
            sizes=_line_sizes(task.src, team, share)
            | {"EXCLUSIVE": int(task.exclusive), "REVERSE": int(task.reverse)},
            EACH=_SCANNED_AT_ONCE,
        )

    starts = None
    if parts > 1:
        totals, starts = (temporary(TensorInfo((lines, parts, 1), task.total)) for _ in range(2))
        step("sums of parts", {"totals": Written(totals)})
        plan_scan(plan, Scan(totals, starts, task.total, exclusive=True, reverse=False))
    step("running sums by teams", {"starts": starts, "dst": Written(task.dst)})
