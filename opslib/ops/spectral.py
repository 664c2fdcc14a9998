"""Fourier transforms. A last axis of 2 holds complex numbers, and one of 1 real numbers."""

from dataclasses import KW_ONLY, dataclass

from opslib._core.arguments import boolean, integer, integer_in, optional, positive
from opslib._core.operator import Infos, Operator, Slots, parameter
from opslib._core.sizes import require_fixed
from opslib._core.tensor_info import OutputInfo, TensorInfo
from ._checks import require_rank, require_type

__all__ = ["Fft", "Stft"]

# Kernels keep tables of this length.
MAX_LENGTH = 2**22


def _require_parts(op: Operator, src: TensorInfo) -> None:
    require_type(op, "src", src, quantized=())
    if src.ndim < 2 or src.shape[-1] not in (1, 2):
        raise op._error("src", expected="of rank 2 or more, and 1 or 2 long at the end", got=src)


@dataclass(frozen=True, repr=False)
class Fft(Operator):
    """The discrete Fourier transform along ``axis``, which is cut or padded to ``length``.

    ``onesided`` keeps the first ``length // 2 + 1`` bins. With ``inverse`` it takes those, and
    gives a real signal.
    """

    axis: int = parameter(integer, -2)
    _: KW_ONLY
    length: int | None = parameter(optional(integer_in(1, MAX_LENGTH)), None)
    inverse: bool = parameter(boolean, False)
    onesided: bool = parameter(boolean, False)

    _slots = Slots()

    def _length(self, src: TensorInfo) -> int:
        size = src.shape[self.axis]
        return self.length or (2 * size - 2 if self.inverse and self.onesided else size)

    def _infer(self, src: TensorInfo, dst: OutputInfo) -> Infos:
        _require_parts(self, src)
        if not -src.ndim <= self.axis < src.ndim - 1 or self.axis == -1:
            raise self._error(
                "axis", expected=f"any of {src.ndim} axes but the last", got=self.axis
            )
        require_fixed(src.shape[self.axis])
        if not 1 <= (length := self._length(src)) <= MAX_LENGTH:
            raise self._error("src", expected=f"for a length from 1 to {MAX_LENGTH}", got=src)
        shape = [*src.shape[:-1], 1 if self.inverse and self.onesided else 2]
        shape[self.axis] = length // 2 + 1 if self.onesided and not self.inverse else length
        return {"dst": TensorInfo(shape, src.dtype)}


@dataclass(frozen=True, repr=False)
class Stft(Operator):
    """The `Fft` of frames of ``length`` samples that are ``hop`` apart, each times ``window``.

    ``src`` is (batch, samples, parts), and ``dst`` is (batch, frames, bins, 2). Nothing is padded.
    """

    length: int = parameter(integer_in(1, MAX_LENGTH))
    hop: int = parameter(positive)
    _: KW_ONLY
    onesided: bool = parameter(boolean, True)

    _slots = Slots(inputs=("src", "window"), optional=("window",))

    def _infer(self, src: TensorInfo, dst: OutputInfo, window: TensorInfo | None = None) -> Infos:
        require_rank(self, "src", src, 3, "(batch, samples, parts)")
        _require_parts(self, src)
        if src.shape[1] < self.length:
            raise self._error("src", expected=f"at least {self.length} samples long", got=src)
        if window not in (None, wanted := TensorInfo((self.length,), src.dtype)):
            raise self._error("window", expected=repr(wanted), got=window)
        frames, bins = (src.shape[1] - self.length) // self.hop + 1, self.length // 2 + 1
        return {
            "dst": TensorInfo(
                (src.shape[0], frames, bins if self.onesided else self.length, 2), src.dtype
            )
        }
