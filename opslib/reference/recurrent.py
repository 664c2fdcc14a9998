"""The references of recurrent layers, one direction and one step at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import QuantizationInfo, TensorInfo, scales, zero_points
from opslib.ops.recurrent import GATE_SCALE, GATES, NORM_EPSILON, RealRecurrent, Recurrent
from . import _fixed_point as fixed
from ._values import Value, reference_for
from .elementwise import activate
from .products import dynamic_sums

# A cell takes one direction's slots, a step's input sums and the states, and gives the next states.
Cell = Callable[..., tuple[Array, ...]]


def _part(value: Value, number: int, count: int) -> Value:
    """One of ``count`` equal parts of the first axis."""
    stored, quantization = np.split(value.stored, count)[number], value.info.quantization
    if quantization is not None and quantization.axis is not None:
        steps, zeros = (
            np.split(np.array(x), count)[number]
            for x in (quantization.scale, quantization.zero_point)
        )
        quantization = QuantizationInfo(steps, zeros, 0)
    return Value(stored, TensorInfo.of(stored, quantization))


def _product(op: Recurrent, x: Array, weights: Value) -> Array:
    """Integer layers give exact sums, of an ``x`` that is less its zero point."""
    if not isinstance(op, RealRecurrent) or weights.info.quantization is None:
        return np.asarray(x @ weights.centered.T)
    per = "tensor" if op.quantize == "tensor" else "row"
    dynamic = ops.DynamicFullyConnected(per=per, symmetric=op.quantize == "symmetric_row")
    return dynamic_sums(dynamic, Value(x, TensorInfo.of(x)), weights)


def _run(op: Recurrent, cell: Cell, slots: dict[str, Any]) -> tuple[Array, ...]:
    given = {slot: x for slot, x in slots.items() if isinstance(x, Value)}
    length, batch, directions, _, width = op._sizes({slot: x.info for slot, x in given.items()})
    x = given.pop("src").centered
    x = x if op.time_major else x.swapaxes(0, 1)
    lengths = given.pop("lengths").stored.clip(0, length) if "lengths" in given else length
    steps, rows = np.arange(length)[:, None], np.arange(batch)
    outputs, lasts = np.zeros((length, batch, directions, width), x.dtype), []
    for n in range(directions):
        own = {slot: _part(value, n, directions) for slot, value in given.items()}
        is_reverse = n == 1 or op.direction == "reverse"
        times = np.where(is_reverse & (steps < lengths), lengths - 1 - steps, steps)
        states = tuple(
            own[name].centered[0] if name in own else np.zeros(slots[last].shape[1:], x.dtype)
            for name, last in op._slots.in_place
        )
        kept = states
        for step, sums in enumerate(_product(op, x[times, rows], own["weights"])):
            states, is_real = cell(own, sums, *states), np.reshape(step < lengths, (-1, 1))
            kept = tuple(np.where(is_real, new, old) for new, old in zip(states, kept, strict=True))
            outputs[times[step], rows, n] = np.where(is_real, states[0], 0)
        lasts.append(kept)
    dst = outputs.reshape(length, batch, directions * width)
    results = dst if op.time_major else dst.swapaxes(0, 1), *map(np.stack, zip(*lasts, strict=True))
    infos = (slots[slot] for slot in op._slots.outputs)
    return tuple(
        (y + zero_points(info)).astype(info.dtype) for y, info in zip(results, infos, strict=True)
    )


def _by_gate(gates: Any, rows: Array) -> dict[str, Array]:
    return dict(zip(gates, np.split(rows, len(gates), -1), strict=True))


def _vectors(own: dict[str, Value], slot: str, gates: Any) -> dict[str, Any]:
    return _by_gate(gates, own[slot].centered) if slot in own else {}


def _clipped(x: Array, limit: Any) -> Array:
    return np.asarray(np.clip(x, -limit, limit)) if limit else x


@reference_for(ops.Rnn)
def rnn(op: ops.Rnn, /, **slots: Any) -> tuple[Array, ...]:
    def cell(own: dict[str, Value], x: Array, h: Array) -> tuple[Array, ...]:
        total = x + _product(op, h, own["recurrent"]) + (own["bias"].real if "bias" in own else 0)
        return (activate(_clipped(total, op.clip), op.activation),)

    return _run(op, cell, slots)


@reference_for(ops.Gru)
def gru(op: ops.Gru, /, **slots: Any) -> tuple[Array, ...]:
    def cell(own: dict[str, Value], x: Array, h: Array) -> tuple[Array, ...]:
        def echoes(state: Array) -> list[Array]:
            bias = own["recurrent_bias"].real if "recurrent_bias" in own else 0
            return np.split(_product(op, state, own["recurrent"]) + bias, 3, -1)

        inputs = np.split(x + (own["bias"].real if "bias" in own else 0), 3, -1)
        reset, update = (
            activate(_clipped(inputs[n] + echoes(h)[n], op.clip), op.activations[0]) for n in (0, 1)
        )
        echo = reset * echoes(h)[2] if op.linear_before_reset else echoes(reset * h)[2]
        candidate = activate(_clipped(inputs[2] + echo, op.clip), op.activations[1])
        return ((1 - update) * candidate + update * h,)

    return _run(op, cell, slots)


def _opened(op: Any, gate: Callable[[str], Array], one: int) -> tuple[Array, Array]:
    """The input gate and the forget gate."""
    if op.coupled == "input":
        return one - gate("forget"), gate("forget")
    return gate("input"), one - gate("input") if op.coupled else gate("forget")


@reference_for(ops.Lstm)
def lstm(op: ops.Lstm, /, **slots: Any) -> tuple[Array, ...]:
    def cell(own: dict[str, Value], x: Array, h: Array, c: Array) -> tuple[Array, ...]:
        sums = _by_gate(op._gates, x + _product(op, h, own["recurrent"]))
        bias, norm = (_vectors(own, slot, op._gates) for slot in ("bias", "norm"))
        peepholes = _vectors(own, "peepholes", [name for name in op._gates if name != "cell"])

        def gate(name: str) -> Array:
            z = sums[name] + (peepholes[name] * c if name in peepholes else 0)
            if norm:
                z = z - z.mean(-1, keepdims=True)
                z = z / np.sqrt((z * z).mean(-1, keepdims=True) + NORM_EPSILON) * norm[name]
            return activate(
                _clipped(z + bias.get(name, 0), op.clip), op.activations[name == "cell"]
            )

        admitted, kept = _opened(op, gate, 1)
        c = _clipped(kept * c + admitted * gate("cell"), op.cell_clip)
        h = gate("output") * activate(c, op.activations[2])
        if "projection" in own:
            extra = own["projection_bias"].real if "projection_bias" in own else 0
            h = _clipped(_product(op, h, own["projection"]) + extra, op.projection_clip)
        return h, c

    return _run(op, cell, slots)


def _steps(value: Value) -> Array:
    return np.broadcast_to(scales(value.info).ravel(), len(value.stored)).astype(np.float64)


def _bias(own: dict[str, Value], slot: str = "bias") -> Any:
    return own[slot].stored.astype(np.int64).clip(-(2**30), 2**30) if slot in own else 0


def _integer_norm(z: Array, weights: Array, bias: Any, steps: Array) -> Array:
    units, total = z.shape[-1], z.sum(-1, keepdims=True)
    mean = np.sign(total) * (1024 * np.abs(total) // units)
    variance = ((z * z).sum(-1, keepdims=True) * (2**20 // units) - mean * mean) // 2**20
    variance = np.where(variance < 1, int(np.clip(10_000 * steps[0], 1, 2**30)), variance)
    exponent = np.minimum(3 - np.frexp(variance)[1] // 2, 0).astype(np.int64)
    mantissa = fixed.saturated(np.rint(2.0 ** (31 - exponent) / np.sqrt(variance)), 32)
    standard = fixed.scaled(1024 * z - mean, mantissa, exponent)
    shifted = fixed.saturated(fixed.divided(standard * weights + bias, 10), 32)
    return fixed.saturated(fixed.rescaled(shifted, steps / GATE_SCALE))


@reference_for(ops.QuantizedLstm)
def quantized_lstm(op: ops.QuantizedLstm, /, **slots: Any) -> tuple[Array, ...]:
    src, hidden, state = slots["src"].info, slots["last_hidden"], slots["last_cell"]
    zero, bits, gates = int(zero_points(hidden)), -round(float(np.log2(scales(state)))), op._gates
    own_scale = op.hidden_scale or float(scales(hidden))
    own_zero = zero if op.hidden_zero_point is None else op.hidden_zero_point
    peeping = [name for name in gates if name != "cell"]

    def limit(clip: float | None, info: TensorInfo) -> int:
        return min(int(np.float32(clip or 0) / scales(info)), np.iinfo(info.dtype).max)

    def cell(own: dict[str, Value], x: Array, h: Array, c: Array) -> tuple[Array, ...]:
        def gate(name: str) -> Array:
            unit = op.gate_scales[GATES.index(name)] if "norm" in own else GATE_SCALE

            def term(sums: Array, slot: str, info: TensorInfo, among: Any = gates) -> Array:
                steps = _by_gate(among, _steps(own[slot]))[name]
                return fixed.rescaled(
                    _by_gate(among, sums)[name], steps * float(scales(info)) / unit
                )

            z = fixed.saturated(term(x + (0 if "norm" in own else _bias(own)), "weights", src))
            z = fixed.saturated(z + term(_product(op, h, own["recurrent"]), "recurrent", hidden))
            if "peepholes" in own and name != "cell":
                products = own["peepholes"].centered * np.tile(c, len(peeping))
                z = fixed.saturated(z + term(products, "peepholes", state, peeping))
            if "norm" in own:
                weights, steps = (
                    _by_gate(gates, y)[name] for y in (own["norm"].centered, _steps(own["norm"]))
                )
                z = _integer_norm(z, weights, _vectors(own, "bias", gates).get(name, 0), steps)
            return fixed.tanh(z, 12) if name == "cell" else fixed.logistic(z)

        admitted, kept = _opened(op, gate, 2**15 - 1)
        c = fixed.divided(kept * c, 15) + fixed.divided(admitted * gate("cell"), 30 - bits)
        c = _clipped(fixed.saturated(c), limit(op.cell_clip, state))
        h = fixed.rescaled(gate("output") * fixed.tanh(c, bits), 2.0**-30 / own_scale)
        h = fixed.saturated(h + own_zero, 8)
        if "projection" in own:
            sums = _product(op, h - own_zero, own["projection"]) + _bias(own, "projection_bias")
            h = fixed.rescaled(sums, _steps(own["projection"]) * own_scale / float(scales(hidden)))
            h = _clipped(fixed.saturated(h + zero, 8), limit(op.projection_clip, hidden))
        return h - zero, c

    return _run(op, cell, slots)


@reference_for(ops.BasicQuantizedLstm)
def basic_lstm(op: ops.BasicQuantizedLstm, /, **slots: Any) -> tuple[Array, ...]:
    scale = float(scales(slots["src"].info)) * float(scales(slots["weights"].info))

    def cell(own: dict[str, Value], x: Array, h: Array, c: Array) -> tuple[Array, ...]:
        sums = x + _product(op, h, own["recurrent"]) + _bias(own)
        z = _by_gate(GATES, fixed.saturated(fixed.rescaled(sums, scale / GATE_SCALE)))
        added = fixed.times(fixed.logistic(z["input"]), fixed.tanh(z["cell"], 12))
        c = fixed.saturated(fixed.divided(added, 4) + fixed.times(fixed.logistic(z["forget"]), c))
        h = fixed.times(fixed.logistic(z["output"]), fixed.tanh(fixed.saturated(2 * c), 12))
        return fixed.saturated(fixed.divided(h, 8), 8), c

    return _run(op, cell, slots)
