"""The tasks of attention and its cache."""

from dataclasses import dataclass
from typing import NamedTuple

from opslib._core.arrays import Array
from opslib._core.tensor_info import FLOAT32
from opslib.ops.attention import HIDING
from ..formulas.tracing import Formula, trace, where
from ..tensors import Tensor, strides_in

# Stands for a reach without limit. Positions and lengths are below 2**31.
UNLIMITED = 2**33

MASKED = trace(lambda score, bias: where(bias < HIDING, bias, score + bias), FLOAT32, FLOAT32)


class Sizes(NamedTuple):
    batch: int
    key_heads: int
    # The query heads that share one head of keys and values.
    group: int
    queries: int
    keys: int
    size: int
    value_size: int

    @property
    def rows(self) -> int:
        """The queries of a whole group. Row ``r`` is query ``r // group`` of head ``r % group``."""
        return self.group * self.queries

    @property
    def flops(self) -> int:
        return (
            2 * self.batch * self.key_heads * self.rows * self.keys * (self.size + self.value_size)
        )


class Strides(NamedTuple):
    """For each tensor, the elements from one batch, head and row to the next. Rows are dense."""

    query: tuple[int, ...]
    key: tuple[int, ...]
    value: tuple[int, ...]
    mask: tuple[int, ...]
    dst: tuple[int, ...]


@dataclass(frozen=True)
class Attention:
    """Averages the values by the softmax of ``MASKED(cap(scale * query . key), bias(mask))``.

    Query ``i`` sees the valid keys from ``p - before`` to ``p + after``, where ``p`` is
    ``i + offset``, plus the number of valid keys if ``counts_from_end``. A row whose scores are all
    -inf becomes ``fill``. Keys and values beyond ``lengths`` are never read.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    lengths: Tensor | None
    dst: Tensor
    sizes: Sizes
    scale: float
    cap: Formula | None
    bias: Formula | None
    before: int
    after: int
    offset: int
    counts_from_end: bool
    fill: float

    @property
    def strides(self) -> Strides:
        tensors = (getattr(self, field) for field in Strides._fields)
        return Strides(*(strides_in(x, 4)[:3] if x else (0, 0, 0) for x in tensors))

    def takes(self, field: str, tensor: Tensor) -> bool:
        return field != "lengths" and tensor.has_dense_rows


@dataclass(frozen=True)
class RowUpdate:
    """Copies ``src``, then writes ``rows`` over it from each batch's position on.

    All three are (batch, planes, length, width). ``dst`` may be longer than ``src``, by ``fill``.
    Rows beyond it are dropped, unless it ``wraps``. In place, nothing but the rows is touched.
    """

    src: Tensor
    rows: Tensor
    positions: Tensor
    dst: Tensor
    fill: Array
    wraps: bool

    runs_in_place = True

    def takes(self, field: str, tensor: Tensor) -> bool:
        return field == "rows" and tensor.has_dense_rows
