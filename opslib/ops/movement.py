"""The operators for copies, padding and changes of shape or order."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

from numpy.typing import DTypeLike

from opslib._core.arguments import (
    ExpectedError,
    choice,
    integer,
    integer_in,
    is_sequence,
    non_negative,
    number,
    optional,
    positive,
    several,
)
from opslib._core.arrays import ceil_div
from opslib._core.operator import ELEMENTWISE, Infos, Operator, Slots, parameter
from opslib._core.sizes import largest, or_size, require_fixed, size_max, size_min, smallest, varies
from opslib._core.tensor_info import (
    FLOATS,
    INT32,
    INT64,
    MAX_RANK,
    QUANTIZED,
    UINT32,
    OutputInfo,
    QuantizationInfo,
    TensorInfo,
    element_type,
    set_fields,
)
from ._checks import (
    Layout,
    broadcast,
    channels_last,
    fill_value,
    in_layout,
    layout_name,
    names,
    require_axis,
    require_movable,
    require_rank,
    require_storable,
    require_type,
    result_like,
    stored_alike,
)

__all__ = [
    "BroadcastTo",
    "Concat",
    "DepthToSpace",
    "Flatten",
    "Pad",
    "Permute",
    "Range",
    "Reshape",
    "Slice",
    "SpaceToDepth",
    "Split",
    "Tile",
]


@dataclass(frozen=True, repr=False)
class Reshape(Operator):
    """The same elements in the same order, as ``shape``. One size may be -1, to be inferred."""

    shape: Sequence[int] = parameter(several(or_size(integer)))

    _slots = ELEMENTWISE

    def __post_init__(self) -> None:
        super().__post_init__()
        if [size for size in self.shape if size < 0] not in ([], [-1]):
            raise self._error(
                "shape", expected="sizes from 0 up, and one -1 at most", got=self.shape
            )

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        known = math.prod(size for size in self.shape if size != -1)
        if -1 in self.shape and not known:
            raise self._error("shape", expected="free of -1 if it has a 0", got=self.shape)
        shape = tuple(src.size // known if size == -1 else size for size in self.shape)
        if math.prod(shape) != src.size:
            expected = f"one that holds the {src.size} elements of src, {src.shape}"
            raise self._error("shape", expected=expected, got=self.shape)
        return {"dst": _reshaped(self, src, shape)}


@dataclass(frozen=True, repr=False)
class Flatten(Operator):
    """To two axes: those before ``axis`` become the first, and the others the second."""

    axis: int = parameter(integer, 1)

    _slots = ELEMENTWISE

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        if not -src.ndim <= self.axis <= src.ndim:
            expected = f"from {-src.ndim} to {src.ndim} for src of shape {src.shape}"
            raise self._error("axis", expected=expected, got=self.axis)
        shape = math.prod(src.shape[: self.axis]), math.prod(src.shape[self.axis :])
        return {"dst": _reshaped(self, src, shape)}


def _reshaped(op: Operator, src: TensorInfo, shape: tuple[int, ...]) -> TensorInfo:
    quantization = src.quantization
    if quantization is None or quantization.axis is None:
        return TensorInfo(shape, src.dtype, quantization)
    channels, outer = src.shape[quantization.axis], math.prod(src.shape[: quantization.axis])
    for axis, size in enumerate(shape):
        if size == channels and math.prod(shape[:axis]) == outer:
            moved = QuantizationInfo(quantization.scale, quantization.zero_point, axis)
            return TensorInfo(shape, src.dtype, moved)
    raise op._error("dst", expected=f"of a shape that keeps the channel axis of {src}", got=shape)


@dataclass(frozen=True, repr=False)
class Permute(Operator):
    """Axis ``i`` of ``dst`` is axis ``order[i]`` of ``src``, as in ``numpy.transpose``."""

    order: Sequence[int] = parameter(several(integer))

    _slots = Slots()

    def __post_init__(self) -> None:
        super().__post_init__()
        rank = len(self.order)
        order = tuple(axis + rank if axis < 0 else axis for axis in self.order)
        if sorted(order) != list(range(rank)):
            raise self._error("order", expected=f"each of {rank} axes, once", got=self.order)
        set_fields(self, order=order)

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        if src.ndim != len(self.order):
            raise self._error("src", expected=f"of rank {len(self.order)}, like order", got=src)
        quantization = src.quantization
        if quantization is not None and quantization.axis is not None:
            axis = self.order.index(quantization.axis)
            quantization = QuantizationInfo(quantization.scale, quantization.zero_point, axis)
        shape = [src.shape[axis] for axis in self.order]
        return {"dst": TensorInfo(shape, src.dtype, quantization)}


Mode = Literal["constant", "reflect", "symmetric", "edge", "wrap"]


def _widths(value: Any) -> tuple[tuple[int, ...], ...]:
    # A bare (1, 2) could be two axes, or as in NumPy the two ends of every axis.
    if not is_sequence(value) or not all(map(is_sequence, value)):
        raise ExpectedError("one (before, after) pair for each axis")
    return tuple(map(several(or_size(non_negative), 2), value))


@dataclass(frozen=True, repr=False)
class Pad(Operator):
    """Adds (before, after) cells to each axis, as ``numpy.pad``. ``value`` is a real number."""

    widths: Sequence[Sequence[int]] = parameter(_widths)
    _: KW_ONLY
    mode: Mode = parameter(choice(get_args(Mode)), "constant")
    value: float = parameter(fill_value, 0)

    _slots = Slots()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mode != "constant" and self.value != 0:
            raise self._error("value", expected=f"left out in mode {self.mode!r}", got=self.value)

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        if src.ndim != len(self.widths):
            raise self._error("src", expected=f"of rank {len(self.widths)}, like widths", got=src)
        require_movable(self, "src", src)
        require_storable(self, "value", self.value, src)
        for size, ends in zip(src.shape, self.widths, strict=True):
            if ends == (0, 0):
                continue
            most = size_max(0, size - (self.mode == "reflect"))
            is_limited = self.mode in ("reflect", "symmetric") or (
                self.mode != "constant" and not size
            )
            if is_limited and size_max(*ends) > most:
                expected = f"at most {most} in mode {self.mode!r}, on an axis of size {size}"
                raise self._error("widths", expected=expected, got=ends)
        shape = [size + sum(ends) for size, ends in zip(src.shape, self.widths, strict=True)]
        return {"dst": TensorInfo(shape, src.dtype, src.quantization)}


MAX_PARTS = 4096

_part_count = integer_in(1, MAX_PARTS)


def _bounds(value: Any) -> tuple[int | None, int | None, int]:
    parts = (value.start, value.stop, value.step) if isinstance(value, slice) else value
    if not is_sequence(parts) or len(parts) not in (2, 3):
        raise ExpectedError("a slice, (start, stop) or (start, stop, step) for each axis")
    start, stop, step = (*map(optional(or_size(integer)), parts), None)[:3]
    require_fixed(step)
    if step == 0:
        raise ExpectedError("free of steps of 0")
    return start, stop, step or 1


def _all_bounds(value: Any) -> tuple[tuple[int | None, int | None, int], ...]:
    return tuple(map(_bounds, value if is_sequence(value) else [value]))


class Selection(NamedTuple):
    """What a slice takes of one axis. Unlike a range, it can hold sizes that vary."""

    start: int
    length: int
    step: int

    @staticmethod
    def of(size: int, start: int | None, stop: int | None, step: int) -> "Selection":
        low, high = (0, size) if step > 0 else (-1, size - 1)

        def position(index: int | None, default: int) -> int:
            if index is None:
                return default
            return size_min(size_max(index + size if index < 0 else index, low), high)

        first, last = (low, high) if step > 0 else (high, low)
        first, last = position(start, first), position(stop, last)
        distance = last - first if step > 0 else first - last
        return Selection(first, ceil_div(size_max(distance, 0), abs(step)), step)


@dataclass(frozen=True, repr=False)
class Slice(Operator):
    """``src[slices]`` as in NumPy, such as ``Slice(np.s_[:, 1:-1, ::2])``. Every axis is kept."""

    slices: slice | Sequence[slice | Sequence[int | None]] = parameter(_all_bounds)

    _slots = Slots()

    def _ranges(self, src: TensorInfo) -> list[Selection]:
        given = _all_bounds(self.slices)
        if len(given) > src.ndim:
            raise self._error("src", expected=f"of rank {len(given)} or more", got=src)
        given += ((None, None, 1),) * (src.ndim - len(given))
        return [Selection.of(size, *part) for size, part in zip(src.shape, given, strict=True)]

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        require_movable(self, "src", src)
        shape = [part.length for part in self._ranges(src)]
        return {"dst": TensorInfo(shape, src.dtype, src.quantization)}


@dataclass(frozen=True, repr=False)
class Concat(Operator):
    """Joins ``count`` tensors, ``src0`` and on, along ``axis``. Quantized ones are requantized."""

    axis: int = parameter(integer, 0)
    _: KW_ONLY
    count: int = parameter(_part_count, 2)

    @cached_property
    def _slots(self) -> Slots:
        return Slots(inputs=tuple(f"src{n}" for n in range(self.count)))

    def _infer(self, dst: OutputInfo, **sources: TensorInfo) -> Infos:
        first = sources["src0"]
        require_axis(self, "src0", first, self.axis)
        axis = self.axis % first.ndim
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for slot, info in sources.items():
            if first.quantization is None:
                require_type(self, slot, info, plain=(first.dtype,), quantized=())
            else:
                require_type(self, slot, info, plain=())
            others = info.shape[:axis], info.shape[axis + 1 :]
            if info.ndim != first.ndim or others != (before, after):
                expected = f"of the shape of src0, {first.shape}, on all axes but {self.axis}"
                raise self._error(slot, expected=expected, got=info)
        shape = *before, sum(info.shape[axis] for info in sources.values()), *after
        natural = first.quantization if stored_alike(*sources.values()) else None
        return {"dst": result_like(self, first, dst, shape, natural)}


def _parts(value: Any) -> int | tuple[int, ...]:
    if not is_sequence(value):
        return _part_count(value)
    if not 1 <= len(value) <= MAX_PARTS:
        raise ExpectedError(f"from 1 to {MAX_PARTS} sizes")
    return several(or_size(non_negative))(value)


@dataclass(frozen=True, repr=False)
class Split(Operator):
    """Cuts ``axis`` into ``dst0`` and on: that many equal ``parts``, or parts of those sizes."""

    parts: int | Sequence[int] = parameter(_parts)
    _: KW_ONLY
    axis: int = parameter(integer, 0)

    @cached_property
    def _slots(self) -> Slots:
        count = self.parts if isinstance(self.parts, int) else len(self.parts)
        return Slots(outputs=tuple(f"dst{n}" for n in range(count)))

    def _infer(self, src: TensorInfo, **outputs: OutputInfo) -> Infos:
        require_movable(self, "src", src)
        require_axis(self, "src", src, self.axis)
        axis, parts = self.axis % src.ndim, self.parts
        sizes = [src.shape[axis] // parts] * parts if isinstance(parts, int) else parts
        if sum(sizes) != src.shape[axis]:
            expected = f"a divisor of {src.shape[axis]}, or sizes that add up to it"
            raise self._error("parts", expected=expected, got=parts)
        return {
            slot: TensorInfo(
                (*src.shape[:axis], size, *src.shape[axis + 1 :]), src.dtype, src.quantization
            )
            for slot, size in zip(self._slots.outputs, sizes, strict=True)
        }


@dataclass(frozen=True, repr=False)
class Tile(Operator):
    """Repeats ``src`` as a whole, ``repeats[i]`` times along axis ``i``."""

    repeats: Sequence[int] = parameter(several(or_size(non_negative)))

    _slots = Slots()

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        require_movable(self, "src", src)
        if src.ndim != len(self.repeats):
            raise self._error("src", expected=f"of rank {len(self.repeats)}, like repeats", got=src)
        if sum(largest(n) > 1 for n in (*src.shape, *self.repeats)) > MAX_RANK:
            expected = f"such that at most {MAX_RANK} of them and the sizes {src.shape} exceed 1"
            raise self._error("repeats", expected=expected, got=self.repeats)
        shape = [size * times for size, times in zip(src.shape, self.repeats, strict=True)]
        return {"dst": TensorInfo(shape, src.dtype, src.quantization)}


@dataclass(frozen=True, repr=False)
class BroadcastTo(Operator):
    """As ``numpy.broadcast_to``, written out."""

    shape: Sequence[int] = parameter(several(or_size(non_negative)))

    _slots = Slots()

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        require_movable(self, "src", src)
        if broadcast(src.shape, self.shape) != self.shape:
            raise self._error(
                "src", expected=f"of a shape that broadcasts to {self.shape}", got=src
            )
        return {"dst": TensorInfo(self.shape, src.dtype, src.quantization)}


Order = Literal["dcr", "crd"]


@dataclass(frozen=True, repr=False)
class _Blocks(Operator):
    size: int = parameter(positive)
    _: KW_ONLY
    order: Order = parameter(choice(get_args(Order)), "dcr")
    layout: Layout = parameter(layout_name, "nhwc")

    _slots = Slots()

    def _image_shape(self, src: TensorInfo) -> tuple[int, ...]:
        require_movable(self, "src", src)
        require_rank(self, "src", src, 4, self.layout.upper())
        return channels_last(src.shape, self.layout)

    def _result(self, src: TensorInfo, *nhwc: int) -> Infos:
        return {"dst": TensorInfo(in_layout(nhwc, self.layout), src.dtype, src.quantization)}


@dataclass(frozen=True, repr=False)
class DepthToSpace(_Blocks):
    """Spreads each cell's channels over a block that is ``size`` high and wide.

    Channels count (block row, block column, channel); with ``"crd"``, (channel, row, column).
    """

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        (images, height, width, channels), size = self._image_shape(src), self.size
        if channels % size**2:
            raise self._error("src", expected=f"of a multiple of {size**2} channels", got=src)
        return self._result(src, images, height * size, width * size, channels // size**2)


@dataclass(frozen=True, repr=False)
class SpaceToDepth(_Blocks):
    """The inverse of `DepthToSpace`."""

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        (images, height, width, channels), size = self._image_shape(src), self.size
        if height % size or width % size:
            raise self._error("src", expected=f"a multiple of {size} high and wide", got=src)
        return self._result(src, images, height // size, width // size, channels * size**2)


def _range_number(value: Any) -> float:
    result: float = or_size(integer)(value) if varies(value) else number(value)
    if not varies(result) and not abs(result) < 2**63:
        raise ExpectedError("a number of a magnitude below 2**63")
    return result


@dataclass(frozen=True, repr=False)
class Range(Operator):
    """The numbers from ``start`` up to ``stop``, as ``numpy.arange`` gives. It has no input."""

    start: float = parameter(_range_number)
    stop: float = parameter(_range_number)
    step: float = parameter(_range_number, 1)
    _: KW_ONLY
    dtype: DTypeLike = parameter(element_type, "int64")

    _slots = Slots(inputs=())

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype not in (dtypes := (*FLOATS, *QUANTIZED, INT32, UINT32, INT64)):
            raise self._error("dtype", expected=names(dtypes), got=self.dtype)
        if varies(self.step) or self.step == 0:
            raise self._error("step", expected="a fixed number other than 0", got=self.step)
        for name in ("start", "stop", "step") if self.dtype not in FLOATS else ():
            if isinstance(value := getattr(self, name), float):
                require_storable(self, name, value, TensorInfo((), self.dtype))
                set_fields(self, **{name: int(value)})

    def _infer(self, dst: OutputInfo) -> Infos:
        distance: Any = (self.stop - self.start) * (1 if self.step > 0 else -1)
        step: Any = abs(self.step)
        if any(isinstance(x, float) for x in (self.start, self.stop, step)):
            require_fixed(distance)
            count = math.ceil(min(max(distance / step, 0), 2.0**62))
        else:
            count = ceil_div(size_max(distance, 0), step)
        info = TensorInfo((count,), self.dtype)
        last = self.start + (count - 1) * self.step
        for name, value in (("start", self.start), ("stop", last)) if largest(count) else ():
            require_storable(self, name, smallest(value), info)
            require_storable(self, name, largest(value), info)
        return {"dst": info}
