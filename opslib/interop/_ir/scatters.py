"""Scatters whose indices are known, as exporters write an assignment to a slice."""

import math

import numpy as np

from opslib import ops
from opslib._core.sizes import varies
from opslib._errors import ModelError
from . import forms
from .values import Value, apply, constant


def scattered(op: ops.ScatterNd, src: Value, indices: Value, updates: Value) -> Value:
    result = apply(op, src, indices=indices, updates=updates)
    if not indices.is_constant or varies(src.shape) or not updates.info.size:
        return result
    sizes = np.array(src.shape[: indices.shape[-1]])
    places = indices.data.reshape(-1, len(sizes))
    if ((places < -sizes) | (places >= sizes)).any():
        raise ModelError(f"an index is out of range for the shape {src.shape}")
    rows = np.ravel_multi_index(tuple((places % sizes).T), tuple(sizes))
    # Neighbouring rows that move together become one longer row.
    (breaks,) = np.nonzero(np.diff(rows, prepend=-2) != 1)
    run = int(np.gcd.reduce([*breaks, *rows[breaks], len(rows), math.prod(sizes)]))
    table, new = (
        forms.reshape(x, (-1, run * math.prod(src.shape[len(sizes) :]))) for x in (src, updates)
    )
    starts = rows[::run] // run
    if op.reduction == "none" and len(breaks) == 1:
        parts = (
            forms.sliced(table, {0: slice(starts[0])}),
            new,
            forms.sliced(table, {0: slice(starts[-1] + 1, None)}),
        )
        return forms.reshape(forms.concat([x for x in parts if x.info.size], 0), src.shape)
    unchecked = ops.ScatterNd(reduction=op.reduction)
    return forms.reshape(
        apply(unchecked, table, indices=constant(starts[:, None]), updates=new), src.shape
    )
