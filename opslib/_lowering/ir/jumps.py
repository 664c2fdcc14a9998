"""Loops and branches, as steps after which a run may go on elsewhere."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from opslib._core.tensor_info import INT64, TensorInfo
from .plan import Jump, Plan
from .tensors import Buffer, Move, Tensor, temporary


def _add(plan: Plan[Any], jump: Jump) -> Callable[[int], None]:
    """Gives the function that tells the jump its target."""
    position = len(plan.steps)
    plan.add(jump)
    return lambda target: plan.jumps.update({position: (jump, target)})


class Turns(NamedTuple):
    """A loop that is being planned."""

    plan: Plan[Any]
    counter: Tensor
    exits: list[Callable[[int], None]]

    def moving(self, first: Tensor, pace: int) -> Tensor:
        """``first`` in the first turn, and ``pace`` elements further on in each later one."""
        return first.aliased(Move(self.counter.buffer, pace * first.dtype.itemsize))

    def stop_unless(self, condition: Tensor) -> None:
        self.exits.append(_add(self.plan, Jump("unless", condition)))


@contextmanager
def repeating(plan: Plan[Any], count: int) -> Iterator[Turns]:
    """The block's steps run ``count`` times. Weights are packed once, before the first turn."""
    first, counter = len(plan.steps), temporary(TensorInfo((), INT64))
    turns = Turns(plan, counter, [_add(plan, Jump("enter", counter, count))])
    yield turns
    _add(plan, Jump("repeat", counter, count))(first + 1)
    for aim in turns.exits:
        aim(len(plan.steps))
    plan.loops.append(body := range(first, len(plan.steps)))

    changing: set[Buffer] = set()
    for position in body:
        if position not in plan.packing_steps:
            changing.update(plan.steps[position].writes)
    for position in sorted(plan.packing_steps.intersection(body)):
        step = plan.steps[position]
        if changing.isdisjoint(step.reads + step.writes):
            plan.hoisted[position] = first
        else:
            changing.update(step.writes)


def branch(
    plan: Plan[Any], condition: Tensor, then: Callable[[], None], otherwise: Callable[[], None]
) -> None:
    """Runs the steps that one of two functions adds. ``condition`` is one bool."""
    to_otherwise = _add(plan, Jump("unless", condition))
    then()
    to_end = _add(plan, Jump("always", condition))
    to_otherwise(len(plan.steps))
    otherwise()
    to_end(len(plan.steps))
