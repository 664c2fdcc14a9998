"""ONNX's gathers, OneHot and TopK."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.sizes import smallest, varies
from opslib._core.tensor_info import INT64
from opslib._errors import ModelError
from opslib.ops.indexing import Indexing
from .._ir import forms
from .._ir.forms import cast, reshape
from .._ir.values import Value, apply, apply_all
from ._call import Call, Converter


def _one_hot(call: Call) -> Value:
    if not 1 <= call.number(1) < 2**31:
        raise ModelError(f"the depth must be from 1 to 2**31 - 1, got {call.number(1)}")
    indices, depth = forms.cast(call[0], INT64), call.number(1)
    depth = math.trunc(depth) if isinstance(depth, float) else depth
    off, on = (reshape(value, ()) for value in forms.split(call[2], 2, 0))
    wrapped = forms.select(forms.compare("less", indices, 0), indices + depth, indices)
    return forms.one_hot(wrapped, depth, on, off, call.get("axis", -1))


def gathered(op: Indexing, src: Value, indices: Value, allows_negative: bool) -> Value:
    """Gathers, refusing indices out of range. Constant ones are checked now, not on each run."""
    checked = replace(op, out_of_range="error", allow_negative=allows_negative)
    result = apply(checked, src, indices=indices)
    if not indices.is_constant:
        return result
    if isinstance(op, ops.GatherNd):
        extents = src.shape[op.batch_dims :][: indices.shape[-1]]
    else:
        extents = (src.shape[op.axis],)  # type: ignore[attr-defined]
    given, sizes = indices.data, np.array([*map(smallest, extents)]).squeeze()
    if (outside := given[(given >= sizes) | (given < -sizes * allows_negative)]).size:
        if varies(extents):
            return result
        raise ModelError(f"the index {outside[0]} is out of range for the size {sizes}")
    return apply(op, src, indices=indices)


def _gather(kind: Any, attribute: str, call: Call) -> Value:
    return gathered(kind(call.get(attribute, 0)), call[0], call[1], call.allows_negative)


def _top_k(call: Call) -> list[Value]:
    # sorted=0 allows any order, so sorted results are right for it too.
    call.ignore("sorted")
    op = ops.TopK(call.number(1, "k"), axis=call.get("axis", -1), largest=call.get("largest", 1))
    values, indices = apply_all(op, src=call[0])
    return [values, cast(indices, INT64)]


CONVERTERS: dict[str, Converter] = {
    "Gather": partial(_gather, ops.Gather, "axis"),
    "GatherElements": partial(_gather, ops.GatherElements, "axis"),
    "GatherND": partial(_gather, ops.GatherNd, "batch_dims"),
    "OneHot": _one_hot,
    "TopK": _top_k,
}
