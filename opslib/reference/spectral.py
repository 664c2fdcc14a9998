"""The references of Fourier transforms, by NumPy's own."""

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.tensor_info import TensorInfo
from ._values import Value, reference_for, store


def _complex(src: Value) -> Array:
    return np.asarray(src.real @ np.array([1, 1j])[: src.info.shape[-1]])


def _stored(numbers: Array, dst: TensorInfo) -> Array:
    return store(np.stack([numbers.real, numbers.imag][: dst.shape[-1]], -1), dst)


@reference_for(ops.Fft)
def fft(op: ops.Fft, src: Value, dst: TensorInfo) -> Array:
    if not src.info.size:
        return np.zeros(dst.shape, dst.dtype)
    axis = op.axis % dst.ndim
    transform = (np.fft.irfft if op.onesided else np.fft.ifft) if op.inverse else np.fft.fft
    return _stored(
        transform(_complex(src), op._length(src.info), axis).take(range(dst.shape[axis]), axis), dst
    )


@reference_for(ops.Stft)
def stft(op: ops.Stft, src: Value, dst: TensorInfo, window: Value | None = None) -> Array:
    frames = np.lib.stride_tricks.sliding_window_view(_complex(src), op.length, 1)[:, :: op.hop]
    return _stored(
        np.fft.fft(frames * (1 if window is None else window.real))[..., : dst.shape[2]], dst
    )
