"""The order of the launches of a run that has loops or branches."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from opslib._core.pack import serial_numbers
from opslib._lowering.ir.plan import Jump
from opslib._lowering.ir.tensors import Buffer, Move
from .programs import Call


class Steering(NamedTuple):
    """A jump in a run's list of launches. ``place`` is where its tensor is on the device."""

    jump: Jump
    target: int
    turns: int
    place: tuple[Any, int]


Moves = Sequence[tuple[int, Move]]


def _moved(launch: Call, moves: Moves, turns: dict[Buffer, int]) -> Call:
    program, work, group, (*arguments,), checked, _ = launch
    for number, (counter, pace) in moves:
        # The params come first, and then each tensor is a buffer and an offset.
        arguments[2 * number + 2] += turns[counter] * pace
    return Call(program, work, group, arguments, checked, next(serial_numbers))


def steered(
    launches: Sequence[Call],
    control: dict[int, Steering | Moves],
    is_true: Callable[[Any, int], bool],
) -> Iterator[Call]:
    """``control`` has the jumps and the moves by position. ``is_true`` waits for the device."""
    position, turns = 0, dict[Buffer, int]()
    while position < len(launches):
        launch, extra = launches[position], control.get(position)
        position += 1
        if not isinstance(extra, Steering):
            yield _moved(launch, extra, turns) if extra else launch
            continue
        kind, counter = extra.jump.kind, extra.jump.tensor.buffer
        if kind in ("enter", "repeat"):
            turns[counter] = 0 if kind == "enter" else turns[counter] + 1
            is_taken = (turns[counter] < extra.turns) == (kind == "repeat")
        else:
            is_taken = kind == "always" or not is_true(*extra.place)
        position = extra.target if is_taken else position
