"""The operators that write by index."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, get_args

from opslib._core.arguments import choice, integer
from opslib._core.operator import Infos, Operator, Slots, parameter
from opslib._core.tensor_info import FLOATS, INT32, INT64, OutputInfo, TensorInfo
from ._checks import (
    Layout,
    channels_last,
    in_layout,
    layout_name,
    require_axis,
    require_movable,
    require_rank,
    require_type,
    stored_alike,
)
from ._sliding import Pair, pair
from .elementwise import INTEGERS

__all__ = ["MaxUnpool2d", "ScatterElements", "ScatterNd"]

Reduction = Literal["none", "add", "sub", "mul", "min", "max"]


@dataclass(frozen=True, repr=False, kw_only=True)
class Scattering(Operator):
    """``dst`` is ``src`` with each of ``updates`` in turn stored, or combined by ``reduction``.

    A negative index counts from the end. An update whose index is still out of range is skipped,
    or with ``out_of_range="error"`` makes the run raise `OutOfRangeError`.
    """

    reduction: Reduction = parameter(choice(get_args(Reduction)), "none")
    out_of_range: str = parameter(choice(("skip", "error")), "skip")

    _slots = Slots(inputs=("src", "indices", "updates"), in_place=(("src", "dst"),))

    def _result(
        self, src: TensorInfo, indices: TensorInfo, updates: TensorInfo, shape: tuple[int, ...]
    ) -> Infos:
        require_movable(self, "src", src)
        if self.reduction != "none":
            require_type(self, "src", src, plain=FLOATS + INTEGERS, quantized=())
        require_type(self, "indices", indices, plain=(INT32, INT64), quantized=())
        if updates.shape != shape or not stored_alike(src, updates):
            raise self._error("updates", expected=repr(replace(src, shape=shape)), got=updates)
        return {"dst": src}


@dataclass(frozen=True, repr=False)
class ScatterNd(Scattering):
    """The last axis of ``indices`` holds positions on as many axes of ``src``: it names a slice."""

    def _infer(
        self, src: TensorInfo, indices: TensorInfo, updates: TensorInfo, dst: OutputInfo
    ) -> Infos:
        if not indices.ndim or not 1 <= indices.shape[-1] <= src.ndim:
            raise self._error(
                "indices", expected=f"from 1 to {src.ndim} long at the end", got=indices
            )
        return self._result(
            src, indices, updates, indices.shape[:-1] + src.shape[indices.shape[-1] :]
        )


@dataclass(frozen=True, repr=False)
class ScatterElements(Scattering):
    """Each index takes the place of its own position on ``axis``, and names one element."""

    axis: int = parameter(integer, 0)

    def _infer(
        self, src: TensorInfo, indices: TensorInfo, updates: TensorInfo, dst: OutputInfo
    ) -> Infos:
        require_axis(self, "src", src, self.axis)
        others = (axis for axis in range(src.ndim) if axis != self.axis % src.ndim)
        if indices.ndim != src.ndim or any(indices.shape[n] > src.shape[n] for n in others):
            expected = f"of rank {src.ndim}, and within {src.shape} except on axis {self.axis}"
            raise self._error("indices", expected=expected, got=indices)
        return self._result(src, indices, updates, indices.shape)


@dataclass(frozen=True, repr=False)
class MaxUnpool2d(Operator):
    """Planes of ``size`` that are real zero, but for each element of ``src`` at its index.

    ``indices`` are those of `ArgMaxPool2d`. One that is out of range is skipped.
    """

    size: Pair = parameter(pair)
    _: KW_ONLY
    layout: Layout = parameter(layout_name, "nhwc")

    _slots = Slots(inputs=("src", "indices"))

    def _infer(self, src: TensorInfo, indices: TensorInfo, dst: OutputInfo) -> Infos:
        require_movable(self, "src", src)
        require_rank(self, "src", src, 4, self.layout.upper())
        require_type(self, "indices", indices, plain=(INT32, INT64), quantized=())
        if indices.shape != src.shape:
            raise self._error("indices", expected=f"of shape {src.shape}", got=indices)
        images, *_, channels = channels_last(src.shape, self.layout)
        return {
            "dst": replace(src, shape=in_layout((images, *pair(self.size), channels), self.layout))
        }
