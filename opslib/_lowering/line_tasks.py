"""The tasks of the normalizations and of running sums.

Each sees ``src`` as (outer, length, inner), and works on its *lines*: those along the middle axis.
"""

from dataclasses import dataclass
from typing import NamedTuple

from .._tensor_info import DType
from .formula import Formula
from .plan import Tensor


class Statistics(NamedTuple):
    """How some elements are standardized: ``(load(element) - mean) * factor(squares)``.

    ``squares`` is the float64 sum of the squared deviations from the mean. The mean is taken as
    zero unless ``center``. Both formulas give float32.
    """

    load: Formula
    center: bool
    factor: Formula


@dataclass(frozen=True)
class Standardization:
    """``dst = finish(standardized element * scale + bias)``, by the statistics of each line.

    The weights are float32, (period, runs), and need an inner size of one. Lines take their rows in
    turn, and each weight of a row serves an equal run of the line.
    """

    src: Tensor
    dst: Tensor
    statistics: Statistics
    finish: Formula
    scale: Tensor | None = None
    bias: Tensor | None = None

    @property
    def weights_shape(self) -> tuple[int, ...]:
        weights = self.scale or self.bias
        return weights.shape if weights else (1, self.src.shape[1])


class Coefficients(NamedTuple):
    """``(element - mean) * gain + shift``, in float32."""

    mean: Tensor
    gain: Tensor
    shift: Tensor


@dataclass(frozen=True)
class GroupStatistics:
    """The coefficients that standardize, scale and bias each line, by the statistics of its group.

    A line is one of the ``channels`` of an image, and a group is ``width`` lines in a row. The
    inner size is ``channels`` or one. The weights are float32, one a channel.
    """

    src: Tensor
    dst: Coefficients
    statistics: Statistics
    channels: int
    width: int
    scale: Tensor | None
    bias: Tensor | None


@dataclass(frozen=True)
class Response:
    """``dst = finish(element, sum of the squares near it on its line)``, both as float32."""

    src: Tensor
    dst: Tensor
    before: int
    after: int
    finish: Formula


@dataclass(frozen=True)
class Scan:
    """Running sums along each line, accumulated as ``total``."""

    src: Tensor
    dst: Tensor
    total: DType
    exclusive: bool
    reverse: bool
