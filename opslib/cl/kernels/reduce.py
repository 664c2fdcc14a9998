"""Reductions and softmax, in which teams of work-items combine their shares in local memory."""

from ..._arrays import ceil_div, round_up
from ..._lowering.folds import combining, identity
from ..._lowering.formula import setting, trace
from ..._lowering.plan import Written, temporary
from ..._lowering.strides import collapse, count, dense_strides
from ..._lowering.tasks import Normalization, Reduction
from ..._tensor_info import FLOAT16, FLOAT32, FLOAT64, TensorInfo
from .._formulas import c_literal
from .._step import ClPlan
from .teams import GROUPS_TO_FILL_A_UNIT, MOST_HELD, team_size

_TERMS_AN_ITEM = 16


def _is_wide_sum_of_floats(task: Reduction) -> bool:
    only_widens = all(step.primitive in ("input", "convert") for step in task.load.code)
    is_wide_sum = task.fold == "sum" and task.load.dtype == FLOAT64
    return is_wide_sum and only_widens and task.src.dtype in (FLOAT16, FLOAT32)


def plan_reduction(plan: ClPlan, task: Reduction) -> None:
    shape = task.src.shape
    dims = collapse(shape, dense_strides(shape), task.dst_strides)
    kept, folded = ([dim for dim in dims if bool(dim.strides[1]) == k] for k in (True, False))
    outputs, terms = count(kept), count(folded)
    side_by_side = dims[-1].size if dims and dims[-1].strides[1] else 1
    team = team_size(plan, terms, _TERMS_AN_ITEM, side_by_side)
    blocks = ceil_div(outputs, plan.device.group // team)

    # Few results of many terms would leave the device idle, so those are found in parts.
    wanted = GROUPS_TO_FILL_A_UNIT * plan.device.compute_units // blocks
    parts = max(1, min(wanted, terms // (4 * _TERMS_AN_ITEM * team)))
    terms_a_part = round_up(ceil_div(terms, parts), team)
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
            "TERMS_A_PART": terms_a_part,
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


def plan_softmax(plan: ClPlan, task: Normalization) -> None:
    outer, length, inner = task.src.shape
    large = plan.specialises(task.src.info.size)
    team = team_size(plan, length, 8 if large else 4, inner)
    plan.step(
        "softmax by teams",
        "teams softmax",
        groups=ceil_div(outer * inner, plan.device.group // team),
        tensors={"src": task.src, "dst": Written(task.dst)},
        formulas={
            "load": trace(lambda x: x.to(FLOAT32), task.src.dtype),
            "scaled": trace(lambda x: x * setting(task.beta, FLOAT32), FLOAT32),
            "finish": task.finish,
        },
        sizes={
            "LINES": outer * inner,
            "LENGTH": length,
            "INNER": inner,
            "TEAM": team,
            "MEMBERS_ADJOIN": int(inner == 1),
            "IS_LOG": int(task.log),
        },
        BATCH=32 if large else 1,
        HELD=ceil_div(length, team) if large and length <= MOST_HELD * team else 4,
    )
