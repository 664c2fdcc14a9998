"""Strategies that give a case Dims and strides."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, islice
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st
from numpy.typing import DTypeLike

from opslib import cpu, ops
from opslib._core.dims import dims_of, resolve_kernel, with_sizes
from opslib._core.operator import Infos, Operator, Request
from opslib._core.sizes import Dim, evaluated, largest
from opslib._core.tensor_info import OutputInfo, TensorInfo, info_at, packed
from opslib._errors import ConfigError
from ._case import Case
from ._cases import Source, cases

_MAX_SUBSETS = 32


class VaryingCase(NamedTuple):
    """An operator with ``infos`` that may hold Dims and strides, and data for any of its sizes."""

    op: Operator
    infos: Infos
    sample: Case

    @property
    def dims(self) -> list[Dim]:
        return dims_of(self.infos)

    def at(self, **sizes: int) -> Case:
        """The dense case for a value of each Dim. Its data is the sample's, cut or repeated."""
        values = {dim: sizes[dim.name] for dim in self.dims}
        infos = {slot: info_at(packed(info), values) for slot, info in self.infos.items()}
        inputs = dict(self.sample.inputs)
        for slot in inputs:
            for axis, size in enumerate(infos[slot].shape):
                if size != inputs[slot].shape[axis]:
                    inputs[slot] = inputs[slot].take(np.arange(size), axis, mode="wrap")
        return Case(with_sizes(self.op, lambda x: evaluated(x, values)), inputs, **infos)


@st.composite
def varying_cases(
    draw: st.DrawFn,
    *operators: Source,
    dtypes: Sequence[DTypeLike] | None = None,
    backend: Any = None,
) -> VaryingCase:
    """As `cases`, with up to two Dims on axes that can vary, and with some slots strided.

    For a `CustomOperator`, the axes that can vary are those that ``backend``, or `cpu`, accepts.
    """
    sample = draw(cases(*operators, dtypes=dtypes))
    # The axes of opslib's own operators vary on all backends or on none, and that is to be checked.
    backend = backend if backend and isinstance(sample.op, ops.CustomOperator) else cpu
    case = VaryingCase(sample.op, dict(sample.infos), sample)
    for name in "mn"[: draw(st.sampled_from([1, 2, 0, 2]))]:
        axes = [
            (s, n) for s in sample.inputs for n, x in enumerate(case.infos[s].shape) if _is_free(x)
        ]
        for slot, axis in draw(st.permutations(axes)):
            size = case.infos[slot].shape[axis]
            most = draw(st.sampled_from([size + 19, size, 2 * size + 1]))
            leasts = [1, size // 2, size] if draw(st.integers(0, 5)) else [0, 1, size]
            dims = (Dim(name, min=least, max=most) for least in leasts)
            if found := next(
                (x for dim in dims for x in with_dim(case, slot, axis, dim, backend)), None
            ):
                case = found
                break
    if not case.dims or draw(st.booleans()):
        infos = {
            slot: draw(_views(x)) if draw(st.booleans()) else x for slot, x in case.infos.items()
        }
        case = case._replace(infos=infos)
    return case


def _is_free(size: int) -> bool:
    return isinstance(size, int) and size > 0


def with_dim(
    case: VaryingCase, slot: str, axis: int, dim: Dim, backend: Any = cpu
) -> Iterator[VaryingCase]:
    """The valid ways to let that axis vary, together with other axes that have the same size."""
    size, inputs = case.infos[slot].shape[axis], case.sample.inputs
    alike = [
        (s, n) for s in inputs if s != slot for n, x in enumerate(case.infos[s].shape) if x == size
    ]
    pools = [pair for pair in alike if pair[1] == axis], alike
    subsets = (
        group for x in pools for count in range(len(x) + 1) for group in combinations(x, count)
    )
    for others in islice(subsets, _MAX_SUBSETS):
        for op in _operators_with(case.op, size, dim):
            with suppress(ConfigError):
                given: dict[str, Request] = {
                    s: x if s in inputs else OutputInfo(x.dtype, x.quantization)
                    for s, x in case.infos.items()
                }
                for s, n in ((slot, axis), *others):
                    info: Any = given[s]
                    given[s] = replace(info, shape=(*info.shape[:n], dim, *info.shape[n + 1 :]))
                if backend.validate(op, **given):
                    yield VaryingCase(op, dict(resolve_kernel(op, given)), case.sample)


def _operators_with(op: Operator, size: int, dim: Dim) -> Iterator[Operator]:
    yield op
    if isinstance(op, ops.Reshape | ops.BroadcastTo):
        for axis in (n for n, x in enumerate(op.shape) if x == size):
            yield replace(op, shape=(*op.shape[:axis], dim, *op.shape[axis + 1 :]))


@st.composite
def _views(draw: st.DrawFn, info: TensorInfo) -> TensorInfo:
    """A crop of a larger tensor, now and then with its axes stepped, reversed or reordered."""
    order: Sequence[int] = range(info.ndim)
    is_plain, follows_dims = draw(st.integers(0, 3)) < 3, draw(st.booleans())
    if not is_plain:
        order = draw(st.permutations(order))
    stride, strides = info.dtype.itemsize, [0] * info.ndim
    for axis in reversed(order):
        step = 1 if is_plain else draw(st.sampled_from([1, 2, -1]))
        size = info.shape[axis] if follows_dims else largest(info.shape[axis])
        strides[axis] = stride * step
        stride *= size * abs(step) + draw(
            st.sampled_from([0, 0, 1, 3, 16] if largest(stride) < 2**16 else [0])
        )
    return replace(info, strides=tuple(strides))
