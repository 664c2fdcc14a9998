"""The kernels of softmax and the normalizations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opslib._core.arrays import ceil_div, round_up
from opslib._core.sizes import largest, varies
from opslib._core.tensor_info import FLOAT32, FLOAT64, TensorInfo
from opslib._lowering.ir.formulas.tracing import setting, trace
from opslib._lowering.ir.tasks.normalization import (
    UNIT,
    GroupStatistics,
    Response,
    Softmax,
    Spacing,
    Standardization,
)
from opslib._lowering.ir.tensors import Tensor, Written, temporary
from opslib.cl._plan import ClPlan, for_sources, kernel_for
from ..common.teams import groups_of_teams, line_sizes, team_size

# The most elements that a work-item keeps in its registers between passes.
_MAX_HELD = 64
# The same in the widest groups, whose work-items have fewer registers.
_WIDE_HELD = 50
# A compute unit with no more elements than this is bound by latency.
_FEW_ELEMENTS = 1024


def _held(length: int, team: int, is_large: bool) -> int:
    return (
        ceil_div(largest(length), team) if is_large and largest(length) <= _MAX_HELD * team else 4
    )


@kernel_for(Softmax)
def plan_softmax(plan: ClPlan, task: Softmax) -> None:
    outer, length, inner = task.src.shape
    large = plan.specialises(task.src.info.size)
    team = team_size(plan, length, 8 if large else 4, inner)
    group, held, batch = plan.device.group, _held(length, team, large), 32 if large else 1
    groups, widest = groups_of_teams(plan, outer * inner, team), plan.device.widest_group
    if team == group < widest and _MAX_HELD * team < largest(length) <= _WIDE_HELD * widest:
        # A wider group holds the whole line. Two on a compute unit overlap better than one.
        group = team = 1 << (ceil_div(largest(length), _WIDE_HELD) - 1).bit_length()
        held, batch = ceil_div(largest(length), team), 1
    plan.step(
        "softmax by teams",
        "teams softmax",
        groups=groups,
        group=group,
        tensors={"src": task.src, "dst": Written(task.dst)},
        formulas={
            "load": trace(lambda x: x.to(FLOAT32), task.src.dtype),
            "scaled": trace(lambda x: x * setting(task.beta, FLOAT32), FLOAT32),
            "finish": task.finish,
        },
        sizes=line_sizes(task.src, team, length)
        | {"SRC_PITCH": task.src.steps[0], "DST_PITCH": task.dst.steps[0], "IS_LOG": int(task.log)},
        BATCH=batch,
        HELD=held,
    )


class _Sources(NamedTuple):
    """What `standardize.cl` is told of the tensors that it reads its elements from."""

    tensors: dict[str, Tensor]
    sizes: dict[str, int]
    defines: dict[str, Any]

    @staticmethod
    def of(sources: Sequence[Tensor], lines: Tensor) -> "_Sources":
        tensors, sizes, defines = {}, dict[str, int](), for_sources(len(sources))
        for n, source in enumerate(sources):
            pitch, period, is_single = Spacing.of(source, lines)
            tensors[f"src{n}"] = source
            sizes |= {f"PITCH{n}": pitch, f"PERIOD{n}": 1 if period is None else period}
            defines |= {f"REPEATS{n}": int(period is not None), f"STEP{n}": int(not is_single)}
        return _Sources(tensors, sizes, defines)


@kernel_for(Standardization)
def plan_standardization(plan: ClPlan, task: Standardization) -> None:
    outer, length, inner = task.dst.shape
    large = plan.specialises(task.dst.info.size)
    # Every member finds the line's coefficients, which takes long if float64 is emulated.
    each = (16 if large else 4) if plan.device.has_float64 else 32
    team = team_size(plan, length, each, inner)
    load, center, factor = task.statistics
    period, runs = task.weights_shape
    held, lanes = _held(length, team, large), 16 // load.inputs[0].itemsize
    is_in_rows = not varies(length, inner) and inner == 1 and runs == length and length % lanes == 0
    if plan.device.is_gpu and is_in_rows and 0 < length <= _MAX_HELD * team and lanes <= 8:
        # Few lines are done sooner by large teams.
        share = largest(outer) * length / plan.device.compute_units
        each = 1 if share <= _FEW_ELEMENTS else 2 if share <= 3 * _FEW_ELEMENTS else 4
        team = team_size(plan, length // lanes, each, 1)
        held = round_up(ceil_div(length, team), lanes)
    else:
        lanes = 1
    sources = _Sources.of(task.sources, task.dst)
    written = {"dst": Written(task.dst), "kept": task.kept and Written(task.kept)}
    formulas = {"load": load, "factor": factor, "unit_of": UNIT, "finish": task.finish}
    plan.step(
        "standardize by teams",
        "teams moments standardize",
        groups=groups_of_teams(plan, outer * inner, team),
        tensors={**sources.tensors, "scale": task.scale, "bias": task.bias, **written},
        formulas={"combine": task.combine, **formulas},
        sizes=line_sizes(task.dst, team, length)
        | sources.sizes
        | {"DST_PITCH": task.dst.steps[0], "KEPT_PITCH": (task.kept or task.dst).steps[0]}
        | {"CENTER": int(center), "PERIOD": period, "RUN": length // runs},
        **sources.defines,
        HELD=held,
        LANES=lanes,
    )


# Lines are cut into parts, whose moments are merged later. A work-item sums this much of a part.
_TERMS_PER_ITEM = 32


@kernel_for(GroupStatistics)
def plan_group_statistics(plan: ClPlan, task: GroupStatistics) -> None:
    outer, length, inner = task.src.shape
    team = team_size(plan, length, _TERMS_PER_ITEM, inner)
    share = team * _TERMS_PER_ITEM
    lines, parts = outer * inner, ceil_div(length, share)
    partials = temporary(TensorInfo((lines, parts, 4), FLOAT64))
    load, center, factor = task.statistics
    sources = _Sources.of([task.src], task.src)
    plan.step(
        "moments by teams",
        "teams moments standardize",
        groups=groups_of_teams(plan, lines * parts, team),
        tensors={**sources.tensors, "partials": Written(partials)},
        formulas={"load": load},
        sizes=line_sizes(task.src, team, share) | sources.sizes,
        **sources.defines,
        CENTER=int(center),
        HELD=_TERMS_PER_ITEM if plan.specialises(task.src.info.size) else 1,
        LANES=1,
    )
    team = team_size(plan, task.width * parts, 4, 1)
    written = {name: Written(tensor) for name, tensor in task.dst._asdict().items()}
    plan.step(
        "moments of groups",
        "teams moments group_moments",
        groups=groups_of_teams(plan, lines // task.width, team),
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


@kernel_for(Response)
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
