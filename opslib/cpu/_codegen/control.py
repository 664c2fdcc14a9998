"""Loops, branches and variables."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .session import builder, stack_slot
from .values import Index, Operand, Scalar, Vec, ir_type, scalar


class Span(NamedTuple):
    """The units from ``begin`` up to ``end`` that one call of a step must do."""

    begin: Scalar
    end: Scalar


class Var:
    """A value that may be assigned in loops and branches. A Python int makes an int64."""

    def __init__(self, initial: Vec | int) -> None:
        self._like = scalar(initial)
        self._slot = stack_slot(self._like.ir.type)
        self.value = initial

    @property
    def value(self) -> Vec:
        like = self._like
        return like.like(builder().load(self._slot, typ=ir_type(like.dtype, like.lanes)))

    @value.setter
    def value(self, value: Operand) -> None:
        new = Vec.full(value, self._like.dtype, self._like.lanes)
        if new.dtype != self._like.dtype:
            raise TypeError(f"cannot assign {new.dtype} to a variable of {self._like.dtype}")
        builder().store(new.ir, self._slot)


@contextmanager
def loop(first: Span | Index, stop: Index | None = None, step: int = 1) -> Iterator[Scalar]:
    """Runs the block for each index of a span, or of a range given as to `range`."""
    begin, end = first if isinstance(first, Span) else (0, first) if stop is None else (first, stop)
    if isinstance(begin, int) and isinstance(end, int) and begin < end <= begin + step:
        yield scalar(begin)
        return
    counter = Var(begin)
    with loop_while(lambda: counter.value < end):
        index = counter.value
        yield index
        counter.value = index.like(builder().add(index.ir, scalar(step).ir, flags=["nsw"]))


@contextmanager
def loop_until(first: Scalar, stop: Scalar, step: Index) -> Iterator[Scalar]:
    """As `loop`, upward or downward. The steps must land on ``stop``."""
    counter = Var(first)
    with loop_while(lambda: counter.value.ne(stop)):
        yield counter.value
        counter.value += step


@contextmanager
def loop_while(condition: Callable[[], Scalar]) -> Iterator[None]:
    code = builder()
    test, body, done = (code.append_basic_block() for _ in range(3))
    code.branch(test)
    code.position_at_end(test)
    code.cbranch(condition().ir, body, done)
    code.position_at_end(body)
    yield
    code.branch(test)
    code.position_at_end(done)


@contextmanager
def when(condition: Scalar, *, rarely: bool = False) -> Iterator[None]:
    code = builder()
    body, done = code.append_basic_block(), code.append_basic_block()
    branch = code.cbranch(condition.ir, body, done)
    if rarely:
        branch.set_weights([1, 1000])
    code.position_at_end(body)
    yield
    code.branch(done)
    code.position_at_end(done)


def cases(value: Index, options: Iterable[int]) -> Iterator[int]:
    """Emits the ``for`` body once for each option; the one that equals ``value`` runs.

    So a value with few possibilities becomes a constant. It must be one of the options.
    """
    *others, last = dict.fromkeys(options)
    code = builder()
    done = code.append_basic_block()
    for option in others:
        body, rest = code.append_basic_block(), code.append_basic_block()
        code.cbranch(scalar(value).eq(option).ir, body, rest)
        code.position_at_end(body)
        yield option
        code.branch(done)
        code.position_at_end(rest)
    yield last
    code.branch(done)
    code.position_at_end(done)
