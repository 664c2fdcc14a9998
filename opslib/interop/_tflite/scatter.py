"""TFLite's SCATTER_ND."""

from opslib import ops
from .._ir import forms
from .._ir.scatters import scattered
from .._ir.values import Value, constant
from .call import Call, Converter


def _scatter(call: Call) -> Value:
    updates = forms.quantized_as(call[1], None)
    zeros = forms.filled(call.integers(2), constant(0, updates.dtype))
    return scattered(
        ops.ScatterNd(reduction="add", out_of_range="error"), zeros, call.indices(0), updates
    )


CONVERTERS: dict[str, Converter] = {"SCATTER_ND": _scatter}
