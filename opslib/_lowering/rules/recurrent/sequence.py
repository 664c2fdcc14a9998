"""What all recurrent layers share: the order of their steps, their products and their states.

    inputs     the input's product for all steps at once        (directions, length, batch, rows)
    for each step:
        the hidden state's product, for both directions at once          (directions, batch, rows)
        the gates, as maps that write the next entry of each state's history

A reverse direction reads a reversed copy of the input, so that all histories run the same way.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from opslib._core.arrays import Array
from opslib._core.sizes import largest
from opslib._core.tensor_info import INT64, DType, TensorInfo, zero_points
from opslib._lowering.ir.formulas.tracing import Expr, clamp, setting, trace, where
from opslib._lowering.ir.jumps import Turns, repeating
from opslib._lowering.ir.plan import Plan
from opslib._lowering.ir.tasks.movement import Copy
from opslib._lowering.ir.tasks.products import BatchAxis, Epilogue, Product
from opslib._lowering.ir.tensors import Tensor, temporary
from opslib.ops._product_types import common_zero_point
from opslib.ops.recurrent import Recurrent
from ..elementwise import map_into, mapped
from ..indexing import fill, take_rows
from ..movement import counting, permuted
from ..products.plain import as_matrices

Operands = Mapping[str, Tensor | Array | None]


class Layer:
    """A recurrent layer that is being planned."""

    def __init__(self, plan: Plan[Any], op: Recurrent, tensors: Mapping[str, Tensor]) -> None:
        self.plan, self.op, self.tensors = plan, op, tensors
        sizes = op._sizes({slot: x.info for slot, x in tensors.items()})
        self.length, self.batch, self.directions, self.units, self.width = sizes
        self.histories: dict[str, Tensor] = {}
        self.lengths = tensors.get("lengths") and mapped(
            plan,
            lambda n: clamp(n.to(INT64), 0, setting(self.length, INT64)),
            tensors["lengths"].viewed((1, 1, self.batch)),
        )
        self._times: Tensor | None = None

    def per_row(self, width: int, dtype: DType) -> Tensor:
        return temporary(TensorInfo((self.directions, self.batch, width), dtype))

    def compute(self, function: Callable[..., Expr], dst: Tensor, operands: Operands) -> Tensor:
        """A map whose function takes the operands by name. Those that are None are left out."""
        given = {name: x for name, x in operands.items() if x is not None}
        sources = [*map(self._with_dense_rows, given.values())]
        map_into(self.plan, lambda *x: function(**dict(zip(given, x, strict=True))), sources, dst)
        return dst

    def _with_dense_rows(self, x: Tensor | Array) -> Tensor | Array:
        """A gate of a single unit has no two neighbours in memory, which a map needs."""
        if isinstance(x, np.ndarray) or x.strides is None or x.shape[-1] != 1:
            return x
        self.plan.add(Copy(x.start(x.dtype), dense := temporary(x.info), x.strides))
        return dense

    def gate(self, rows: Any, name: str, gates: Sequence[str] = ()) -> Any:
        """A gate's part of the last axis of a tensor, or of a vector for all directions."""
        gates = gates or self.op._gates
        if rows is None or name not in gates:
            return None
        start = gates.index(name) * self.units
        if isinstance(rows, np.ndarray):
            return rows.reshape(self.directions, 1, -1)[..., start : start + self.units].copy()
        if rows.info.ndim == 1:
            rows = rows.viewed((self.directions, 1, len(gates) * self.units))
        info = TensorInfo((*rows.shape[:-1], self.units), rows.dtype)
        return replace(rows, info=info).shifted(start).strided(rows.steps)

    def times(self) -> Tensor:
        """For each direction, step and sequence, the time that it stands for; and the reverse."""
        if self._times is None:

            def time(step: Expr, is_reverse: Expr, length: Expr | None = None) -> Expr:
                length = setting(self.length, INT64) if length is None else length
                return where(is_reverse & (step < length), length - 1 - step, step)

            is_reverse = [self.op.direction == "reverse", True][: self.directions]
            operands: Operands = {
                "step": counting(self.plan, self.length).viewed((self.length, 1)),
                "is_reverse": np.reshape(is_reverse, (-1, 1, 1)),
                "length": self.lengths,
            }
            info = TensorInfo((self.directions, self.length, self.batch), INT64)
            self._times = self.compute(time, temporary(info), operands)
        return self._times

    def ordered_input(self) -> Tensor:
        """The input as (directions, length * batch, width), in the order of the steps."""
        plan, src, rows = self.plan, self.tensors["src"], self.length * self.batch
        by_time = src if self.op.time_major else permuted(plan, src, (1, 0, 2))
        shape = self.directions, rows, src.shape[2]
        if self.op.direction == "forward":
            return replace(by_time, info=replace(src.info, shape=shape))
        places = mapped(
            plan,
            lambda t, b: t * setting(self.batch, INT64) + b,
            self.times(),
            counting(plan, self.batch),
        )
        ordered = temporary(replace(src.info, shape=shape))
        take_rows(plan, by_time.viewed((1, *shape[1:])), places.viewed(shape[:2]), ordered)
        return ordered

    def sums(self, src: Tensor, weights: Tensor, dtype: DType) -> Tensor:
        """Each direction's matrix of ``src`` times its own rows of ``weights``."""
        (directions, rows, depth), filters = src.shape, weights.shape[0] // self.directions
        dst = temporary(TensorInfo((directions, rows, filters), dtype))
        task = Product(
            weights=weights.viewed((directions, filters, depth)),
            bias=None,
            epilogue=Epilogue(trace(lambda total: total, dtype)),
            batch=(BatchAxis(directions, 1, 1),) * (directions > 1),
            src_zero_point=common_zero_point(src.info),
            weights_zero_point=common_zero_point(weights.info),
            is_repeated=True,
            **as_matrices(src, dst, directions, rows, depth, filters),
        )
        if largest(rows):
            self.plan.add(task)
        return dst

    def start(self, state: str, like: TensorInfo) -> None:
        """Makes the history of a state, whose entries are of the type of ``like``."""
        history = temporary(replace(like, shape=(self.length + 1, *like.shape)))
        self.histories[state], first = history, history.reshaped(like.shape)
        if (given := self.tensors.get(state)) is None:
            fill(self.plan, first, zero_points(like))
        else:
            map_into(self.plan, lambda x: x.to(like.dtype), [given], first)

    @contextmanager
    def steps(self) -> Iterator["Step"]:
        with repeating(self.plan, self.length) as turns:
            yield Step(self, turns)
        self._finish()

    def _finish(self) -> None:
        for state, history in self.histories.items():
            last = self.tensors[f"last_{state}"]
            final = history.viewed(last.shape).shifted(self.length * last.info.size)
            if self.lengths:
                final = self._entries(history, lambda length: length, self.lengths)
            map_into(self.plan, lambda x, to=last.dtype: x.to(to), [final.viewed(last.shape)], last)
        dst, history = self.tensors["dst"], self.histories["hidden"]
        if not largest(dst.info.size):
            return
        # Both are (directions, length, batch, width) from here on.
        shape, row = (
            (self.directions, self.length, self.batch, self.width),
            self.directions * self.width,
        )
        steps = (self.batch * row, row) if self.op.time_major else (row, self.length * row)
        target = dst.viewed(shape).strided((self.width, *steps, 1))
        if self.op.direction == "forward":
            source = history.viewed(shape).shifted(self.batch * self.width)
        else:
            source = self._entries(history, lambda time: time + 1, self.times())
        if self.lengths is None and source.dtype == dst.dtype:
            self.plan.add(Copy(source, target, source.steps))
            return

        def stored(x: Expr, time: Expr | None = None, length: Expr | None = None) -> Expr:
            if time is None or length is None:
                return x.to(dst.dtype)
            return where(time < length, x, setting(zero_points(dst.info), x.dtype)).to(dst.dtype)

        operands: dict[str, Tensor] = {"x": source}
        if self.lengths:
            operands["time"] = counting(self.plan, self.length).viewed((self.length, 1, 1))
            operands["length"] = self.lengths.viewed((self.batch, 1))
        result = self.compute(stored, temporary(TensorInfo(shape, dst.dtype)), operands)
        self.plan.add(Copy(result, target, result.steps))

    def _entries(self, history: Tensor, entry: Callable[[Expr], Expr], times: Tensor) -> Tensor:
        """For each direction, each of ``times`` and each sequence, that entry of a history."""
        plan, rows, width = self.plan, self.directions * self.batch, history.shape[-1]
        own = counting(plan, rows).viewed((self.directions, 1, self.batch))
        places = temporary(TensorInfo((self.directions, *times.shape[1:]), INT64))
        map_into(plan, lambda t, row: entry(t) * setting(rows, INT64) + row, [times, own], places)
        result = temporary(TensorInfo((*places.shape, width), history.dtype))
        table = history.viewed((1, (self.length + 1) * rows, width))
        take_rows(plan, table, places.viewed((1, places.info.size)), result)
        return result


class Step:
    """The tensors of the step that a run has come to."""

    def __init__(self, layer: Layer, turns: Turns) -> None:
        self._layer, self._turns = layer, turns

    def state(self, name: str, *, after: bool = False) -> Tensor:
        history = self._layer.histories[name]
        entry = history.reshaped(history.shape[1:])
        return self._turns.moving(entry.shifted(after * entry.info.size), entry.info.size)

    def of(self, inputs: Tensor) -> Tensor:
        """This step's rows of the input's product."""
        (directions, _, width), batch = inputs.shape, self._layer.batch
        rows = self._turns.moving(inputs.viewed((directions, batch, width)), batch * width)
        return rows.strided(inputs.steps)
