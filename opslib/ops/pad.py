"""Padding of any axes."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

from .._arguments import ExpectedError, choice, is_sequence, non_negative, several
from .._operator import Infos, Operator, Slots, parameter
from .._tensor_info import OutputInfo, TensorInfo
from ._rules import fill_value, require_movable, require_storable

Mode = Literal["constant", "reflect", "symmetric"]


def _widths(value: Any) -> tuple[tuple[int, ...], ...]:
    # A bare (1, 2) could be two axes, or as in NumPy the two ends of every axis.
    if not is_sequence(value) or not all(map(is_sequence, value)):
        raise ExpectedError("one (before, after) pair for each axis")
    return tuple(map(several(non_negative, 2), value))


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
            most = max(0, size - (self.mode == "reflect"))
            if self.mode != "constant" and max(ends) > most:
                expected = f"at most {most} in mode {self.mode!r}, on an axis of size {size}"
                raise self._error("widths", expected=expected, got=ends)
        shape = [size + sum(ends) for size, ends in zip(src.shape, self.widths, strict=True)]
        return {"dst": TensorInfo(shape, src.dtype, src.quantization)}
