"""TFLite's recurrent layers, which keep their states in variable tensors."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.tensor_info import QuantizationInfo, kind_of
from .._ir import forms
from .._ir.blocks import dynamic_layer
from .._ir.forms import quantized_as, reshape
from .._ir.values import Value, apply, apply_all
from .._source import supported
from .call import Call, Converter
from .quantization import per_tensor, real_weights, signed_weights


def _activation(call: Call) -> Any:
    return call.choice("fused_activation_function", (None, "relu", "relu1", "relu6", "tanh"))


def _range(call: Call) -> Any:
    return "row" if call.options["asymmetric_quantize_inputs"] else "symmetric_row"


def _rows(call: Call, positions: Sequence[int]) -> Value | None:
    """The gates' tensors one after another, each with its own scale."""
    parts = [x for x in map(call.optional, positions) if x is not None and x.info.size]
    if not parts or not parts[0].info.quantization:
        return forms.concat(parts, 0) if parts else None
    parts = [signed_weights(x) for x in parts]
    steps = [np.full(x.shape[:1], per_tensor(x.info.quantization, "a weight")[0]) for x in parts]
    rows = forms.concat([quantized_as(x, None) for x in parts], 0)
    return quantized_as(rows, QuantizationInfo(np.concatenate(steps), 0, 0))


def _with_auxiliary(
    call: Call, x: Value, weights: Value | None, extra: Value | None, position: int
) -> dict[str, Value | None]:
    """An auxiliary input with weights of its own is joined to the input."""
    if extra is None or weights is None:
        return {"src": x, "weights": weights}
    matrices = [real_weights(y) if y.info.quantization else y for y in (weights, extra)]
    return {"src": forms.concat([x, call[position]], 2), "weights": forms.concat(matrices, 1)}


def _run(call: Call, op: Any, states: Sequence[int], **slots: Any) -> Value:
    batch = slots["src"].shape[op.time_major]
    slots |= {
        slot: reshape(call[n], (1, batch, -1))
        for slot, n in zip(("hidden", "cell"), states, strict=False)
    }
    outputs, *lasts = apply_all(op, **slots)
    for position, last in zip(states, lasts, strict=True):
        call.update(position, last)
    return outputs


def _rnn(call: Call, x: Value, first: int, extra: int | None = None, **order: Any) -> Value:
    op = ops.Rnn(_activation(call), quantize=_range(call), **order)
    slots = _with_auxiliary(call, x, _rows(call, [first]), _rows(call, [extra] if extra else []), 9)
    return _run(
        call, op, [first + 3], recurrent=_rows(call, [first + 1]), bias=call[first + 2], **slots
    )


def _lstm(
    call: Call, x: Value, first: int, state: int, extra: int | None = None, **order: Any
) -> Value:
    def rows(offset: int, count: int = 4) -> Value | None:
        return _rows(call, range(first + offset, first + offset + count))

    slots = _with_auxiliary(
        call, x, rows(0), _rows(call, range(extra, extra + 4) if extra else ()), 39
    )
    slots |= {
        "recurrent": rows(4),
        "peepholes": rows(8, 3),
        "bias": rows(11),
        "projection": rows(15, 1),
    }
    slots |= {"projection_bias": rows(16, 1), "norm": None if extra else rows(19)}
    order |= {
        "coupled": None if rows(0, 1) else "input",
        "cell_clip": call.options["cell_clip"] or None,
        "projection_clip": call.options["proj_clip"] or None,
    }
    activation, quantize = _activation(call), _range(call)
    if kind_of(x.dtype) == "f":
        vectors = {slot: slots[slot] for slot in ("peepholes", "norm")}
        slots |= {slot: real_weights(y) for slot, y in vectors.items() if y and y.info.quantization}
        op = ops.Lstm(activations=("logistic", activation, activation), quantize=quantize, **order)
        return _run(call, op, [state, state + 1], **slots)
    supported("the type of the input", x.dtype.name, ["int8"])
    supported("the number of intermediate tensors", len(call.intermediates), [5])
    supported("the activation of an integer LSTM", activation, ["tanh"])
    if slots["norm"]:
        gates = call.intermediates[bool(order["coupled"]) : 4]
        order["gate_scales"] = [1, *(per_tensor(y.scaling, "a gate")[0] for y in gates)][-4:]
    scale, zero_point = per_tensor(call.intermediates[4].scaling, "the hidden state")
    quantized = ops.QuantizedLstm(hidden_scale=scale, hidden_zero_point=zero_point, **order)
    return _run(call, quantized, [state, state + 1], **slots)


def _one_step(layer: Any, positions: Sequence[int], call: Call) -> Value:
    return forms.squeeze(layer(call, forms.unsqueeze(call.ranked(0, 2), [0]), *positions), [0])


def _one_way(layer: Any, positions: Sequence[int], call: Call) -> Any:
    return layer(call, call.ranked(0, 3), *positions, time_major=call.options["time_major"])


def _both_ways(
    layer: Any, auxiliary: int, ways: Sequence[Sequence[int]], call: Call
) -> list[Value]:
    """An auxiliary input without weights is the input of the backward direction."""
    x, other = call.ranked(0, 3), call.optional(auxiliary)
    replaces = other is not None and other.info.size and not _rows(call, [ways[0][-1] + 1])
    results = [
        layer(call, y, *positions, direction=direction, time_major=call.options["time_major"])
        for y, positions, direction in zip(
            (x, other if replaces else x), ways, ("forward", "reverse"), strict=True
        )
    ]
    return [forms.concat(results, 2)] if call.options["merge_outputs"] else results


def _svdf(call: Call) -> Value:
    x, features, times, rank = call.ranked(0, 2), call[1], call.ranked(2, 2), call.options["rank"]
    supported("the type of the input", x.dtype.name, ["float32"])
    supported("the rank", rank, range(1, 2**31))
    symmetric = _range(call) != "row"
    if features.info.quantization:
        newest, times = (
            dynamic_layer(x, signed_weights(features), symmetric=symmetric),
            real_weights(times),
        )
    else:
        newest = apply(ops.FullyConnected(), x, weights=features)
    older = forms.sliced(reshape(call[4], (x.shape[0], *times.shape)), {2: slice(1, None)})
    call.update(4, memory := forms.concat([older, forms.unsqueeze(newest, [2])], 2))
    sums = apply(
        ops.Reduce("sum", axes=2), reshape(memory * times, (x.shape[0], -1, rank * times.shape[1]))
    )
    return forms.activate(_activation(call), sums + bias if (bias := call.optional(3)) else sums)


CONVERTERS: dict[str, Converter] = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": partial(_both_ways, _lstm, 39, [(1, 35, 40), (18, 37, 44)]),
    "BIDIRECTIONAL_SEQUENCE_RNN": partial(_both_ways, _rnn, 9, [(1, 10), (5, 11)]),
    "LSTM": partial(_one_step, _lstm, (1, 18)),
    "RNN": partial(_one_step, _rnn, (1,)),
    "SVDF": _svdf,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": partial(_one_way, _lstm, (1, 18)),
    "UNIDIRECTIONAL_SEQUENCE_RNN": partial(_one_way, _rnn, (1,)),
}
