"""Stacks of recurrent layers, as `whole_layers` keeps them."""

from typing import Any

from opslib import ops
from ..._ir import forms
from ..._ir.values import Value, apply_all
from ..arguments import Arguments, Converter


def _recurrent(args: Arguments) -> list[Value]:
    x, kind, directions = args.input, args.kind, 1 + args.bidirectional
    options: dict[str, Any] = {"direction": "both" if args.bidirectional else "forward"}
    options["time_major"] = not args.batch_first
    if kind.startswith("rnn_"):
        op: ops.Operator = ops.Rnn(kind.removeprefix("rnn_"), **options)
    else:
        op = ops.Lstm(**options) if kind == "lstm" else ops.Gru(**options)
    names = "weights", "recurrent", *("bias", "recurrent_bias") * args.has_biases, "projection"
    each, lasts = len(args.weights) // args.layers, []
    for layer in range(args.layers):
        own, count = args.weights[layer * each : (layer + 1) * each], each // directions
        slots = {name: _joined(own[n::count]) for n, name in enumerate(names[:count])}
        if kind != "gru" and args.has_biases:
            slots["bias"] += slots.pop("recurrent_bias")
        rows = {0: slice(layer * directions, (layer + 1) * directions)}
        slots |= zip(("hidden", "cell"), (forms.sliced(y, rows) for y in args.states), strict=False)
        x, *states = apply_all(op, src=x, **slots)
        lasts.append(states)
    return [x, *(_joined([*states]) for states in zip(*lasts, strict=True))]


def _joined(parts: list[Value]) -> Value:
    return parts[0] if len(parts) == 1 else forms.concat(parts, 0)


CONVERTERS: dict[str, Converter] = {"opslib.recurrent": _recurrent}
