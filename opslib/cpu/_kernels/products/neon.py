"""The register tile on Arm, whose products take a factor from any lane of a register.

One load brings up to four steps of a pixel. Every sum is pinned, so the instructions stay in the
order written here: weights are loaded a few products before their use, which in-order cores need.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, product
from typing import TypeVar

from opslib._core.arrays import ceil_div
from opslib._core.tensor_info import FLOAT32, INT16, INT32, INT64
from opslib.cpu._codegen import Ptr, Strip, Var, Vec
from opslib.cpu._codegen.dot import dot, matrix_dot
from opslib.cpu._codegen.shuffles import deinterleave

_Loaded = TypeVar("_Loaded")

_WORDS = 4
# A load's result is ready after about this many products.
_LOAD_LATENCY = 4


def ahead(loads: Iterable[_Loaded], uses: int) -> Iterator[_Loaded]:
    """Emits each load some turns early. A turn is ``uses`` products."""
    queue: deque[_Loaded] = deque()
    for value in loads:
        queue.append(value)
        if len(queue) > ceil_div(_LOAD_LATENCY, uses):
            yield queue.popleft()
    yield from queue


def load_words(start: Ptr, first: int, count: int) -> Vec:
    """``count`` 32-bit words, in the first lanes of a register."""
    words = start.as_type(FLOAT32).load(Strip.whole(first, count))
    return words.widened(_WORDS).pinned().bits_as(start.dtype)


def lane_of(words: Vec, lane: int) -> Vec:
    """One word in every lane. The product that uses it needs no instruction for that."""
    whole = words if words.dtype == FLOAT32 else words.bits_as(INT32)
    return whole.shuffle([lane] * _WORDS).bits_as(words.dtype)


def add_by_element(
    sums: list[list[Var]],
    cells: list[Ptr],
    weights: Ptr,
    steps: int,
    pitch: int,
    starts: Sequence[int],
) -> None:
    """As `add_products`."""
    dtype, count = cells[0].dtype, math.gcd(steps, _WORDS)
    places = list(product(range(steps), range(len(sums[0]))))
    strips = (Strip.whole(step * pitch + starts[v], 16 // dtype.itemsize) for step, v in places)
    columns = ahead(map(weights.load, strips), len(sums))
    for (step, v), column in zip(places, columns, strict=True):
        if step % count == 0 == v:
            rows = [load_words(cell, step, count) for cell in cells]
        if dtype != INT16:
            for totals, row in zip(sums, rows, strict=True):
                factor = lane_of(row, step % count)
                totals[v].value = dot(totals[v].value, column, factor).pinned()
            continue
        for k, half in enumerate([x.pinned() for x in deinterleave(column.to(INT16), 2)]):
            for totals, row in zip(sums, rows, strict=True):
                factor = row.shuffle([step % count * 2 + k] * _WORDS)
                totals[v].value = (totals[v].value + half.to(INT32) * factor.to(INT32)).pinned()


def add_transposed(
    sums: list[list[Var]], cells: Ptr, cell_pitch: int, weights: Ptr, steps: int, pitch: int
) -> None:
    """As `add_by_element`, for floats of which those of one step lie together."""
    height, vectors = len(sums), len(sums[0])
    places = list(product(range(steps), range(vectors)))
    strips = (Strip.whole(step * pitch + v * _WORDS, _WORDS) for step, v in places)
    # Loads take one, two or four words.
    counts = [_WORDS] * (height // _WORDS) + [n for n in (2, 1) if height & n]

    def load(step: int) -> list[Vec]:
        firsts = accumulate(counts, initial=step * cell_pitch)
        return [load_words(cells, first, n) for n, first in zip(counts, firsts, strict=False)]

    rows, columns = ahead(map(load, range(steps)), height * vectors), map(weights.load, strips)
    for (_, v), column in zip(places, ahead(columns, height), strict=True):
        if v == 0:
            lanes = [
                (x, n) for x, count in zip(next(rows), counts, strict=True) for n in range(count)
            ]
        for totals, lane in zip(sums, lanes, strict=True):
            totals[v].value = dot(totals[v].value, column, lane_of(*lane)).pinned()


def zipped(a: Vec, b: Vec) -> list[Vec]:
    """The first halves of both registers, and their second halves. Zipping twice undoes it."""
    return [_halves(a, b, which) for which in range(2)]


def _halves(a: Vec, b: Vec, which: int) -> Vec:
    return a.bits_as(INT64).shuffle((which, 2 + which), b.bits_as(INT64)).bits_as(a.dtype)


def _pairs(count: int) -> list[tuple[int, int]]:
    return [(n, min(n + 1, count - 1)) for n in range(0, count, 2)]


@contextmanager
def in_squares(sums: list[list[Var]]) -> Iterator[list[list[Var]]]:
    """Yields the sums as mmla has them: two pixels by two filters in each register."""
    pairs, vectors = _pairs(len(sums)), range(len(sums[0]))
    squares = [
        [Var(x) for v in vectors for x in zipped(sums[a][v].value, sums[b][v].value)]
        for a, b in pairs
    ]
    yield squares
    for (a, b), row in zip(pairs, squares, strict=True):
        for v in vectors:
            sums[a][v].value, sums[b][v].value = zipped(row[2 * v].value, row[2 * v + 1].value)


def add_squares(squares: list[list[Var]], v: int, rows: Sequence[Vec], columns: Vec) -> None:
    for totals, pair in zip(squares, rows, strict=True):
        totals[v].value = matrix_dot(totals[v].value, pair, columns).pinned()


def add_in_pairs(
    squares: list[list[Var]],
    cells: list[Ptr],
    weights: Ptr,
    steps: int,
    pitch: int,
    starts: Sequence[int],
) -> None:
    """As `add_products`, by mmla. ``steps`` is 2 or 4, and each filter has two words together."""
    lanes = 16 // weights.dtype.itemsize
    loaded, halves = [load_words(cell, 0, steps) for cell in cells], []
    for a, b in _pairs(len(cells)):
        # The first halves are joined in place, so the second ones must be taken out before.
        turns = reversed(range(steps // 2))
        halves.append([_halves(loaded[a], loaded[b], n).pinned() for n in turns][::-1])
    places = list(product(range(steps // 2), range(len(squares[0]))))
    strips = (Strip.whole(2 * n * pitch + starts[v // 2] + v % 2 * lanes, lanes) for n, v in places)
    for (n, v), columns in zip(places, ahead(map(weights.load, strips), len(squares)), strict=True):
        add_squares(squares, v, [pair[n] for pair in halves], columns)
