"""Runs the NNAPI cases of recurrent layers."""

from functools import partial

import numpy as np

from opslib import QuantizationInfo, TensorInfo, ops
from .nnapi import Call
from .operands import array_of, info_of

GATES = "input", "forget", "cell", "output"
ACTIVATIONS = {0: None, 1: "relu", 3: "relu6", 4: "tanh", 6: "logistic"}
RNN_NAMES = {
    "weights": ["weights"],
    "recurrent": ["recurrent_weights"],
    "bias": ["bias"],
    "aux": ["aux_weights"],
}
LSTM_NAMES = {
    "weights": [f"input_to_{gate}" for gate in GATES],
    "recurrent": [f"recurrent_to_{gate}" for gate in GATES],
    "peepholes": [f"cell_to_{gate}" for gate in GATES],
    "aux": [f"aux_to_{gate}" for gate in GATES],
    "bias": [f"{gate}_bias" for gate in GATES],
    "norm": [f"{gate}_norm" for gate in GATES],
    "projection": ["projection"],
    "projection_bias": ["projection_bias"],
}


def _stacked(call, names, way=""):
    """The arrays and infos of the slots whose operands are given."""
    slots = {}
    for slot, own in names.items():
        if parts := [
            call.operands[way + x]
            for x in own
            if way + x in call.operands and call.operands[way + x]["values"]
        ]:
            rows, quantization = (
                np.concatenate([*map(array_of, parts)]),
                info_of(parts[0]).quantization,
            )
            if len({x["scale"] for x in parts}) > 1:
                quantization = QuantizationInfo(
                    [x["scale"] for x in parts for _ in range(x["shape"][0])], 0, 0
                )
            slots[slot] = rows, TensorInfo.of(rows, quantization)
    return slots


def _run(call, op, slots):
    kernel = call.backend.configure(op, **{slot: info for slot, (_, info) in slots.items()})
    return kernel(**{slot: array for slot, (array, _) in slots.items()})


def _direction(call, make, way=""):
    """The outputs by NNAPI's names."""
    is_rnn = f"{way}weights" in call.operands
    slots = _stacked(call, RNN_NAMES if is_rnn else LSTM_NAMES, way)
    states = (
        {"hidden": "hidden_state"} if is_rnn else {"hidden": "output_state", "cell": "cell_state"}
    )
    slots |= {slot: call.tensor(way + name, lambda x: x[None]) for slot, name in states.items()}
    is_step, other = len(call.operands["input"]["shape"]) == 2, call.get("aux_input")
    slots["src"] = call.tensor("input", lambda x: x[None] if is_step else x)
    if aux := slots.pop("aux", None):
        for slot, extra in ("src", call.tensor("aux_input")), ("weights", aux):
            slots[slot] = (
                (joined := np.concatenate([slots[slot][0], extra[0]], -1)),
                TensorInfo.of(joined),
            )
    elif other and way == "bw_":
        slots["src"] = call.tensor("aux_input")
    order = {
        "direction": "reverse" if way == "bw_" else "forward",
        "time_major": call.get("time_major", True),
    }
    outputs, *lasts = _run(call, make(call, slots, way, **order), slots)
    named = {way + name: x[0] for name, x in zip(states.values(), lasts, strict=True)}
    return named | {f"{way}output": outputs[0] if is_step else outputs}


def _rnn(call, slots, way, **order):
    return ops.Rnn(ACTIVATIONS[call["activation"]], **order)


def _cell(call, way):
    clips = {name: call[name] or None for name in ("cell_clip", "projection_clip")}
    return clips | {"coupled": None if call.get(f"{way}input_to_input") else "input"}


def _lstm(call, slots, way, **order):
    activation = ACTIVATIONS[call["activation"]]
    return ops.Lstm(activations=("logistic", activation, activation), **_cell(call, way), **order)


def _quantized_lstm(call, slots, way, **order):
    hidden = {name: call[name] for name in ("hidden_scale", "hidden_zero_point")}
    return ops.QuantizedLstm(
        gate_scales=[call[f"{gate}_scale"] or 1 for gate in GATES], **hidden, **_cell(call, way)
    )


def _basic_lstm(call, slots, way, **order):
    # NNAPI joins the matrices in one order, and the vectors that they multiply in the other.
    (weights, info), (recurrent, _) = slots["weights"], slots["recurrent"]
    parts = np.hsplit(np.hstack([recurrent, weights]), [weights.shape[1]])
    for slot, part in zip(("weights", "recurrent"), parts, strict=True):
        slots[slot] = part.copy(), TensorInfo.of(part, info.quantization)
    return ops.BasicQuantizedLstm()


def _both_directions(make, call):
    results = _direction(call, make, "fw_") | _direction(call, make, "bw_")
    return results | {"output": np.concatenate([results["fw_output"], results["bw_output"]], -1)}


def _svdf(call):
    (batch, _), (filters, memory) = (call.operands[x]["shape"] for x in ("input", "time_weights"))
    b = ops.GraphBuilder()
    newest = b.add(ops.FullyConnected(), src="input", weights="feature_weights")
    older = b.add(
        ops.Slice(np.s_[:, :, :-1]), src=b.add(ops.Reshape((batch, filters, memory)), src="state")
    )
    window = b.add(
        ops.Concat(2), src0=older, src1=b.add(ops.Reshape((batch, filters, 1)), src=newest)
    )
    terms = b.add(
        ops.Reshape((batch, -1, call["rank"] * memory)),
        src=b.add(ops.Binary("mul"), lhs=window, rhs="time_weights"),
    )
    sums = b.add(ops.Reduce("sum", axes=2), src=terms)
    sums = b.add(ops.Binary("add"), lhs=sums, rhs="bias") if call.get("bias") else sums
    moved = b.add(
        ops.Pad([(0, 0), (0, 0), (0, 1)]), src=b.add(ops.Slice(np.s_[:, :, 1:]), src=window)
    )
    graph = b.build(
        moved=b.add(ops.Flatten(), src=moved),
        output=b.add(ops.Activation(ACTIVATIONS[call["activation"]]), src=sums),
    )
    names = "input", "feature_weights", "time_weights", "state", *["bias"] * bool(call.get("bias"))
    return dict(
        zip(("state", "output"), _run(call, graph, {x: call.tensor(x) for x in names}), strict=True)
    )


def _in_order(run, backend, case):
    results = run(Call(backend, case))
    return [results.get(x["name"]) for x in case["outputs"]]


OPERATIONS = {
    **{
        f"{prefix}RNN": partial(_direction, make=_rnn)
        for prefix in ("", "UNIDIRECTIONAL_SEQUENCE_")
    },
    **{
        f"{prefix}LSTM": partial(_direction, make=_lstm)
        for prefix in ("", "UNIDIRECTIONAL_SEQUENCE_")
    },
    "BIDIRECTIONAL_SEQUENCE_LSTM": partial(_both_directions, _lstm),
    "BIDIRECTIONAL_SEQUENCE_RNN": partial(_both_directions, _rnn),
    "QUANTIZED_16BIT_LSTM": partial(_direction, make=_basic_lstm),
    "QUANTIZED_LSTM": partial(_direction, make=_quantized_lstm),
    "SVDF": _svdf,
}

NNAPI = {name: partial(_in_order, run) for name, run in OPERATIONS.items()}
