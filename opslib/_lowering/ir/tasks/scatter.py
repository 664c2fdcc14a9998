"""The task of writing by index."""

from dataclasses import dataclass

from ..formulas.tracing import Formula
from ..tensors import Tensor


@dataclass(frozen=True)
class Scatter:
    """Copies matrix ``src`` to ``dst``, and sets ``row = combine(row, update)`` for each update.

    ``targets`` are int64, (groups, count): the row for each row of ``updates``, or -1 for none. No
    two groups name the same row. Within a group, the updates of a row apply in order.
    """

    src: Tensor
    targets: Tensor
    updates: Tensor
    dst: Tensor
    combine: Formula

    runs_in_place = True
