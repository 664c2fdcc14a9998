"""The tasks of softmax and the normalizations.

Each sees its input as (outer, length, inner), and works on its *lines*, along the middle axis.
"""

from dataclasses import dataclass
from typing import NamedTuple

from opslib._core.tensor_info import FLOAT32, FLOAT64
from ..formulas.tracing import Expr, Formula, literal, trace, where
from ..tensors import Tensor


def _is_rows(lines: Tensor) -> bool:
    return lines.shape[2] == 1 == lines.steps[1]


@dataclass(frozen=True)
class Softmax:
    """Softmax of ``beta * src`` along the middle of three axes, stored through ``finish``."""

    src: Tensor
    dst: Tensor
    beta: float
    log: bool
    finish: Formula

    runs_in_place = True

    def takes(self, field: str, tensor: Tensor) -> bool:
        return field in ("src", "dst") and _is_rows(tensor)


def unit_of(mean: Expr, gain: Expr) -> Expr:
    """The power of two by which to scale ``x`` and ``mean`` in ``(x - mean) * gain``.

    It keeps their difference, and the gain divided by it, within the normal range of float32.
    For ordinary data it is 1.
    """
    mean, gain, one = abs(mean), abs(gain), literal(1, FLOAT32)
    unit = where(gain > 2.0**100, 2.0**90, where(gain > 2.0**30, 2.0**30, one))
    unit = where(mean < 2.0**27, unit, one)
    unit = where(mean > 2.0**100, 0.25, unit)
    return where((gain < 2.0**-100) & (gain > 0), 2.0**-100, unit)


UNIT = trace(unit_of, FLOAT64, FLOAT64)


class Statistics(NamedTuple):
    """How some elements are standardized: ``(load(element) - mean) * factor(squares)``.

    ``squares`` is the float64 sum of the squared deviations from the mean. The mean is taken as
    zero unless ``center``. ``load`` gives float32, and ``factor`` float64.
    """

    load: Formula
    center: bool
    factor: Formula


@dataclass(frozen=True)
class Standardization:
    """``dst = finish(standardized element * scale + bias)``, by the statistics of each line.

    The weights are float32, (period, runs), and need an inner size of one. Line ``n`` uses row
    ``n % period``, and each weight of that row applies to ``length / runs`` consecutive elements.

    The elements are those of the one source, unless there is a formula to ``combine`` the sources.
    The inner size is then one, and a source may be a single value, or fewer lines that repeat.
    If there is a tensor ``kept``, it gets the combined elements.
    """

    sources: tuple[Tensor, ...]
    dst: Tensor
    statistics: Statistics
    finish: Formula
    scale: Tensor | None = None
    bias: Tensor | None = None
    combine: Formula | None = None
    kept: Tensor | None = None

    runs_in_place = True

    def takes(self, field: str, tensor: Tensor) -> bool:
        return field in ("sources", "dst", "kept") and _is_rows(tensor)

    @property
    def weights_shape(self) -> tuple[int, ...]:
        weights = self.scale or self.bias
        return weights.shape if weights else (1, self.dst.shape[1])


class Spacing(NamedTuple):
    """Where a tensor has the elements for each place on the outer axis of some lines."""

    pitch: int
    # After this many places it starts again, or never if None.
    period: int | None
    is_single: bool

    @staticmethod
    def of(tensor: Tensor, lines: Tensor) -> "Spacing":
        outer, length, _ = tensor.shape
        period = None if outer in (1, lines.shape[0]) else outer
        return Spacing(0 if outer == 1 else tensor.steps[0], period, length != lines.shape[1])


class Coefficients(NamedTuple):
    """``(element * unit + origin) * gain + shift``, in float32. See `unit_of`."""

    unit: Tensor
    origin: Tensor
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
    """``dst = finish(element, sum of the squares near it on its line)``, both as float32.

    That holds where the sum lies within ``safe_squares``. Elsewhere some step might leave the range
    of float32, so the sum is found in float64 and given to ``wide_finish``.
    """

    src: Tensor
    dst: Tensor
    before: int
    after: int
    finish: Formula
    safe_squares: tuple[float, float]
    wide_finish: Formula
