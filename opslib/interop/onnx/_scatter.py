"""ONNX's scatters, and Col2Im."""

import math
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arrays import ceil_div
from opslib._errors import ModelError
from .._ir import forms
from .._ir.scatters import scattered
from .._ir.values import Value, apply, constant
from ._call import Call, Converter, counted


def _settings(call: Call) -> dict[str, Any]:
    return {
        "reduction": call.choice("reduction", ("none", "add", "mul", "min", "max")),
        "out_of_range": "error",
    }


def _elements(call: Call) -> Value:
    op = ops.ScatterElements(call.get("axis"), **_settings(call))
    return apply(op, call[0], indices=call[1], updates=call[2])


def _columns_to_image(call: Call) -> Value:
    x, sizes = call.ranked(0, 3, 3), call.setting(1)
    rank, taps = len(sizes), counted("block_shape", call.setting(2), len(sizes))
    pads = counted("pads", call.get("pads", [0] * 2 * rank), 2 * rank)
    steps, gaps = (
        counted(name, call.get(name, [1] * rank), rank) for name in ("strides", "dilations")
    )
    if (
        min((*sizes, *taps, *steps, *gaps), default=0) < 1
        or min(pads) < 0
        or x.shape[1] % math.prod(taps)
    ):
        raise ModelError(f"blocks of {taps} do not fit the shapes {x.shape} and {sizes}")
    counts = [
        max(ceil_div(sizes[n] + sum(pads[n::rank]) - gaps[n] * (taps[n] - 1), steps[n]), 0)
        for n in range(rank)
    ]
    counted("the last axis", range(x.shape[2]), math.prod(counts))
    places = np.indices((*taps, *counts)).reshape(2, rank, -1)
    cells = places[0].T * gaps + places[1].T * steps - pads[:rank]
    # A cell in the padding gets an index that is out of range, and so is skipped.
    targets = np.ravel_multi_index(tuple(cells.T), sizes, mode="clip")
    targets[((cells < 0) | (cells >= sizes)).any(1)] = math.prod(sizes)
    channels = x.shape[1] // math.prod(taps)
    updates = forms.permute(forms.reshape(x, (x.shape[0] * channels, len(targets))), (1, 0))
    zeros = forms.filled((math.prod(sizes), updates.shape[1]), constant(0, x.dtype))
    sums = apply(
        ops.ScatterNd(reduction="add"), zeros, indices=constant(targets[:, None]), updates=updates
    )
    return forms.reshape(forms.permute(sums, (1, 0)), (x.shape[0], channels, *sizes))


CONVERTERS: dict[str, Converter] = {
    "Col2Im": _columns_to_image,
    "Scatter": _elements,
    "ScatterElements": _elements,
    "ScatterND": lambda call: scattered(ops.ScatterNd(**_settings(call)), *call.operands),
}
