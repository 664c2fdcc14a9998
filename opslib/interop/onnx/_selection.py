"""ONNX's operators whose data decides the size of their results."""

from opslib import ops
from opslib._core.tensor_info import INT64
from .._ir import forms
from .._ir.forms import reshape
from .._ir.values import Value, apply, apply_all, constant
from ._call import Call, Converter


def _positions(flags: Value) -> Value:
    return forms.squeeze(forms.nonzero(flags), [0])


def _along_axis(call: Call) -> tuple[Value, int]:
    """Without an axis, the input is flattened."""
    x, axis = call[0], call.get("axis")
    return (reshape(x, (x.info.size,)), 0) if axis is None else (x, forms.axis_in(axis, x.ndim))


def _compress(call: Call) -> Value:
    x, axis = _along_axis(call)
    flags = forms.sliced(call.ranked(1, 1, 1), {0: slice(x.shape[axis])})
    return apply(ops.Gather(axis), x, indices=_positions(flags))


def _suppression(call: Call) -> Value:
    def setting(position: int) -> float | None:
        return reshape(x, ()).data.item() if (x := call.optional(position)) else None

    op = ops.NonMaxSuppression(
        min(max(int(setting(2) or 0), 0), 2**31 - 1),
        iou_threshold=setting(3) or 0,
        score_threshold=setting(4),
        centered=call.flag("center_point_box"),
    )
    selected, count = apply_all(op, boxes=call[0], scores=call[1])
    return forms.leading(selected, count.size(selected.shape[0]))


def _unique(call: Call) -> list[Value]:
    """Slices are sorted by stable rankings of their elements, from the last to the first."""

    def taken(x: Value, indices: Value, axis: int = 0) -> Value:
        return apply(ops.Gather(axis), x, indices=indices)

    def ranking(keys: Value) -> Value:
        return forms.cast(apply_all(ops.TopK(keys.info.size, largest=False), src=keys)[1], INT64)

    (x, axis), is_sorted = _along_axis(call), call.flag("sorted")
    count, rest = x.shape[axis], [n for n in range(x.ndim) if n != axis]
    if not x.info.size:
        return [x, *[constant([], INT64)] * 3]
    rows, order = reshape(forms.permute(x, [axis, *rest]), (count, -1)), forms.counting(count)
    for column in reversed(forms.split(rows, rows.shape[1], 1)):
        order = taken(order, ranking(taken(reshape(column, (count,)), order)))
    lower, upper = (
        forms.sliced(taken(rows, order), {0: part}) for part in (slice(-1), slice(1, None))
    )
    changes = apply(ops.Reduce("any", axes=1), forms.compare("not_equal", lower, upper))
    is_first = forms.concat([constant([True]), changes], 0)
    starts = _positions(is_first)
    counts = (
        forms.sliced(forms.concat([starts, constant([count], INT64)], 0), {0: slice(1, None)})
        - starts
    )
    firsts, groups = taken(order, starts), apply(ops.CumSum(), forms.cast(is_first, INT64)) - 1
    if not is_sorted:
        appearance = ranking(firsts)
        firsts, counts, groups = (
            taken(firsts, appearance),
            taken(counts, appearance),
            taken(ranking(appearance), groups),
        )
    return [taken(x, firsts, axis), firsts, taken(groups, ranking(order)), counts]


CONVERTERS: dict[str, Converter] = {
    "Compress": _compress,
    "NonMaxSuppression": _suppression,
    "NonZero": lambda call: forms.nonzero(call[0]),
    "Unique": _unique,
}
