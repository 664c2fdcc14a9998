"""The operators that move elements between axes: stacks, shuffles and blocks in the batch."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any

from opslib._core.arguments import integer, integer_in, non_negative, positive, several
from opslib._core.operator import Infos, Operator, Slots, parameter
from opslib._core.tensor_info import OutputInfo, TensorInfo
from ._checks import (
    Layout,
    channels_last,
    in_layout,
    layout_name,
    require_axis,
    require_movable,
    require_rank,
)
from ._sliding import Pair, pair
from .movement import MAX_PARTS, Concat

__all__ = ["BatchToSpace", "ChannelShuffle", "SpaceToBatch", "Stack", "Unstack"]

_margins = several(several(non_negative, 2), 2)


@dataclass(frozen=True, repr=False)
class Stack(Operator):
    """Joins ``count`` tensors, ``src0`` and on, along a new ``axis``, as ``numpy.stack``."""

    axis: int = parameter(integer, 0)
    _: KW_ONLY
    count: int = parameter(integer_in(1, MAX_PARTS), 2)

    @cached_property
    def _slots(self) -> Slots:
        return Slots(inputs=tuple(f"src{n}" for n in range(self.count)))

    def _expanded(self, shape: Sequence[int]) -> tuple[int, ...]:
        axis = self.axis % (len(shape) + 1)
        return *shape[:axis], 1, *shape[axis:]

    def _infer(self, dst: OutputInfo, **sources: TensorInfo) -> Infos:
        shape = sources["src0"].shape
        if not -len(shape) - 1 <= self.axis <= len(shape):
            raise self._error(
                "axis", expected=f"an axis of a result of rank {len(shape) + 1}", got=self.axis
            )
        for slot, info in sources.items():
            require_movable(self, slot, info)
            if info.shape != shape:
                raise self._error(slot, expected=f"of the shape of src0, {shape}", got=info)
        expanded = {slot: replace(x, shape=self._expanded(shape)) for slot, x in sources.items()}
        joining: Any = Concat._infer
        return joining(self, dst, **expanded)  # type: ignore[no-any-return]


@dataclass(frozen=True, repr=False)
class Unstack(Operator):
    """The ``count`` slices along ``axis``, ``dst0`` and on, without that axis."""

    count: int = parameter(integer_in(1, MAX_PARTS))
    _: KW_ONLY
    axis: int = parameter(integer, 0)

    @cached_property
    def _slots(self) -> Slots:
        return Slots(outputs=tuple(f"dst{n}" for n in range(self.count)))

    def _infer(self, src: TensorInfo, **outputs: OutputInfo) -> Infos:
        require_movable(self, "src", src)
        require_axis(self, "src", src, self.axis)
        shape = list(src.shape)
        if shape.pop(self.axis) != self.count:
            raise self._error("src", expected=f"{self.count} long on axis {self.axis}", got=src)
        return dict.fromkeys(self._slots.outputs, replace(src, shape=tuple(shape)))


@dataclass(frozen=True, repr=False)
class ChannelShuffle(Operator):
    """Views ``axis`` as (groups, rest), and transposes those two."""

    groups: int = parameter(positive)
    _: KW_ONLY
    axis: int = parameter(integer, -1)

    _slots = Slots()

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        require_movable(self, "src", src)
        require_axis(self, "src", src, self.axis)
        if src.shape[self.axis] % self.groups:
            raise self._error(
                "groups", expected=f"a divisor of {src.shape[self.axis]}", got=self.groups
            )
        return {"dst": src}


def _image_shape(op: Any, src: TensorInfo) -> tuple[int, ...]:
    require_movable(op, "src", src)
    require_rank(op, "src", src, 4, op.layout.upper())
    return channels_last(src.shape, op.layout)


@dataclass(frozen=True, repr=False)
class SpaceToBatch(Operator):
    """Pads with real zero, and makes an image of each position in a ``block``.

    The result's batch counts (block row, block column, image).
    """

    block: Pair = parameter(pair)
    _: KW_ONLY
    padding: Any = parameter(_margins, 0)
    layout: Layout = parameter(layout_name, "nhwc")

    _slots = Slots()

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        (images, *plane, channels), (high, wide) = _image_shape(self, src), pair(self.block)
        height, width = (size + sum(ends) for size, ends in zip(plane, self.padding, strict=True))
        if height % high or width % wide:
            raise self._error("src", expected=f"a multiple of {self.block}, once padded", got=src)
        shape = images * high * wide, height // high, width // wide, channels
        return {"dst": replace(src, shape=in_layout(shape, self.layout))}


@dataclass(frozen=True, repr=False)
class BatchToSpace(Operator):
    """The inverse of `SpaceToBatch`, with ``crop`` for its padding."""

    block: Pair = parameter(pair)
    _: KW_ONLY
    crop: Any = parameter(_margins, 0)
    layout: Layout = parameter(layout_name, "nhwc")

    _slots = Slots()

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        (images, height, width, channels), (high, wide) = _image_shape(self, src), pair(self.block)
        if images % (high * wide):
            raise self._error("src", expected=f"a multiple of {high * wide} images", got=src)
        plane = height * high - sum(self.crop[0]), width * wide - sum(self.crop[1])
        if any(size < 0 for size in plane):
            raise self._error(
                "crop", expected=f"within {(height * high, width * wide)}", got=self.crop
            )
        shape = images // (high * wide), *plane, channels
        return {"dst": replace(src, shape=in_layout(shape, self.layout))}
