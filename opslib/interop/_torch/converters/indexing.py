"""Reading and writing by index. After a bad one, PyTorch runs the part and raises its own error."""

from collections.abc import Sequence
from functools import reduce

from opslib import ops
from opslib._core.tensor_info import INT32, INT64
from opslib._errors import ModelError
from opslib.ops._checks import broadcast as common_shape
from ..._ir import forms
from ..._ir.forms import CHECKED, axis_in, permute, reshape
from ..._ir.values import Value, apply
from ..._source import supported
from ..arguments import Arguments, Converter
from .casting import as_type
from .movement import broadcast


def _embedding(args: Arguments) -> Value:
    args.ignore("padding_idx", "scale_grad_by_freq", "sparse")  # These only shape the gradient.
    return apply(ops.Gather(0, **CHECKED), args.weight, indices=args.indices)


def _gather(args: Arguments) -> Value:
    args.ignore("sparse_grad")
    return apply(ops.GatherElements(args.dim, **CHECKED), args.self, indices=args.index)


def _index_select(args: Arguments) -> Value:
    return apply(ops.Gather(args.dim, **CHECKED), args.self, indices=reshape(args.index, [-1]))


def _places(x: Value, indices: Sequence[Value | None]) -> tuple[int, int, Value]:
    """The first indexed axis, the number of them, and their indices stacked on a last axis."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    for index in given.values():
        supported("an index of dtype", index.dtype, (INT32, INT64))
    if max(given) - min(given) >= len(given):
        raise ModelError("indices on axes that are not neighbours are not supported")
    shape = reduce(lambda a, b: common_shape(a, b) or (), (y.shape for y in given.values()))
    columns = (forms.unsqueeze(broadcast(as_type(y, INT64), shape), [-1]) for y in given.values())
    return min(given), len(given), forms.concat([*columns], -1)


def _brought_forward(x: Value, first: int, count: int) -> Value:
    """The ``count`` axes from ``first`` on come before all others."""
    return permute(x, [*range(first, first + count), *range(first), *range(first + count, x.ndim)])


def _index(args: Arguments) -> Value:
    x = args.self
    first, count, places = _places(x, args.indices)
    if count == 1:
        indices = reshape(places, places.shape[:-1])
        return apply(ops.Gather(first, out_of_range="error"), x, indices=indices)
    found = apply(
        ops.GatherNd(out_of_range="error"), _brought_forward(x, first, count), indices=places
    )
    return _brought_forward(found, places.ndim - 1, first)


def _written(x: Value, first: int, places: Value, updates: Value) -> Value:
    """Writes along the axes from ``first`` on. Those before them get indices of their own."""
    *shape, count = places.shape
    grid = *x.shape[:first], *shape
    counters = (forms.along(forms.counting(x.shape[n]), n, len(grid) + 1) for n in range(first))
    columns = [*(broadcast(y, (*grid, 1)) for y in counters), broadcast(places, (*grid, count))]
    rows = broadcast(as_type(updates, x.dtype), (*grid, *x.shape[first + count :]))
    op = ops.ScatterNd(out_of_range="error")
    return apply(op, x, indices=forms.concat(columns, -1), updates=rows)


def _index_put(args: Arguments) -> Value:
    first, _, places = _places(args.self, args.indices)
    return _written(args.self, first, places, args.values)


def _index_copy(args: Arguments) -> Value:
    x, places = args.self, reshape(args.index, (-1, 1))
    axis = axis_in(args.dim, x.ndim)
    # Unlike an assignment, this does not count a negative index from the end.
    beyond = as_type(x.shape[axis], INT64)
    places = forms.select(forms.compare("less", places, 0), beyond, places)
    return _written(x, axis, places, args.source)


CONVERTERS: dict[str, Converter] = {
    "embedding": _embedding,
    "gather": _gather,
    "index.Tensor": _index,
    "index_copy": _index_copy,
    "index_put": _index_put,
    "index_select": _index_select,
}
