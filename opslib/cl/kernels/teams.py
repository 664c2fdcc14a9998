"""The size of the teams of work-items that `teams.cl` forms."""

from ..._arrays import ceil_div
from .._step import ClPlan

GROUPS_TO_FILL_A_UNIT = 16
# The elements that a member may keep in its registers.
MOST_HELD = 64
# Work-items that should read neighbouring elements, for a load to use whole memory segments.
_COALESCED = 32


def team_size(plan: ClPlan, terms: int, each: int, side_by_side: int) -> int:
    """A team with about ``each`` terms a member, which leaves room for some teams side by side."""
    most = plan.device.group >> (min(side_by_side, _COALESCED) - 1).bit_length()
    wanted = ceil_div(terms, each)
    if side_by_side == 1:
        wanted = max(wanted, ceil_div(min(terms, _COALESCED), 4))
    return max(1, min(most, 1 << (wanted - 1).bit_length()))
