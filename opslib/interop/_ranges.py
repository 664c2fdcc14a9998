"""Finds how widely a model's sizes can vary around those of one run.

Binding is tried with every open size as a wide Dim. An operator that cannot follow says which size
is at fault, and that one is narrowed or fixed. Each binding is right for all the shapes that it
takes, so a poor guess here only costs another binding later.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import combinations
from typing import TypeVar

from opslib._core.dims import Sizes
from opslib._core.sizes import Dim, dims_in, evaluated
from opslib._errors import ConfigError, ModelError, VaryingSizeError
from ._ir.symbolic import varying_size_error
from ._ir.values import NotConstantError

T = TypeVar("T")
# What takes the place of each Dim: a narrower one, a number, or an expression of the others.
Choice = dict[Dim, int]

_MAX_NARROWINGS = 32
_MAX_GUESSED_SUMS = 6


class Exactly(dict[Dim, int]):
    """A choice in which nothing varies, not even the Dims that are still to be found."""


def widest(
    attempt: Callable[[Choice], T],
    values: dict[Dim, int],
    batch: Collection[Dim],
    fixed: set[str],
) -> T:
    """The first attempt that succeeds. ``fixed`` learns the names of the Dims that cannot vary.

    An attempt may find more Dims, which it adds to its choice and to ``values``.
    """
    wide: Choice = {dim: value if dim.name in fixed else dim for dim, value in values.items()}
    for guess in _guesses(wide, values, batch):
        choice = dict(guess)
        for narrowings in range(_MAX_NARROWINGS):
            if not dims_in([*choice.values()]) and (narrowings or guess is not wide):
                break
            try:
                return attempt(choice)
            except NotConstantError:
                raise
            except (ConfigError, ModelError) as error:
                if not (dims := dims_in([*choice.values()])):
                    raise
                if (cause := varying_size_error(error)) is None:
                    break
                by_name = {dim.name: value for dim, value in values.items()}
                change = _remedy(cause, {dim: by_name[dim.name] for dim in dims}, batch, fixed)
                choice = {dim: evaluated(x, dict(change)) for dim, x in choice.items()}
    result = attempt(Exactly(values))
    # The model is sound and yet no Dim would do, so later shapes need not try again. Sizes of 0
    # and 1 prove nothing, since operators treat them apart.
    if min(values.values(), default=0) > 1:
        fixed.update(dim.name for dim in values)
    return result


def _guesses(wide: Choice, values: Mapping[Dim, int], batch: Collection[Dim]) -> Iterator[Choice]:
    """Files give several names to one size, and their own names to sums, such as all keys."""
    yield wide
    free = [dim for dim in wide if wide[dim] == dim]
    lengths = [dim for dim in free if dim not in batch]
    sums = [
        (total, a + b)
        for total in reversed(lengths)
        for a, b in combinations([dim for dim in lengths if dim != total], 2)
        if values[a] + values[b] == values[total]
    ]
    yield from (wide | {total: parts} for total, parts in sums[:_MAX_GUESSED_SUMS])
    firsts = {(dim in batch, values[dim]): dim for dim in reversed(free)}
    if (merged := wide | {dim: firsts[dim in batch, values[dim]] for dim in free}) != wide:
        yield merged
    # With so much room on every axis, some tensor might be too large.
    yield wide | {x: _between(x, x.min, min(x.max, max(4 * values[x], 16))) for x in free}
    if lengths:
        yield merged | {dim: values[dim] for dim in lengths}


def _remedy(
    error: VaryingSizeError, values: Sizes, batch: Collection[Dim], fixed: set[str]
) -> Sizes:
    """What to put in place of each Dim, so that the error does not come again."""
    suspects = dims_in(error.size if error.sign_of is None else error.sign_of) or [*values]
    # A batch axis can always vary, so it is the last to be blamed.
    blamed = [dim for dim in suspects if all(dim.name != x.name for x in batch)] or suspects
    change: Sizes = {dim: dim for dim in values}
    if error.sign_of is None:
        fixed.update(dim.name for dim in blamed)
        return change | {dim: values[dim] for dim in blamed}

    def sign(point: Sizes) -> bool:
        return bool(evaluated(error.sign_of, values | point) >= 0)  # type: ignore[arg-type]

    if len(suspects) > 1:
        # No range is known to settle it, so the Dims close in on their values.
        tops = {dim: math.isqrt(dim.max * values[dim]) for dim in blamed}
        return change | {
            dim: _between(dim, dim.min, top) if top > 2 * values[dim] else values[dim]
            for dim, top in tops.items()
        }
    (dim,), value = suspects, values[suspects[0]]
    here = sign({})
    low = dim.min + bisect_left(range(dim.min, value), True, key=lambda n: sign({dim: n}) == here)
    beyond = range(value, dim.max + 1)
    high = value + bisect_left(beyond, True, key=lambda n: sign({dim: n}) != here) - 1
    is_narrower = (low, high) != (dim.min, dim.max)
    return change | {dim: _between(dim, low, high) if is_narrower else value}


def _between(dim: Dim, low: int, high: int) -> int:
    return low if high == low else Dim(dim.name, min=low, max=high)
