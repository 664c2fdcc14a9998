"""The register tile: sums that stay in registers while rows of weights pass by."""

from collections.abc import Sequence
from itertools import chain

from opslib._core.tensor_info import FLOAT32, INT32
from opslib.cpu._codegen import Ptr, Strip, Var, current_target
from opslib.cpu._codegen.dot import dot
from .neon import add_by_element


def add_products(
    sums: list[list[Var]],
    cells: list[Ptr],
    weights: Ptr,
    steps: int,
    pitch: int,
    starts: Sequence[int] = (),
) -> None:
    """Adds ``steps`` terms to every sum: each is 32 bits of a pixel, times a row of weights.

    ``starts`` has the offset of each vector within a row, if they do not follow one another.
    """
    target = current_target()
    dtype = cells[0].dtype
    lanes = target.vector_bytes // dtype.itemsize
    starts = starts or range(0, len(sums[0]) * lanes, lanes)
    if target.has_lane_factors:
        add_by_element(sums, cells, weights, steps, pitch, starts)
        return
    totals = [[total.value for total in row] for row in sums]
    for step in range(steps):
        columns = [weights.load(Strip.whole(step * pitch + start, lanes)) for start in starts]
        columns = [x.to(dtype) if x.dtype.itemsize < dtype.itemsize else x for x in columns]
        for row, cell in zip(totals, cells, strict=True):
            word = cell.as_type(FLOAT32 if cell.dtype == FLOAT32 else INT32)[step]
            repeated = word.broadcast(target.lanes).bits_as(cell.dtype)
            pairs = zip(row, columns, strict=True)
            row[:] = [dot(total, repeated, column) for total, column in pairs]
            # Left free, LLVM loads the rows of several steps at once, and then spills sums.
            row[:] = [total.pinned() for total in row]
    for variable, total in zip(chain(*sums), chain(*totals), strict=True):
        variable.value = total


def unrolling(lengths: Sequence[int], products: int) -> int:
    """How often to unroll the inner loop: enough to hide its overhead, with no remainder."""
    # Arm loads four steps of a pixel at once.
    most = max(1, 48 // products) if current_target().is_x86 else 4
    return next(n for n in range(min(most, 4), 0, -1) if all(size % n == 0 for size in lengths))
