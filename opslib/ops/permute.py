"""Reordering of axes."""

from collections.abc import Sequence
from dataclasses import dataclass

from .._arguments import integer, several
from .._operator import Infos, Operator, Slots, parameter
from .._tensor_info import OutputInfo, QuantizationInfo, TensorInfo, set_fields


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
