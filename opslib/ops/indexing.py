"""The operators for the gathers and TopK."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from opslib._core.arguments import boolean, choice, integer, non_negative
from opslib._core.operator import Infos, Operator, Slots, parameter
from opslib._core.tensor_info import (
    FLOATS,
    INT32,
    INT64,
    MAX_RANK,
    QUANTIZED,
    UINT32,
    UINT64,
    OutputInfo,
    TensorInfo,
)
from ._checks import require_axis, require_movable, require_type

__all__ = ["Gather", "GatherElements", "GatherNd", "TopK"]


@dataclass(frozen=True, repr=False, kw_only=True)
class Indexing(Operator):
    """A negative index counts from the end. One that is still out of range fetches real zero.

    With ``out_of_range="error"`` the run raises `OutOfRangeError` instead, and with
    ``allow_negative=False`` it does so for every negative index too.
    """

    out_of_range: str = parameter(choice(("zero", "error")), "zero")
    allow_negative: bool = parameter(boolean, True)

    _slots = Slots(inputs=("src", "indices"))

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.allow_negative and self.out_of_range != "error":
            expected = "'error' when allow_negative is False"
            raise self._error("out_of_range", expected=expected, got=self.out_of_range)


def _require_batch(op: Operator, src: TensorInfo, indices: TensorInfo, batch_dims: int) -> None:
    if indices.shape[:batch_dims] != (batch := src.shape[:batch_dims]):
        raise op._error("indices", expected=f"of a shape that starts with {batch}", got=indices)


def _fetched(op: Operator, src: TensorInfo, indices: TensorInfo, shape: Sequence[int]) -> Infos:
    require_movable(op, "src", src)
    require_type(op, "indices", indices, plain=(INT32, INT64), quantized=())
    if len(shape) > MAX_RANK:
        expected = f"of a rank that gives a result of at most {MAX_RANK} axes"
        raise op._error("indices", expected=expected, got=indices)
    return {"dst": TensorInfo(shape, src.dtype, src.quantization)}


@dataclass(frozen=True, repr=False)
class Gather(Indexing):
    """The slices of ``src`` at ``indices`` along ``axis``, as by ``numpy.take``.

    Both tensors start with the same ``batch_dims`` axes, and each batch has its own indices.
    """

    axis: int = parameter(integer, 0)
    _: KW_ONLY
    batch_dims: int = parameter(integer, 0)

    def _axes(self, src: TensorInfo, indices: TensorInfo) -> tuple[int, int]:
        """``batch_dims`` and ``axis``, made non-negative by the ranks of indices and of src."""
        return self.batch_dims + indices.ndim * (self.batch_dims < 0), self.axis % src.ndim

    def _infer(self, src: TensorInfo, indices: TensorInfo, dst: OutputInfo) -> Infos:
        require_axis(self, "src", src, self.axis)
        batch_dims, axis = self._axes(src, indices)
        if not 0 <= batch_dims <= min(axis, indices.ndim):
            expected = f"at most the axis, {axis}, and within the rank of indices, {indices.ndim}"
            raise self._error("batch_dims", expected=expected, got=self.batch_dims)
        _require_batch(self, src, indices, batch_dims)
        shape = *src.shape[:axis], *indices.shape[batch_dims:], *src.shape[axis + 1 :]
        return _fetched(self, src, indices, shape)


@dataclass(frozen=True, repr=False)
class GatherElements(Indexing):
    """Each index takes the place of its own position on ``axis``, and names one element."""

    axis: int = parameter(integer, 0)

    def _infer(self, src: TensorInfo, indices: TensorInfo, dst: OutputInfo) -> Infos:
        require_axis(self, "src", src, self.axis)
        others = (axis for axis in range(src.ndim) if axis != self.axis % src.ndim)
        if indices.ndim != src.ndim or any(indices.shape[n] > src.shape[n] for n in others):
            expected = f"of rank {src.ndim}, and within {src.shape} except on axis {self.axis}"
            raise self._error("indices", expected=expected, got=indices)
        return _fetched(self, src, indices, indices.shape)


@dataclass(frozen=True, repr=False)
class GatherNd(Indexing):
    """The last axis of ``indices`` holds positions on as many axes of ``src``, and names a slice.

    Those axes follow the ``batch_dims`` axes that both tensors start with.
    """

    batch_dims: int = parameter(non_negative, 0)

    def _infer(self, src: TensorInfo, indices: TensorInfo, dst: OutputInfo) -> Infos:
        for slot, info in (("src", src), ("indices", indices)):
            require_axis(self, slot, info, self.batch_dims)
        _require_batch(self, src, indices, self.batch_dims)
        *outer, depth = indices.shape
        most = src.ndim - self.batch_dims
        if not 1 <= depth <= most:
            raise self._error("indices", expected=f"from 1 to {most} long at the end", got=indices)
        return _fetched(self, src, indices, (*outer, *src.shape[self.batch_dims + depth :]))


RANKED = (*FLOATS, *QUANTIZED, INT32, UINT32, INT64, UINT64)


@dataclass(frozen=True, repr=False)
class TopK(Operator):
    """The ``k`` largest or smallest elements along ``axis``, the best first, and their positions.

    Ties go to the lower position. NaN is larger than every number.
    """

    k: int = parameter(non_negative)
    _: KW_ONLY
    axis: int = parameter(integer, -1)
    largest: bool = parameter(boolean, True)

    _slots = Slots(outputs=("values", "indices"))

    def _infer(self, src: TensorInfo, values: OutputInfo, indices: OutputInfo) -> Infos:
        require_type(self, "src", src, plain=RANKED)
        require_axis(self, "src", src, self.axis)
        if not self.k <= src.shape[self.axis] < 2**31:
            expected = f"from {self.k} to 2**31 - 1 long on axis {self.axis}"
            raise self._error("src", expected=expected, got=src)
        shape = list(src.shape)
        shape[self.axis] = self.k
        return {
            "values": TensorInfo(shape, src.dtype, src.quantization),
            "indices": TensorInfo(shape, INT32),
        }
