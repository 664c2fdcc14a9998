"""The geometry of sliding windows, shared by convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from opslib._core.arguments import ExpectedError, choice, non_negative, positive, several
from opslib._core.arrays import ceil_div
from opslib._core.operator import Operator
from opslib._core.sizes import (
    indicator,
    largest,
    or_size,
    require_fixed,
    size_max,
    size_min,
    varies,
)

Pair = int | Sequence[int]
Padding = int | Sequence[int] | Sequence[Sequence[int]] | Literal["same", "valid"]

pair = several(positive, 2)


def padding_form(value: Any, axes: int = 2) -> str | tuple[tuple[int, ...], ...]:
    try:
        if isinstance(value, str):
            return "same" if choice(("same", "valid"))(value) == "same" else ((0, 0),) * axes
        return several(several(or_size(non_negative), 2), axes)(value)
    except ExpectedError:
        forms = "(h, w) or ((top, bottom), (left, right))"
        forms = forms if axes == 2 else "(d, h, w) or a (before, after) pair for each of those"
        raise ExpectedError(f"'same', 'valid', or sizes from 0 up: n, {forms}") from None


@dataclass(frozen=True)
class Axis:
    """One spatial axis: tap ``t`` of output ``i`` reads ``i * stride - before + t * dilation``."""

    size: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        """Cells from a window's first tap to its last."""
        return self.dilation * (self.taps - 1) + 1

    @property
    def leaves_input(self) -> bool:
        """Whether any tap may fall outside the input."""
        excess = self.start(self.outputs - 1) + self.reach - self.size
        return largest(self.before) > 0 or largest(excess) > 0

    @property
    def varies(self) -> bool:
        return varies(self.size, self.outputs)

    def start(self, output: int) -> int:
        return output * self.stride - self.before

    def real_taps(self, output: int) -> range:
        """The taps of one window that fall inside the input."""
        first = max(0, ceil_div(-self.start(output), self.dilation))
        return range(first, min(self.taps, ceil_div(self.size - self.start(output), self.dilation)))


def slide(
    op: Operator,
    sizes: Sequence[int],
    taps: Sequence[int],
    *,
    stride: Any,
    dilation: Any,
    padding: Any,
    ceil_mode: bool = False,
) -> tuple[Axis, ...]:
    """The spatial axes, from parameters in their canonical forms."""

    def axis(index: int) -> Axis:
        size, step = sizes[index], stride[index]
        reach = dilation[index] * (taps[index] - 1) + 1
        if padding == "same":
            total = size_max(0, (ceil_div(size, step) - 1) * step + reach - size)
            before, after = total // 2, total - total // 2
        else:
            before, after = padding[index]
        room = size + before + after - reach
        outputs = (ceil_div(room, step) if ceil_mode else room // step) + 1
        # The last window is dropped if it would start beyond the input.
        if ceil_mode and largest(after) <= reach:
            outputs = ceil_div(size + before + size_min(after - reach + step, 0), step)
        elif ceil_mode:
            outputs -= indicator((outputs - 1) * step - (size + before) + 1)
        if outputs < 1:
            side = ("deep", "high", "wide")[index - len(sizes)]
            expected = f"at least as {side} as the window, {reach}, once padded"
            raise op._error("src", expected=expected, got=size + before + after)
        return Axis(size, outputs, taps[index], step, dilation[index], before, after)

    return tuple(map(axis, range(len(sizes))))


def require_one_dimension(rows: Axis, columns: Axis) -> None:
    """A length may vary if the other axis is a single cell. An image's sides may not."""
    for axis, other in (rows, columns), (columns, rows):
        require_fixed(axis.taps)
        if (other.size, other.outputs, other.taps) != (1, 1, 1):
            require_fixed(axis.size, axis.outputs)
