"""The operators that make a tensor from their parameters."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import DTypeLike

from opslib._core.arguments import (
    boolean,
    choice,
    finite,
    non_negative,
    optional,
    positive_finite,
    several,
)
from opslib._core.operator import Infos, Operator, Slots, parameter
from opslib._core.sizes import or_size
from opslib._core.tensor_info import (
    FLOAT32,
    FLOATS,
    INT64,
    UINT64,
    OutputInfo,
    TensorInfo,
    element_type,
)
from ._checks import fill_value, names, require_movable, require_storable, require_type
from ._sliding import Pair, pair
from .resampling import size_pair

__all__ = ["Fill", "PriorBoxes", "Random"]

_shape = several(or_size(non_negative))


@dataclass(frozen=True, repr=False)
class Fill(Operator):
    """A tensor that has the real ``value`` throughout. It has no input."""

    shape: Sequence[int] = parameter(_shape)
    value: float = parameter(fill_value, 0)
    _: KW_ONLY
    dtype: DTypeLike = parameter(element_type, "float32")

    _slots = Slots(inputs=())

    def _infer(self, dst: OutputInfo) -> Infos:
        require_movable(self, "dst", info := TensorInfo(self.shape, self.dtype, dst.quantization))
        require_storable(self, "value", self.value, info)
        return {"dst": info}


Distribution = Literal["uniform", "normal"]
# These are the constants of SplitMix64: its increment, and its rounds of shift and factor.
SEED_STEP = 0x9E3779B97F4A7C15
MIXING = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)


@dataclass(frozen=True, repr=False)
class Random(Operator):
    """``offset + scale * draw``, for draws that are uniform in [0, 1) or standard normal.

    An element depends only on its position and on the input ``seed``, one 64-bit integer.
    """

    distribution: Distribution = parameter(choice(get_args(Distribution)))
    shape: Sequence[int] = parameter(_shape)
    _: KW_ONLY
    offset: float = parameter(finite, 0.0)
    scale: float = parameter(finite, 1.0)
    dtype: DTypeLike = parameter(element_type, "float32")

    _slots = Slots(inputs=("seed",))

    def _infer(self, seed: TensorInfo, dst: OutputInfo) -> Infos:
        require_type(self, "seed", seed, plain=(INT64, UINT64), quantized=())
        if seed.size != 1:
            raise self._error("seed", expected="a single number", got=seed)
        if self.dtype not in FLOATS:
            raise self._error("dtype", expected=names(FLOATS), got=self.dtype)
        return {"dst": TensorInfo(self.shape, self.dtype)}

    def _highest(self) -> float:
        """Rounding must not carry a uniform number up to the end of its range."""
        if self.distribution != "uniform" or self.scale <= 0:
            return math.inf
        with np.errstate(over="ignore"):
            start, end = np.array([self.offset, self.offset + self.scale]).astype(self.dtype)
        return float(np.nextafter(end, start)) if np.isfinite(float(end)) else math.inf


@dataclass(frozen=True, repr=False)
class PriorBoxes(Operator):
    """SSD's default boxes for each cell of a ``plane``, as fractions of an ``image``.

    ``dst`` is (2, cells * boxes * 4): the corners x1, y1, x2, y2, and then their ``variances``.
    Each of ``min_sizes`` gives a square, a second one whose side is the geometric mean with its
    entry in ``max_sizes``, and a box for each aspect ratio and, with ``flip``, its reciprocal.
    """

    plane: Pair = parameter(size_pair)
    image: Pair = parameter(pair)
    _: KW_ONLY
    min_sizes: Sequence[float] = parameter(several(positive_finite))
    max_sizes: Sequence[float] = parameter(several(positive_finite), ())
    aspect_ratios: Sequence[float] = parameter(several(positive_finite), ())
    flip: bool = parameter(boolean, True)
    clip: bool = parameter(boolean, False)
    variances: Sequence[float] = parameter(several(positive_finite, 4), 0.1)
    steps: Sequence[float] | None = parameter(optional(several(positive_finite, 2)), None)
    offset: float = parameter(finite, 0.5)

    _slots = Slots(inputs=())

    def _sides(self) -> list[tuple[float, float]]:
        """The width and the height of each box of a cell."""
        ratios, sides = [1.0], []
        for ratio in self.aspect_ratios:
            if not any(math.isclose(ratio, known, abs_tol=1e-6) for known in ratios):
                ratios += [ratio, 1 / ratio][: 1 + self.flip]
        for n, size in enumerate(self.min_sizes):
            squares = size, *(math.sqrt(size * most) for most in self.max_sizes[n : n + 1])
            sides += [(side, side) for side in squares]
            sides += [(size * math.sqrt(x), size / math.sqrt(x)) for x in ratios[1:]]
        return sides

    def _steps(self) -> Sequence[float]:
        pairs = zip(pair(self.image), size_pair(self.plane), strict=True)
        return self.steps or [size / max(cells, 1) for size, cells in pairs]

    def _infer(self, dst: OutputInfo) -> Infos:
        if len(self.max_sizes) not in (0, len(self.min_sizes)):
            raise self._error(
                "max_sizes", expected="as many as min_sizes, or none", got=self.max_sizes
            )
        return {
            "dst": TensorInfo(
                (2, math.prod(size_pair(self.plane)) * len(self._sides()) * 4), FLOAT32
            )
        }
