"""ONNX's recurrent layers, and ONNX Runtime's with 8-bit weights."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.tensor_info import BYTES, FLOAT32, QuantizationInfo
from .._ir import forms
from .._ir.forms import permute, reshape
from .._ir.values import Value, apply, apply_all
from .._source import supported
from ._call import Call, Converter, counted
from ._schemas import Input, Schema, standard_schema

_DIRECTIONS = {"forward": "forward", "reverse": "reverse", "bidirectional": "both"}
# Each activation is made from its parameters, which have these defaults.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "affine": (lambda a, b: ops.Activation("linear", alpha=a, beta=b), (1, 0)),
    "elu": (lambda a: ops.Activation("elu", alpha=a), (1,)),
    "hardsigmoid": (lambda a, b: ops.Activation("hard_sigmoid", alpha=a, beta=b), (0.2, 0.5)),
    "leakyrelu": (lambda a: ops.Activation("leaky_relu", alpha=a), (0.01,)),
    "relu": (lambda: "relu", ()),
    "scaledtanh": (lambda a, b: ops.Activation("tanh", alpha=a, beta=b), (1, 1)),
    "sigmoid": (lambda: "logistic", ()),
    "softplus": (lambda: "softplus", ()),
    "softsign": (lambda: lambda x: x / (1 + abs(x)), ()),
    "tanh": (lambda: "tanh", ()),
    "thresholdedrelu": (lambda a: lambda x: np.where(x > a, x, 0), (1,)),
}


def _activations(call: Call, defaults: Sequence[str], directions: int) -> list[list[Any]]:
    """Those of each direction. Only an activation that takes an alpha or a beta uses one up."""
    given = (
        call.get("activations") if "activations" in call.attributes else [*defaults] * directions
    )
    numbers, made = [iter(call.get(f"activation_{name}", [])) for name in ("alpha", "beta")], []
    for text in counted(
        "activations", given[: len(defaults) * directions], len(defaults) * directions
    ):
        name = (text.decode(errors="replace") if isinstance(text, bytes) else text).lower()
        supported("the activation", name, _ACTIVATIONS)
        make, usual = _ACTIVATIONS[name]
        made.append(make(*map(next, numbers, usual)))
    return [made[n : n + len(defaults)] for n in range(0, len(made), len(defaults))]


def _rows(x: Value, gates: int, order: Sequence[int]) -> Value:
    """From (directions, gates * units, ...) to the rows that opslib takes."""
    parts = forms.split(x, gates, 1)
    picked = forms.concat([parts[n] for n in order], 1)
    return reshape(picked, (x.shape[0] * picked.shape[1], *x.shape[2:]))


def _quantized_rows(call: Call, position: int, own: slice, order: Sequence[int]) -> Value:
    codes = permute(forms.sliced(call.ranked(position, 3, 3), {0: own}), (0, 2, 1))
    given = (call.ranked(2 * position + n, 1, 2) for n in (6, 7))
    columns = (forms.sliced(reshape(x, (call[position].shape[0], -1)), {0: own}) for x in given)
    steps, zeros = (
        _rows(apply(ops.BroadcastTo(codes.shape[:2]), x), 4, order).data for x in columns
    )
    rows = _rows(codes, 4, order)
    if len(set(zeros.tolist())) == 1:
        return forms.quantized_as(rows, QuantizationInfo(steps, zeros, 0))
    # The integer kernels take only one zero point, so these weights are multiplied as floats.
    return (forms.cast(rows, FLOAT32) - zeros[:, None]) * steps[:, None]


def _layer(kind: str, call: Call, *, is_quantized: bool = False) -> list[Value]:
    direction, is_batch_first = (
        _DIRECTIONS[call.choice("direction", [*_DIRECTIONS])],
        call.flag("layout"),
    )
    count, gates = 1 + (direction == "both"), {"RNN": 1, "GRU": 3, "LSTM": 4}[kind]
    units = call.ranked(2, 3, 3).shape[1 if is_quantized else 2]
    supported("hidden_size", call.get("hidden_size", units), [units])
    supported("the number of directions", call.ranked(1, 3, 3).shape[0], [count])
    is_coupled = kind == "LSTM" and call.flag("input_forget")
    order = {"RNN": (0,), "GRU": (1, 0, 2), "LSTM": (0, 3, 1) if is_coupled else (0, 2, 3, 1)}[kind]
    usual = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}[kind]

    def run(direction: str, own: slice, activations: list[Any]) -> list[Value]:
        def given(position: int, rank: int) -> Value | None:
            return call.optional(position) and forms.sliced(
                call.ranked(position, rank, rank), {0: own}
            )

        def state(position: int) -> Value | None:
            x = call.optional(position) and call.ranked(position, 3, 3)
            return x and forms.sliced(permute(x, (1, 0, 2)) if is_batch_first else x, {0: own})

        settings = {
            "direction": direction,
            "time_major": not is_batch_first,
            "clip": call.get("clip"),
        }
        slots = {"src": call[0], "lengths": call.optional(4), "hidden": state(5)}
        for slot, position in ("weights", 1), ("recurrent", 2):
            matrix = forms.sliced(call[position], {0: own})
            slots[slot] = (
                _quantized_rows(call, position, own, order)
                if is_quantized
                else _rows(matrix, gates, order)
            )
        if biases := given(3, 2):
            first, second = (_rows(x, gates, order) for x in forms.split(biases, 2, 1))
            slots |= (
                {"bias": first, "recurrent_bias": second}
                if kind == "GRU"
                else {"bias": first + second}
            )
        if kind == "RNN":
            return apply_all(ops.Rnn(activations[0], **settings), **slots)
        if kind == "GRU":
            is_linear = bool(call.get("linear_before_reset"))
            return apply_all(
                ops.Gru(activations=activations, linear_before_reset=is_linear, **settings), **slots
            )
        peepholes = given(7, 2)
        slots |= {
            "cell": state(6),
            "peepholes": peepholes and _rows(peepholes, 3, (0, 1) if is_coupled else (0, 2, 1)),
        }
        settings |= {"coupled": "forget" if is_coupled else None, "quantize": "tensor"}
        return apply_all(ops.Lstm(activations=activations, **settings), **slots)

    activations = _activations(call, usual, count)
    if activations[0] == activations[-1]:
        results = run(direction, slice(None), activations[0])
    else:
        ways = map(run, ("forward", "reverse"), (slice(1), slice(1, 2)), activations)
        results = [forms.concat(x, 0 if n else 2) for n, x in enumerate(zip(*ways, strict=True))]
    outputs, *states = results
    if (lengths := call.optional(4)) and any(map(call.optional, range(5, 6 + (kind == "LSTM")))):
        # ONNX leaves the last state of an empty sequence open, and ONNX Runtime gives zeros.
        has_steps = reshape(forms.compare("greater", lengths, 0), (-1, 1))
        states = [forms.select(has_steps, x, 0) for x in states]
    outputs = reshape(outputs, (*outputs.shape[:2], count, units))
    if is_batch_first:
        return [outputs, *(permute(x, (1, 0, 2)) for x in states)]
    return [permute(outputs, (0, 2, 1, 3)), *states]


def _quantized_schema() -> Schema:
    standard = standard_schema("LSTM", 7)
    inputs = [
        x._replace(variable=x.name, dtypes=BYTES) if x.name in ("W", "R") else x
        for x in standard.inputs
    ]
    for name in "WR":
        inputs += Input(f"{name}_scale", "T", [FLOAT32]), Input(f"{name}_zero_point", name, BYTES)
    return Schema(inputs, standard.attributes)


CONTRIB: dict[str, tuple[Converter, Schema]] = {
    "DynamicQuantizeLSTM": (partial(_layer, "LSTM", is_quantized=True), _quantized_schema())
}

CONVERTERS: dict[str, Converter] = {name: partial(_layer, name) for name in ("GRU", "LSTM", "RNN")}
