"""Tensor metadata: all that a kernel is configured from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from opslib._pickling import Pickled
from . import arguments
from .arguments import ExpectedError, is_sequence, parse, refusal, several, short
from .arrays import as_array, is_device_array
from .layouts import Layout, dense_strides
from .sizes import evaluated, largest, or_size, varies

MAX_RANK = 16
MAX_BYTES = 2**46

DType = np.dtype[Any]

BOOL = np.dtype("bool")
INT8, INT16, INT32, INT64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)

# These are only stored. Arithmetic on them is done in float32.
HALVES = (FLOAT16, BFLOAT16)
FLOATS = (FLOAT32, *HALVES)
BYTES = (UINT8, INT8)
QUANTIZED = (*BYTES, INT16, UINT16)
REALS = (*FLOATS, FLOAT64, *QUANTIZED, INT32, UINT32, INT64, UINT64, BOOL)
DTYPES = (*REALS, np.dtype("complex64"), np.dtype("complex128"))


def kind_of(dtype: DType) -> str:
    """NumPy's letter for a dtype's kind, except that bfloat16 is a float too."""
    return "f" if dtype == BFLOAT16 else dtype.kind


def element_type(value: Any) -> DType:
    # Case matters in NumPy's short codes, such as "f" and "F", but not in a name.
    if isinstance(value, str) and value.lower() in (known.name for known in DTYPES):
        value = value.lower()
    try:
        dtype = None if value is None else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is not None and not dtype.isnative:
        raise ExpectedError("in native byte order; convert with astype(dtype.newbyteorder('='))")
    if dtype is None or dtype not in DTYPES:
        raise ExpectedError(f"one of {', '.join(known.name for known in DTYPES)}")
    return DTYPES[DTYPES.index(dtype)]


def set_fields(frozen: object, **values: object) -> None:
    """Stores canonical values in a frozen dataclass while it is being built."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)


def _scales(value: Any) -> tuple[float, ...]:
    # A model has tens of thousands of these, too many to parse one by one.
    if isinstance(value, tuple | list) and set(map(type, value)) == {float}:
        value = np.array(value)
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "f":
        with np.errstate(over="ignore"):
            rounded = value.astype(np.float32)
        if ((rounded > 0) & (rounded < np.inf)).all():
            return tuple(rounded.tolist())
    return several(arguments.positive_finite)(value)


def _zero_points(value: Any) -> tuple[int, ...]:
    if isinstance(value, tuple | list) and set(map(type, value)) == {int}:
        several(arguments.integer)((min(value), max(value)))
        return tuple(value)
    return several(arguments.integer)(value)


@dataclass(frozen=True, init=False, repr=False)
class QuantizationInfo(Pickled):
    """A stored ``q`` means ``scale * (q - zero_point)``; per channel along ``axis`` if given.

    Scales are rounded to float32. Per channel, both fields are tuples with one entry a channel.
    """

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...]
    axis: int | None

    def __init__(
        self,
        scale: float | Sequence[float] | np.floating[Any] | NDArray[Any],
        zero_point: int | Sequence[int] | np.integer[Any] | NDArray[Any] = 0,
        axis: int | None = None,
    ) -> None:
        owner = "QuantizationInfo"
        scales = parse(owner, "scale", _scales, scale)
        zeros = parse(owner, "zero_point", _zero_points, zero_point)
        axis = parse(owner, "axis", arguments.optional(arguments.integer), axis)
        if axis is None:
            if len(scales) != 1 or len(zeros) != 1:
                raise refusal(owner, "axis", "given with per-channel scales or zero points", axis)
            set_fields(self, scale=scales[0], zero_point=zeros[0], axis=None)
            return
        if len(zeros) == 1:
            zeros *= len(scales)
        elif not is_sequence(scale):
            scales *= len(zeros)
        if len(zeros) != len(scales):
            expected = f"one value, or {len(scales)} like the scales"
            raise refusal(owner, "zero_point", expected, zero_point)
        set_fields(self, scale=scales, zero_point=zeros, axis=axis)

    def __repr__(self) -> str:
        def shown(value: object) -> str:
            if isinstance(value, tuple) and len(value) > 4:
                return f"({short(value[0])}, ... {len(value)} in all)"
            return short(value)

        axis = "" if self.axis is None else f", axis={self.axis}"
        return f"QuantizationInfo({shown(self.scale)}, {shown(self.zero_point)}{axis})"


_sizes = several(or_size(arguments.integer))


def _quantization(value: Any) -> QuantizationInfo | None:
    if value is None or isinstance(value, QuantizationInfo):
        return value
    raise ExpectedError("a QuantizationInfo or None")


@dataclass(frozen=True, init=False, repr=False)
class TensorInfo(Pickled):
    """A tensor's shape, dtype and quantization, in NumPy's axis order. A size may be a `Dim`.

    ``strides`` count bytes, as NumPy's do. Without them, the tensor is dense and in C order.
    """

    shape: tuple[int, ...]
    dtype: DType
    quantization: QuantizationInfo | None
    strides: tuple[int, ...] | None

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DTypeLike,
        quantization: QuantizationInfo | None = None,
        strides: Sequence[int] | None = None,
    ) -> None:
        owner = "TensorInfo"
        set_fields(
            self,
            shape=parse(owner, "shape", _sizes, shape),
            dtype=parse(owner, "dtype", element_type, dtype),
            quantization=parse(owner, "quantization", _quantization, quantization),
            strides=None if strides is None else parse(owner, "strides", _sizes, strides),
        )
        if self.ndim > MAX_RANK or any(size < 0 for size in self.shape):
            raise refusal(owner, "shape", f"at most {MAX_RANK} sizes, none negative", shape)
        # Empty axes count as one, so that no stride can overflow either.
        if math.prod(largest(size) or 1 for size in self.shape) * self.dtype.itemsize > MAX_BYTES:
            raise refusal(owner, "shape", "that of a tensor of at most 2**46 bytes", shape)
        if quantization is not None:
            set_fields(self, quantization=self._fitted(quantization))
        if self.strides is not None:
            self._check_strides(self.strides)

    def _check_strides(self, strides: tuple[int, ...]) -> None:
        itemsize, pairs = self.dtype.itemsize, zip(self.shape, strides, strict=False)
        axes = [(largest(size), stride) for size, stride in pairs if largest(size) > 1]
        if len(strides) != self.ndim or any(stride % itemsize != 0 for _, stride in axes):
            expected = f"{self.ndim} multiples of the {itemsize} bytes of an element"
            raise refusal("TensorInfo", "strides", expected, strides)
        if sum((size - 1) * largest(abs(stride)) for size, stride in axes) > MAX_BYTES:
            raise refusal("TensorInfo", "strides", "those of at most 2**46 bytes", strides)

    def _fitted(self, quantization: QuantizationInfo) -> QuantizationInfo:
        owner, axis = "TensorInfo", quantization.axis
        if self.dtype not in (*QUANTIZED, INT32):
            expected = "uint8, int8, int16, uint16 or int32 to carry a quantization"
            raise refusal(owner, "dtype", expected, self.dtype.name)
        codes, zeros = np.iinfo(self.dtype), np.asarray(quantization.zero_point)
        if ((zeros < codes.min) | (zeros > codes.max)).any():
            expected = f"from {codes.min} to {codes.max} for {self.dtype}"
            raise refusal(owner, "zero_point", expected, quantization)
        if axis is None:
            return quantization
        if not -self.ndim <= axis < self.ndim or self.shape[axis] != zeros.size:
            expected = f"along an axis of {self.shape}, with one scale for each channel"
            raise refusal(owner, "quantization", expected, quantization)
        if axis >= 0:
            return quantization
        return QuantizationInfo(quantization.scale, quantization.zero_point, axis + self.ndim)

    @classmethod
    def of(
        cls, array: object, quantization: QuantizationInfo | None = None, *, strided: bool = False
    ) -> Self:
        """Describes an existing tensor: as if it were dense, unless ``strided``."""
        try:
            view: Any = array if is_device_array(array) else as_array(array)
        except ExpectedError as error:
            raise refusal("TensorInfo.of", "array", str(error), type(array)) from None
        has_strides = parse("TensorInfo.of", "strided", arguments.boolean, strided)
        return cls(view.shape, view.dtype, quantization, view.strides if has_strides else None)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        quantization = "" if self.quantization is None else f", {self.quantization}"
        strides = "" if self.strides is None else f", strides={self.strides}"
        return f"TensorInfo({self.shape}, {self.dtype.name!r}{quantization}{strides})"


def packed(info: TensorInfo) -> TensorInfo:
    """The info without its strides."""
    return info if info.strides is None else TensorInfo(info.shape, info.dtype, info.quantization)


def byte_strides(info: TensorInfo) -> tuple[int, ...]:
    return info.strides or dense_strides(info.shape, info.dtype.itemsize)


def layout_of(info: TensorInfo) -> Layout:
    return Layout(info.shape, byte_strides(info), info.dtype.itemsize)


def is_strided(info: TensorInfo) -> bool:
    """Whether the elements lie otherwise than those of a dense tensor."""
    if info.strides is None or not largest(info.size):
        return False
    axes = zip(info.shape, info.strides, byte_strides(packed(info)), strict=True)
    return any(largest(size) > 1 and stride != dense for size, stride, dense in axes)


def info_at(info: TensorInfo, sizes: dict[Any, Any]) -> TensorInfo:
    """The info with each Dim replaced by its value in ``sizes``."""
    if not varies(info.shape, info.strides):
        return info
    shape, strides = (x and [evaluated(n, sizes) for n in x] for x in (info.shape, info.strides))
    return TensorInfo(shape or (), info.dtype, info.quantization, strides)


@dataclass(frozen=True, init=False, repr=False)
class OutputInfo(Pickled):
    """An output whose shape is to be inferred, along with whatever is left out here."""

    dtype: DType | None
    quantization: QuantizationInfo | None

    def __init__(
        self, dtype: DTypeLike | None = None, quantization: QuantizationInfo | None = None
    ) -> None:
        set_fields(
            self,
            dtype=parse("OutputInfo", "dtype", arguments.optional(element_type), dtype),
            quantization=parse("OutputInfo", "quantization", _quantization, quantization),
        )

    def __repr__(self) -> str:
        return f"OutputInfo({short(self.dtype)}, {self.quantization})"


def is_per_channel(info: TensorInfo | OutputInfo) -> bool:
    return info.quantization is not None and info.quantization.axis is not None


def is_per_tensor(info: TensorInfo | OutputInfo) -> bool:
    return info.quantization is not None and info.quantization.axis is None


def scales(info: TensorInfo) -> NDArray[np.float32]:
    """The scale, or the scales shaped to broadcast against the tensor; 1 if it is plain."""
    scale = info.quantization.scale if info.quantization else 1
    return _along_channels(np.array(scale, np.float32), info)


def zero_points(info: TensorInfo) -> NDArray[np.int32]:
    """As `scales`, for the zero points; 0 if the tensor is plain."""
    zero_point = info.quantization.zero_point if info.quantization else 0
    return _along_channels(np.array(zero_point, np.int32), info)


def _along_channels(values: NDArray[Any], info: TensorInfo) -> NDArray[Any]:
    if info.quantization is None or info.quantization.axis is None:
        return values
    return values.reshape(values.size, *[1] * (info.ndim - 1 - info.quantization.axis))
