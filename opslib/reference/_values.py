"""The values that references work on, and the registry that they join."""

from typing import NamedTuple

import numpy as np

from opslib._core.arrays import Array
from opslib._core.registry import Registry
from opslib._core.tensor_info import DType, TensorInfo, kind_of, scales, zero_points

# A reference takes the operator, a Value for each input and a TensorInfo for each output.
reference_for = Registry()


class Value(NamedTuple):
    stored: Array
    info: TensorInfo

    @property
    def centered(self) -> Array:
        """Integers less their zero point as int64, or floats as float64."""
        if kind_of(self.info.dtype) == "f":
            return self.stored.astype(np.float64)
        return np.asarray(self.stored.astype(np.int64) - zero_points(self.info))

    @property
    def real(self) -> Array:
        """As float64. Dequantizing is defined in float32."""
        if self.info.quantization is None:
            return self.stored.astype(np.float64)
        return np.asarray(self.centered.astype(np.float32) * scales(self.info), np.float64)


def round_away(x: Array) -> Array:
    return np.asarray(np.copysign(np.floor(np.abs(x) + 0.5), x))


def saturate(x: Array, dtype: DType) -> Array:
    codes = np.iinfo(dtype)
    return np.asarray(np.clip(x, codes.min, codes.max)).astype(dtype)


def store(real: Array, info: TensorInfo, *, ties_away: bool = False) -> Array:
    """Rounds to the tensor's type. Quantizing divides in float32, and takes NaN as zero."""
    if info.quantization is None:
        return np.asarray(real).astype(info.dtype)
    steps = np.nan_to_num(np.asarray(real, np.float32) / scales(info)).astype(np.float64)
    rounded = round_away(steps) if ties_away else np.rint(steps)
    return saturate(rounded + zero_points(info), info.dtype)
