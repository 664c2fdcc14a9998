"""Sizes the teams of `teams.cl`: work-items that compute one result together."""

from opslib._core.arrays import ceil_div
from opslib._core.sizes import largest
from opslib._lowering.ir.tensors import Tensor
from opslib.cl._plan import ClPlan

# Work-items that should read neighbouring elements, for a load to use whole memory segments.
_COALESCED = 32


def team_size(plan: ClPlan, terms: int, each: int, side_by_side: int) -> int:
    """A team with about ``each`` terms a member, where ``side_by_side`` results are adjacent."""
    terms, side_by_side = largest(terms), largest(side_by_side)
    most = plan.device.group >> (min(side_by_side, _COALESCED) - 1).bit_length()
    wanted = ceil_div(terms, each)
    if side_by_side == 1:
        wanted = max(wanted, ceil_div(min(terms, _COALESCED), 4))
    return max(1, min(most, 1 << (wanted - 1).bit_length()))


def groups_of_teams(plan: ClPlan, teams: int, team: int) -> int:
    return ceil_div(teams, plan.device.group // team)


def line_sizes(src: Tensor, team: int, share: int) -> dict[str, int]:
    outer, length, inner = src.shape
    return {
        "LINES": outer * inner,
        "LENGTH": length,
        "INNER": inner,
        "PARTS": 1 if share == length else ceil_div(length, share),
        "SHARE": share,
        "TEAM": team,
        "MEMBERS_ADJOIN": int(inner == 1),
    }
