"""Operators that repeat elements."""

from collections.abc import Sequence
from dataclasses import dataclass

from .._arguments import non_negative, several
from .._operator import Infos, Operator, Slots, parameter
from .._tensor_info import MAX_RANK, OutputInfo, TensorInfo
from ._rules import broadcast, require_movable


@dataclass(frozen=True, repr=False)
class Tile(Operator):
    """Repeats ``src`` as a whole, ``repeats[i]`` times along axis ``i``."""

    repeats: Sequence[int] = parameter(several(non_negative))

    _slots = Slots()

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        require_movable(self, "src", src)
        if src.ndim != len(self.repeats):
            raise self._error("src", expected=f"of rank {len(self.repeats)}, like repeats", got=src)
        if sum(n > 1 for n in (*src.shape, *self.repeats)) > MAX_RANK:
            expected = f"such that at most {MAX_RANK} of them and the sizes {src.shape} exceed 1"
            raise self._error("repeats", expected=expected, got=self.repeats)
        shape = [size * times for size, times in zip(src.shape, self.repeats, strict=True)]
        return {"dst": TensorInfo(shape, src.dtype, src.quantization)}


@dataclass(frozen=True, repr=False)
class BroadcastTo(Operator):
    """As ``numpy.broadcast_to``, written out."""

    shape: Sequence[int] = parameter(several(non_negative))

    _slots = Slots()

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        require_movable(self, "src", src)
        if broadcast(src.shape, self.shape) != self.shape:
            raise self._error(
                "src", expected=f"of a shape that broadcasts to {self.shape}", got=src
            )
        return {"dst": TensorInfo(self.shape, src.dtype, src.quantization)}
