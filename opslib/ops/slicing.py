"""Operators that cut tensors apart and put them together."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

from .._arguments import (
    ExpectedError,
    integer,
    integer_in,
    is_sequence,
    non_negative,
    optional,
    several,
)
from .._operator import Infos, Operator, Slots, parameter
from .._tensor_info import OutputInfo, TensorInfo
from ._rules import require_axis, require_movable, require_type, result_like

MAX_PARTS = 4096

_part_count = integer_in(1, MAX_PARTS)


def _bounds(value: Any) -> tuple[int | None, int | None, int]:
    parts = (value.start, value.stop, value.step) if isinstance(value, slice) else value
    if not is_sequence(parts) or len(parts) not in (2, 3):
        raise ExpectedError("a slice, (start, stop) or (start, stop, step) for each axis")
    start, stop, step = (*map(optional(integer), parts), None)[:3]
    if step == 0:
        raise ExpectedError("free of steps of 0")
    return start, stop, step or 1


def _all_bounds(value: Any) -> tuple[tuple[int | None, int | None, int], ...]:
    return tuple(map(_bounds, value if is_sequence(value) else [value]))


@dataclass(frozen=True, repr=False)
class Slice(Operator):
    """``src[slices]`` as in NumPy, such as ``Slice(np.s_[:, 1:-1, ::2])``. Every axis is kept."""

    slices: slice | Sequence[slice | Sequence[int | None]] = parameter(_all_bounds)

    _slots = Slots()

    def _ranges(self, src: TensorInfo) -> list[range]:
        given = _all_bounds(self.slices)
        if len(given) > src.ndim:
            raise self._error("src", expected=f"of rank {len(given)} or more", got=src)
        slices = [slice(*bounds) for bounds in given] + [slice(None)] * (src.ndim - len(given))
        return [range(size)[part] for size, part in zip(src.shape, slices, strict=True)]

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        require_movable(self, "src", src)
        return {"dst": TensorInfo([*map(len, self._ranges(src))], src.dtype, src.quantization)}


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
        agree = len({(info.dtype, info.quantization) for info in sources.values()}) == 1
        return {"dst": result_like(self, first, dst, shape, first.quantization if agree else None)}


def _parts(value: Any) -> int | tuple[int, ...]:
    if not is_sequence(value):
        return _part_count(value)
    if not 1 <= len(value) <= MAX_PARTS:
        raise ExpectedError(f"from 1 to {MAX_PARTS} sizes")
    return several(non_negative)(value)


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
