"""The rules for integer LSTMs."""

from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.sizes import largest
from opslib._core.tensor_info import (
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    QuantizationInfo,
    TensorInfo,
    scales,
    zero_points,
)
from opslib._lowering.ir.formulas import fixed_point as fixed
from opslib._lowering.ir.formulas.fixed_point import rescaled, saturated, shifted
from opslib._lowering.ir.formulas.tracing import (
    Expr,
    at_most,
    clamp,
    literal,
    setting,
    trace,
    where,
)
from opslib._lowering.ir.plan import Plan
from opslib._lowering.ir.tasks.reductions import Reduction
from opslib._lowering.ir.tensors import Tensor, temporary
from opslib.ops.recurrent import GATE_SCALE, GATES
from ..dispatch import nested, rule_for
from ..elementwise import mapped
from .sequence import Layer, Operands


def _begin(plan: Plan[Any], op: Any, tensors: dict[str, Tensor]) -> tuple[Layer, Tensor]:
    """Also gives the sums of the input's product."""
    layer = Layer(plan, op, tensors)
    for state in ("hidden", "cell"):
        layer.start(state, tensors[f"last_{state}"].info)
    if not largest(layer.length):
        return layer, layer.per_row(len(op._gates) * layer.units, INT32)
    return layer, layer.sums(layer.ordered_input(), tensors["weights"], INT32)


def _row_scales(tensor: Tensor) -> Array:
    return np.broadcast_to(scales(tensor.info).ravel(), tensor.shape[:1]).astype(np.float64)


def _plus_bias(sums: Expr, bias: Expr | None) -> Expr:
    """The sums take at most half of int32, so the bias is held to the other half."""
    return sums if bias is None else sums + clamp(bias, -(2**30), 2**30)


def _limit(clip: float | None, scale: Array, most: int) -> Expr:
    """A clip that is below one step counts as none."""
    return setting(min(int(np.float32(clip or 0) / scale), most) or most + 1, INT32)


def _normalized(layer: Layer, sums: Tensor, limits: Array, **operands: Any) -> Tensor:
    """A gate's sums after its layer norm. ``limits`` stand in for a variance below 1."""
    plan, units = layer.plan, layer.units

    def total(power: int) -> Tensor:
        load = trace(lambda x, _: (x * x if power == 2 else x).to(INT64), INT32, INT32)
        dst = layer.per_row(1, INT64)
        plan.add(Reduction(sums, dst, frozenset({2}), "sum", load, trace(lambda x: x, INT64)))
        return dst

    def inverse_root(mean: Expr, squares: Expr, limit: Expr) -> Expr:
        variance = (squares * setting(2**20 // units, INT64) - mean * mean) >> 20
        variance = where(variance < 1, limit, variance)
        real = variance.to(FLOAT64)
        bits = (real.bits_as(INT64) >> 52) - 1022
        exponent = at_most(3 - (bits >> 1), 0)
        gain = (literal(1, INT64) << 31 - exponent).to(FLOAT64)
        mantissa = at_most((gain / real.apply("sqrt")).apply("round").to(INT64), 2**31 - 1)
        return mantissa << 8 | exponent + 32

    def normalize(
        z: Expr, mean: Expr, root: Expr, norm: Expr, gain: Expr, bias: Any = None
    ) -> Expr:
        scaled = rescaled((z << 10) - mean.to(INT32), root).to(INT64) * norm.to(INT64)
        scaled = shifted(scaled if bias is None else scaled + bias.to(INT64), 10)
        return saturated(rescaled(clamp(scaled, -(2**31), 2**31 - 1).to(INT32), gain))

    mean = mapped(plan, lambda x: (x << 10).apply("quotient", setting(units, INT64)), total(1))
    statistics: Operands = {"mean": mean, "squares": total(2), "limit": limits}
    root = layer.compute(inverse_root, layer.per_row(1, INT64), statistics)
    given: Operands = {"z": sums, "mean": mean, "root": root, **operands}
    return layer.compute(normalize, layer.per_row(units, INT32), given)


@rule_for(ops.QuantizedLstm)
@nested
def lower_quantized_lstm(plan: Plan[Any], op: ops.QuantizedLstm, /, **tensors: Tensor) -> None:
    layer, inputs = _begin(plan, op, tensors)
    hidden, cell = (tensors[slot].info for slot in ("last_hidden", "last_cell"))
    cell_bits, norm, bias = (
        -round(float(np.log2(scales(cell)))),
        tensors.get("norm"),
        tensors.get("bias"),
    )
    peeping = [gate for gate in op._gates if gate != "cell"]
    gate_scales = dict(zip(GATES, op.gate_scales if norm else [GATE_SCALE] * 4, strict=True))

    def multipliers(slot: str, scale: Any, gate: str, gates: Any = ()) -> Array | None:
        own = layer.gate(_row_scales(tensors[slot]), gate, gates) if slot in tensors else None
        if own is None:
            return None
        return fixed.packed_multipliers(own * float(scale) / gate_scales[gate]).reshape(own.shape)

    def gate_sum(x: Expr, h: Expr, of_x: Expr, of_h: Expr, bias: Any = None, **peep: Expr) -> Expr:
        total = saturated(saturated(rescaled(_plus_bias(x, bias), of_x)) + rescaled(h, of_h))
        if "weights" in peep:
            product = peep["weights"].to(INT32) * peep["cell"].to(INT32)
            total = saturated(total + rescaled(product, peep["of_cell"]))
        return total

    def next_cell(old: Expr, cell: Expr, **sums: Expr) -> Expr:
        gates = {name: fixed.logistic(z) for name, z in sums.items()}
        if op.coupled:
            gates[op.coupled] = fixed.ONE - gates[peeping[0]]
        kept = shifted(gates["forget"] * old.to(INT32), 15)
        added = shifted(gates["input"] * fixed.tanh(cell, 12), 30 - cell_bits)
        limit = _limit(op.cell_clip, scales(tensors["last_cell"].info), fixed.ONE)
        return saturated(clamp(kept + added, -limit, limit)).to(INT16)

    own_scale = op.hidden_scale or float(scales(hidden))
    own_zero = int(zero_points(hidden)) if op.hidden_zero_point is None else op.hidden_zero_point

    def next_hidden(z: Expr, cell: Expr) -> Expr:
        multiplier = setting(fixed.packed_multipliers(2.0**-30 / own_scale)[0], INT64)
        product = fixed.logistic(z) * fixed.tanh(cell.to(INT32), cell_bits)
        return clamp(rescaled(product, multiplier) + setting(own_zero, INT32), -128, 127).to(INT8)

    def projected(sums: Expr, gain: Expr, bias: Expr | None = None) -> Expr:
        codes = rescaled(_plus_bias(sums, bias), gain) + setting(zero_points(hidden), INT32)
        limit = _limit(op.projection_clip, scales(hidden), 127)
        return at_most(clamp(codes, -limit, limit), 127).to(INT8)

    with layer.steps() as step:
        recurrent = layer.sums(step.state("hidden"), tensors["recurrent"], INT32)

        def sums_of(gate: str, state: Tensor) -> Tensor:
            operands = {
                "x": layer.gate(step.of(inputs), gate),
                "h": layer.gate(recurrent, gate),
                "of_x": multipliers("weights", scales(tensors["src"].info), gate),
                "of_h": multipliers("recurrent", scales(hidden), gate),
                "bias": None if norm else layer.gate(bias, gate),
            }
            if weights := layer.gate(tensors.get("peepholes"), gate, peeping):
                of_cell = multipliers("peepholes", scales(cell), gate, peeping)
                operands |= {"weights": weights, "cell": state, "of_cell": of_cell}
            sums = layer.compute(gate_sum, layer.per_row(layer.units, INT32), operands)
            if norm is None:
                return sums
            steps = layer.gate(_row_scales(norm), gate)
            gains = fixed.packed_multipliers(steps / GATE_SCALE).reshape(steps.shape)
            limits = np.clip(10_000 * steps[..., :1], 1, 2**30).astype(INT64)
            weights = {"norm": layer.gate(norm, gate), "bias": layer.gate(bias, gate)}
            return _normalized(layer, sums, limits, gain=gains, **weights)

        old, new = step.state("cell"), step.state("cell", after=True)
        layer.compute(next_cell, new, {"old": old} | {x: sums_of(x, old) for x in op._gates[:-1]})
        operands = {"z": sums_of("output", new), "cell": new}
        result = step.state("hidden", after=True)
        if (projection := tensors.get("projection")) is None:
            layer.compute(next_hidden, result, operands)
        else:
            wide = temporary(TensorInfo(new.shape, INT8, QuantizationInfo(own_scale, own_zero)))
            sums = layer.sums(layer.compute(next_hidden, wide, operands), projection, INT32)
            shape, extra = (layer.directions, 1, layer.width), tensors.get("projection_bias")
            gains = fixed.packed_multipliers(
                _row_scales(projection) * own_scale / float(scales(hidden))
            )
            given: Operands = {
                "sums": sums,
                "gain": gains.reshape(shape),
                "bias": extra and extra.viewed(shape),
            }
            layer.compute(projected, result, given)


@rule_for(ops.BasicQuantizedLstm)
@nested
def lower_basic_lstm(plan: Plan[Any], op: ops.BasicQuantizedLstm, /, **tensors: Tensor) -> None:
    layer, inputs = _begin(plan, op, tensors)
    scale = float(scales(tensors["src"].info)) * float(scales(tensors["weights"].info))

    def gate_sum(x: Expr, h: Expr, bias: Expr | None = None) -> Expr:
        multiplier = setting(fixed.packed_multipliers(scale / GATE_SCALE)[0], INT64)
        return saturated(rescaled(_plus_bias(x + h, bias), multiplier))

    def next_cell(old: Expr, input: Expr, forget: Expr, cell: Expr) -> Expr:
        added = shifted(fixed.times(fixed.logistic(input), fixed.tanh(cell, 12)), 4)
        return saturated(added + fixed.times(fixed.logistic(forget), old.to(INT32))).to(INT16)

    def next_hidden(z: Expr, cell: Expr) -> Expr:
        product = fixed.times(fixed.logistic(z), fixed.tanh(saturated(cell.to(INT32) << 1), 12))
        return clamp(shifted(product, 8) + 128, 0, 255).to(UINT8)

    with layer.steps() as step:
        recurrent, bias = (
            layer.sums(step.state("hidden"), tensors["recurrent"], INT32),
            tensors.get("bias"),
        )
        operands = {
            "x": step.of(inputs),
            "h": recurrent,
            "bias": bias and bias.viewed((layer.directions, 1, recurrent.shape[2])),
        }
        sums = layer.compute(gate_sum, temporary(recurrent.info), operands)
        *gates, output = (layer.gate(sums, gate) for gate in GATES)
        cell = step.state("cell", after=True)
        layer.compute(
            next_cell, cell, dict(zip(GATES, gates, strict=False), old=step.state("cell"))
        )
        layer.compute(next_hidden, step.state("hidden", after=True), {"z": output, "cell": cell})
