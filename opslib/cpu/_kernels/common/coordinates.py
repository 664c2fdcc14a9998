"""Index arithmetic that the kernels share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opslib._core.sizes import largest
from opslib._lowering.ir.strides import LoopAxis
from opslib.cpu._codegen import Index, Scalar, Span, cases, loop, maximum, minimum, when


def coordinates(index: Scalar, sizes: Sequence[Index]) -> list[Scalar]:
    """The position of a flat index in C order. The first size is not needed, and is not used."""
    inner = []
    for size in reversed(sizes[1:]):
        inner.append(index % size)
        index //= size
    return [index, *reversed(inner)] if sizes else []


def offsets(index: Scalar, dims: Sequence[LoopAxis], tensors: int) -> list[Index]:
    """Where a flat index over ``dims`` falls in each of the tensors."""
    position = list(zip(coordinates(index, [dim.size for dim in dims]), dims, strict=True))
    return [
        sum(at * dim.strides[n] for at, dim in position if dim.strides[n] != 0)
        for n in range(tensors)
    ]


def open_ended(dims: Sequence[LoopAxis]) -> tuple[LoopAxis, ...]:
    """Drops the size that `offsets` ignores, so that kernels which differ in it share code."""
    return tuple(LoopAxis(0, dim.strides) if n == 0 else dim for n, dim in enumerate(dims))


def part_sizes(index: Scalar, size: Index, part: Index) -> Iterator[Any]:
    """Emits the ``for`` body for a whole ``part`` of an axis, and again for a shorter last one."""
    own = minimum(size - index * part, part)
    if isinstance(size, int) and isinstance(part, int):
        yield from cases(own, (min(size, part), size % part or part))
    elif isinstance(part, int):
        yield from (option or own for option in cases(own, (part, 0)))
    else:
        yield own


def if_positive(count: Index) -> Iterator[None]:
    """Emits the ``for`` body unless ``count`` is zero, which a run finds out if it varies."""
    if not isinstance(count, int):
        with when(count > 0):
            yield
    elif count:
        yield


def lanes_for(width: int, most: int) -> int:
    """The smallest power of two that holds ``width`` elements, but no more than ``most``."""
    return min(most, 1 << (largest(width) - 1).bit_length())


@contextmanager
def rows_of(units: Span, per_row: Index) -> Iterator[tuple[Scalar, Span]]:
    """Loops over the rows of units that a span touches, with the part of each that it covers."""
    with loop(units.begin // per_row, (units.end + per_row - 1) // per_row) as row:
        first = row * per_row
        yield row, Span(maximum(units.begin - first, 0), minimum(units.end - first, per_row))
