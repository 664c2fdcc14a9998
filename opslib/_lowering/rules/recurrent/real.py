"""The rules for recurrent layers of floats, whose states are float32 between the steps."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.sizes import largest
from opslib._core.tensor_info import FLOAT32, QuantizationInfo, TensorInfo, scales
from opslib._lowering.ir.formulas.activations import activate
from opslib._lowering.ir.formulas.tracing import Expr, clamp, setting
from opslib._lowering.ir.plan import Plan
from opslib._lowering.ir.tasks.movement import Copy
from opslib._lowering.ir.tensors import Tensor, temporary
from opslib.ops._product_types import common_zero_point
from opslib.ops.elementwise import Fused
from opslib.ops.recurrent import NORM_EPSILON, RealRecurrent
from ..dispatch import applied, nested, rule_for
from ..elementwise import as_float32
from ..products.dynamic import lower_dynamic
from .sequence import Layer, Step


def _clipped(x: Expr, limit: float | None) -> Expr:
    return x if limit is None else clamp(x, setting(-limit, FLOAT32), setting(limit, FLOAT32))


def _total(*terms: Expr | None) -> Expr:
    first, *others = (x.to(FLOAT32) for x in terms if x is not None)
    return sum(others, first)


class _RealLayer(Layer):
    op: RealRecurrent

    def begin(self) -> None:
        for state in ("hidden", "cell"):
            if last := self.tensors.get(f"last_{state}"):
                self.start(state, TensorInfo(last.shape, FLOAT32))
        self.inputs = self.per_row(len(self.op._gates) * self.units, FLOAT32)
        if largest(self.length):
            self.inputs = self.multiply(
                as_float32(self.plan, self.ordered_input()), self.tensors["weights"]
            )

    def multiply(self, src: Tensor, weights: Tensor) -> Tensor:
        if weights.info.quantization is None:
            return self.sums(src, weights, FLOAT32)
        (_, rows, depth), filters = src.shape, weights.shape[0] // self.directions
        dst = temporary(TensorInfo((self.directions, rows, filters), FLOAT32))
        op = ops.DynamicFullyConnected(
            per="tensor" if self.op.quantize == "tensor" else "row",
            symmetric=self.op.quantize == "symmetric_row",
        )
        for n in range(self.directions):
            own = _with_rows(weights.shifted(n * filters * depth), np.arange(filters) + n * filters)
            x, y = (x.viewed(x.shape[1:]).shifted(n * rows * x.shape[2]) for x in (src, dst))
            lower_dynamic(self.plan, op, x, own, y)
        return dst

    def rows_of_gates(self, weights: Tensor, first: int, count: int) -> Tensor:
        """A matrix with the rows of only some gates."""
        rows, depth = weights.shape
        part = temporary(TensorInfo((self.directions, count * self.units * depth), weights.dtype))
        start = weights.shifted(first * self.units * depth)
        with self.plan.packing():
            self.plan.add(Copy(start, part, (rows // self.directions * depth, 1)))
        numbers = np.arange(rows).reshape(self.directions, -1, self.units)[:, first : first + count]
        return _with_rows(replace(part, info=weights.info), numbers.ravel())

    def terms(self, step: Step, recurrent: Tensor, gate: str, tag: str = "") -> dict[str, Any]:
        """The operands that add up to a gate's sum."""
        parts = {"x": step.of(self.inputs), "h": recurrent, "b": self.tensors.get("bias")}
        return {f"{name}{tag}": self.gate(rows, gate) for name, rows in parts.items()}

    def squashing(self, activation: Fused) -> Callable[[Expr], Expr]:
        return lambda total: activate(_clipped(total, self.op.clip), activation)


def _with_rows(weights: Tensor, rows: Any) -> Tensor:
    """The matrix that starts there, and is quantized as these rows of ``weights`` are."""
    info, quantization = weights.info, weights.info.quantization
    if quantization is not None and quantization.axis is not None:
        quantization = QuantizationInfo(scales(info).ravel()[rows], common_zero_point(info), 0)
    return replace(weights, info=TensorInfo((len(rows), info.shape[1]), info.dtype, quantization))


@rule_for(ops.Rnn)
@nested
def lower_rnn(plan: Plan[Any], op: ops.Rnn, /, **tensors: Tensor) -> None:
    (layer := _RealLayer(plan, op, tensors)).begin()
    with layer.steps() as step:
        recurrent = layer.multiply(step.state("hidden"), tensors["recurrent"])
        layer.compute(
            lambda **terms: layer.squashing(op.activation)(_total(*terms.values())),
            step.state("hidden", after=True),
            layer.terms(step, recurrent, "hidden"),
        )


@rule_for(ops.Gru)
@nested
def lower_gru(plan: Plan[Any], op: ops.Gru, /, **tensors: Tensor) -> None:
    (layer := _RealLayer(plan, op, tensors)).begin()
    squash, propose = map(layer.squashing, op.activations)

    def gate(x: dict[str, Expr], tag: str) -> Expr:
        return squash(_total(*(x.get(f"{name}{tag}") for name in "xhbr")))

    def next_hidden(old: Expr, **x: Expr) -> Expr:
        echo = _total(x["h"], x.get("r"))
        echo = echo * gate(x, "_reset") if op.linear_before_reset else echo
        candidate = propose(_total(x["x"], x.get("b"), echo))
        return candidate + gate(x, "_update") * (old - candidate)

    weights = tensors["recurrent"]
    first = weights if op.linear_before_reset else layer.rows_of_gates(weights, 0, 2)
    with layer.steps() as step:
        recurrent = layer.multiply(hidden := step.state("hidden"), first)

        def terms(name: str, tag: str) -> dict[str, Any]:
            own_bias = layer.gate(tensors.get("recurrent_bias"), name)
            return layer.terms(step, recurrent, name, tag) | {f"r{tag}": own_bias}

        reset, candidate = terms("reset", "_reset"), terms("candidate", "")
        if not op.linear_before_reset:
            kept = layer.per_row(layer.units, FLOAT32)
            layer.compute(lambda old, **x: old * gate(x, "_reset"), kept, reset | {"old": hidden})
            reset, candidate["h"] = {}, layer.multiply(kept, layer.rows_of_gates(weights, 2, 1))
        operands = reset | terms("update", "_update") | candidate | {"old": hidden}
        layer.compute(next_hidden, step.state("hidden", after=True), operands)


@rule_for(ops.Lstm)
@nested
def lower_lstm(plan: Plan[Any], op: ops.Lstm, /, **tensors: Tensor) -> None:
    (layer := _RealLayer(plan, op, tensors)).begin()
    squash, propose = map(layer.squashing, op.activations[:2])
    peeping = [gate for gate in op._gates if gate != "cell"]

    def total(tag: str, /, **x: Expr) -> Expr:
        own = {name: x[f"{name}{tag}"].to(FLOAT32) for name in "xhbpn" if f"{name}{tag}" in x}
        peep = own["p"] * x["cell"] if "p" in own else None
        return _total(
            own["x"] * own["n"] if "n" in own else own["x"], own.get("h"), peep, own.get("b")
        )

    def next_cell(**x: Expr) -> Expr:
        gates = {name: squash(total(f"_{name}", **x)) for name in peeping[:-1]}
        if op.coupled:
            gates[op.coupled] = 1 - gates[peeping[0]]
        added = gates["input"] * propose(total("_cell", **x))
        return _clipped(gates["forget"] * x["cell"] + added, op.cell_clip)

    def next_hidden(**x: Expr) -> Expr:
        return squash(total("_output", **x)) * activate(x["cell"], op.activations[2])

    with layer.steps() as step:
        recurrent = layer.multiply(step.state("hidden"), tensors["recurrent"])

        def terms(gate: str, cell: Tensor) -> dict[str, Any]:
            tag = f"_{gate}"
            own = layer.terms(step, recurrent, gate, tag)
            own[f"p{tag}"] = layer.gate(tensors.get("peepholes"), gate, peeping)
            if "norm" in tensors:
                bias, sums = own.pop(f"b{tag}"), layer.per_row(layer.units, FLOAT32)
                layer.compute(partial(total, tag), sums, own | {"cell": cell})
                standard = applied(plan, ops.LayerNorm(epsilon=NORM_EPSILON), src=sums)
                own = {
                    f"x{tag}": standard,
                    f"n{tag}": layer.gate(tensors["norm"], gate),
                    f"b{tag}": bias,
                }
            return own | {"cell": cell}

        old, new = step.state("cell"), step.state("cell", after=True)
        operands = {name: x for gate in op._gates[:-1] for name, x in terms(gate, old).items()}
        layer.compute(next_cell, new, operands)
        hidden = step.state("hidden", after=True)
        if "projection" not in tensors:
            layer.compute(next_hidden, hidden, terms("output", new))
        else:
            wide = layer.compute(
                next_hidden, layer.per_row(layer.units, FLOAT32), terms("output", new)
            )
            bias = tensors.get("projection_bias")
            layer.compute(
                lambda **x: _clipped(_total(*x.values()), op.projection_clip),
                hidden,
                {
                    "sums": layer.multiply(wide, tensors["projection"]),
                    "bias": bias and bias.viewed((layer.directions, 1, layer.width)),
                },
            )
