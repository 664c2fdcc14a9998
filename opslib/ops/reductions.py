"""The operators for reductions and running sums."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

from opslib._core.arguments import boolean, choice, integer, optional, several
from opslib._core.operator import ELEMENTWISE, Infos, Operator, Slots, parameter
from opslib._core.sizes import smallest
from opslib._core.tensor_info import BOOL, FLOATS, INT32, INT64, QUANTIZED, OutputInfo, TensorInfo
from ._checks import require_axis, require_type, result_like

__all__ = ["CumSum", "Reduce"]

Kind = Literal["sum", "mean", "max", "min", "prod", "sum_squares", "any", "all", "argmax", "argmin"]

_SELECTING = ("max", "min", "argmax", "argmin")


def _axis_set(value: Any) -> tuple[int, ...]:
    axes = sorted(value) if isinstance(value, set | frozenset) else value
    return tuple(sorted(set(several(integer)(axes))))


@dataclass(frozen=True, repr=False)
class Reduce(Operator):
    """Folds ``axes``, which are a set; by default all of them.

    ``"argmax"`` and ``"argmin"`` give the first best position as int32, counted in C order.
    """

    kind: Kind = parameter(choice(get_args(Kind)))
    _: KW_ONLY
    axes: int | Sequence[int] | None = parameter(optional(_axis_set), None)
    keepdims: bool = parameter(boolean, False)

    _slots = Slots()

    def _folded_axes(self, src: TensorInfo) -> frozenset[int]:
        axes = range(src.ndim) if self.axes is None else _axis_set(self.axes)
        for axis in axes:
            require_axis(self, "src", src, axis)
        return frozenset(axis % src.ndim for axis in axes)

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        if self.kind in ("any", "all"):
            require_type(self, "src", src, plain=(BOOL,), quantized=())
        else:
            narrow = QUANTIZED if self.kind in _SELECTING else ()
            wide = () if self.kind in ("mean", "sum_squares") else (INT64,)
            logical = (BOOL,) if self.kind in ("max", "min") else ()
            require_type(self, "src", src, plain=(*FLOATS, INT32, *wide, *narrow, *logical))
        axes = self._folded_axes(src)
        terms = math.prod(src.shape[axis] for axis in axes)
        if smallest(terms) == 0 and self.kind in _SELECTING:
            raise self._error("src", expected=f"non-empty along the axes of a {self.kind}", got=src)
        shape = [
            1 if axis in axes else size
            for axis, size in enumerate(src.shape)
            if self.keepdims or axis not in axes
        ]
        if self.kind in ("argmax", "argmin"):
            if terms >= 2**31:
                raise self._error("src", expected="under 2**31 elements along the axes", got=src)
            return {"dst": TensorInfo(shape, INT32)}
        natural = None if self.kind in ("prod", "sum_squares") else src.quantization
        return {"dst": result_like(self, src, dst, shape, natural)}


@dataclass(frozen=True, repr=False)
class CumSum(Operator):
    """Each element plus those before it along ``axis``, or those after it if ``reverse``.

    ``exclusive`` leaves the element itself out. Integers wrap.
    """

    axis: int = parameter(integer, 0)
    _: KW_ONLY
    exclusive: bool = parameter(boolean, False)
    reverse: bool = parameter(boolean, False)

    _slots = ELEMENTWISE

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        require_axis(self, "src", src, self.axis)
        require_type(self, "src", src, plain=(*FLOATS, INT32, INT64), quantized=())
        return {"dst": src}
