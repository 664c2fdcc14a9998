"""Tolerances of graphs."""

from .._case import Case
from .common import Interval, magnitude, within

GRAPH_ERROR = 1e-4


def graph(case: Case, slot: str) -> Interval | None:
    expected = case.expected[slot]
    if expected.dtype.kind != "f":
        return within(case, slot, 1) if case.infos[slot].quantization else None
    share = GRAPH_ERROR if expected.dtype.itemsize > 2 else 50 * GRAPH_ERROR
    return within(case, slot, share * float(magnitude(expected).max(initial=1)))
