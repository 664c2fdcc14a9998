"""The tolerance of the operators that users write."""

from opslib import ops
from .._case import Case, tolerance_for
from .graphs import graph_tolerance
from .intervals import Interval, within


@tolerance_for(ops.CustomOperator)
def custom_tolerance(case: Case, slot: str) -> Interval | None:
    assert isinstance(case.op, ops.CustomOperator)
    error = case.op.tolerance(slot, case.expected[slot])
    if error is None:
        return graph_tolerance(case, slot)
    return None if isinstance(error, int | float) and not error else within(case, slot, error)
