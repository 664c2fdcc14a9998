"""Branches and loops of an imported model.

They become `ops.If` and `ops.Loop` where every shape is the same whichever way a run goes.
Otherwise only the way that one run takes is converted, and later runs check that they take it too.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

from opslib import ops
from opslib._core.sizes import largest, varies
from opslib._core.tensor_info import BOOL, INT64, TensorInfo
from opslib._errors import ConfigError, ModelError, VaryingSizeError
from . import forms
from .network import network_of
from .symbolic import varying_size_error
from .values import (
    NotConstantError,
    PerValueError,
    Value,
    apply_all,
    asking,
    constant,
    in_order,
    placeholder,
    why_not_constant,
)

# A loop whose count only a run knows may take this many turns, and stack this many bytes.
MAX_TURNS, _MAX_STACKED_BYTES = 2**16, 2**24
MAX_UNROLLED_TURNS = 1024

Optimizer = Callable[[Sequence[Value]], list[Value]]
# The passes lie above this package, so whoever converts a model sets them here.
optimizer: ContextVar[Optimizer] = ContextVar("optimizer", default=list)


class _Enclosure:
    """Makes graphs of the nodes that are made after it. Older values become their slots."""

    def __init__(self) -> None:
        self._first = placeholder("", TensorInfo((), BOOL)).node.serial
        self.slots: dict[Value, str] = {}

    def graph(self, outputs: Sequence[Value], own: Sequence[Value] = ()) -> ops.Graph:
        """``own`` are placeholders, which keep their names. The outputs are "out0" and on."""
        captured: dict[Value, Value] = {}

        def inside(x: Value) -> Value:
            if x.is_constant or x.node.serial > self._first:
                return x
            return captured.setdefault(x, placeholder("outer", x.info))

        for node in in_order(outputs, into=lambda node: node.serial > self._first):
            if node.serial > self._first:
                node.inputs = {slot: inside(x) for slot, x in node.inputs.items()}
        results, names = (
            optimizer.get()([*map(inside, outputs)]),
            [f"out{n}" for n in range(len(outputs))],
        )
        network = network_of([*own, *captured.values()], results, names, kept=own)
        sources = (
            dict(zip(network.inputs[len(own) :], captured, strict=True)) | network.constants.sources
        )
        wires = {
            slot: self.slots.setdefault(sources[slot], f"in{len(self.slots)}")
            if slot in sources
            else slot
            for slot in network.graph._slots.inputs
        }
        return ops.Graph(
            [ops.Node(network.graph, **wires, **{name: name for name in names})], outputs=names
        )

    def apply(self, op: ops.Operator, **own: Value) -> list[Value]:
        return apply_all(op, **own, **{slot: x for x, slot in self.slots.items()})


def _natively(convert: Callable[[], list[Value]]) -> list[Value] | None:
    """None if that fails, unless other ranges of the Dims might help."""
    try:
        with asking(None):
            return convert()
    except (ConfigError, ModelError) as error:
        if (cause := varying_size_error(error)) is not None and cause.sign_of is not None:
            raise
    return None


def _depends_on_data(x: Value) -> bool:
    return not x.is_constant and not isinstance(why_not_constant(x), VaryingSizeError)


def _flag(condition: Value) -> Value:
    if condition.info.size != 1:
        raise ModelError(f"a condition must be one number, got the shape {condition.shape}")
    return forms.cast(forms.reshape(condition, ()), BOOL)


def _per_value(x: Value) -> Any:
    try:
        return x.data.item()
    except NotConstantError:
        raise PerValueError(x) from None


def branch(condition: Value, convert: Callable[[bool], list[Value]]) -> list[Value]:
    def both_ways() -> list[Value]:
        enclosure = _Enclosure()
        graphs = [enclosure.graph(convert(way)) for way in (True, False)]
        return enclosure.apply(ops.If(*graphs), condition=flag)

    flag = _flag(condition)
    return (_depends_on_data(flag) and _natively(both_ways)) or convert(bool(_per_value(flag)))


class Turn(NamedTuple):
    goes_on: Value
    carried: Sequence[Value]
    stacked: Sequence[Value] = ()


# A body takes the turn's number, the carried values, and a slice of each scanned one.
Body = Callable[[Value, Sequence[Value], Sequence[Value]], Turn]


def loop(
    body: Body,
    count: Value | None,
    first: Turn,
    scanned: Sequence[Value] = (),
    *,
    has_stacks: bool = False,
) -> list[Value]:
    """The last carried values, and then the stacks. ``count`` limits the turns."""
    count, first = count and forms.reshape(count, ()), first._replace(goes_on=_flag(first.goes_on))
    if results := _natively(lambda: _as_operator(body, count, first, scanned)):
        carried, stacks, taken = (
            results[: len(first.carried)],
            results[len(first.carried) : -1],
            results[-1],
        )
        if stacks and taken.info.size:
            length = taken.size(stacks[0].shape[0])
            stacks = [forms.leading(x, length) for x in stacks]
        return [*carried, *stacks]
    return _unrolled(body, count, first, scanned, has_stacks)


def _as_operator(
    body: Body, count: Value | None, first: Turn, scanned: Sequence[Value]
) -> list[Value]:
    """The last result is the number of turns, or is empty if the stacks are full."""
    starts = [constant(0, INT64), *first.carried]
    is_counted = count and first.goes_on.combined("and", forms.compare("greater", count, 0))
    enclosure = _Enclosure()
    number, *carried = (placeholder(f"carried{n}", x.info) for n, x in enumerate(starts))
    slices = [
        placeholder(f"scanned{n}", replace(x.info, shape=x.shape[1:]))
        for n, x in enumerate(scanned)
    ]
    turn = body(number, carried, slices)
    nexts, goes_on, own = [number + 1, *turn.carried], _flag(turn.goes_on), [number, *carried]
    turns = None if count is None or _depends_on_data(count) else count.numbers.item()
    stops = not all(x.is_constant and x.data for x in (first.goes_on, goes_on))
    if turns is None or stops or (not varies(turns) and turns >= 2**31):
        room = _MAX_STACKED_BYTES // max(sum(largest(x.info.nbytes) for x in turn.stacked), 1)
        most = max(min(MAX_TURNS, room), MAX_UNROLLED_TURNS)
        turns, stops = (
            most if turns is None or largest(turns) > max(most, MAX_TURNS) else turns,
            True,
        )
        own.append(placeholder(f"carried{len(own)}", TensorInfo((), BOOL)))
        starts.append(is_counted or first.goes_on)
        nexts.append(
            goes_on.combined("and", forms.compare("less", nexts[0], count)) if count else goes_on
        )
    op = ops.Loop(
        enclosure.graph([*nexts, *turn.stacked], [*own, *slices]),
        turns if varies(turns) else max(turns, 0),
        carried={x.node.name: f"out{n}" for n, x in enumerate(own)},
        scanned=[x.node.name for x in slices],
        condition=own[-1].node.name if stops else None,
    )
    given = zip([*own, *slices], [*starts, *scanned], strict=True)
    results = enclosure.apply(op, **{x.node.name: value for x, value in given})
    return [
        *results[1 : 1 + len(carried)],
        *results[len(own) :],
        *[constant([], INT64)] * (not stops),
    ]


def _unrolled(
    body: Body, count: Value | None, turn: Turn, scanned: Sequence[Value], has_stacks: bool
) -> list[Value]:
    most, stacks = None if count is None else _per_value(count), list[Sequence[Value]]()
    while (most is None or len(stacks) < most) and _per_value(_flag(turn.goes_on)):
        if (n := len(stacks)) == MAX_UNROLLED_TURNS:
            raise ModelError(f"a loop whose shapes change takes at most {n} turns")
        slices = [forms.squeeze(forms.sliced(x, {0: slice(n, n + 1)}), [0]) for x in scanned]
        turn = body(constant(n, INT64), turn.carried, slices)
        stacks.append([forms.unsqueeze(x, [0]) for x in turn.stacked])
    if has_stacks and not stacks:
        slices = [forms.filled(x.shape[1:], constant(0, x.dtype)) for x in scanned]
        rows = body(constant(0, INT64), turn.carried, slices).stacked
        return [*turn.carried, *(forms.filled((0, *x.shape), constant(0, x.dtype)) for x in rows)]
    return [*turn.carried, *(forms.concat(parts, 0) for parts in zip(*stacks, strict=True))]
