"""What both attention kernels get at run time. Only the sizes of a head are compiled in."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opslib._core.tensor_info import INT64
from opslib._lowering.ir.tasks.attention import MASKED, Attention
from opslib._lowering.ir.tensors import Tensor, Written
from opslib.cpu._codegen import Index, Ptr, Scalar, Vec, VectorFormula, maximum, minimum, where
from opslib.cpu._codegen.elementary import exp_nonpositive
from opslib.cpu._plan import Record


class Heads(NamedTuple):
    start: Ptr
    strides: tuple[Scalar, Scalar, Scalar]

    def offset(self, batch: Scalar, head: Scalar, row: Index) -> Scalar:
        return batch * self.strides[0] + head * self.strides[1] + self.strides[2] * row

    def row(self, batch: Scalar, head: Scalar, row: Index) -> Ptr:
        return self.start + self.offset(batch, head, row)


@dataclass
class Problem:
    """The fields of an `Attention` task."""

    query: Heads
    key: Heads
    value: Heads
    mask: Heads | None
    dst: Heads
    lengths: Ptr | None
    key_heads: Scalar
    group: Scalar
    rows: Scalar
    keys: Scalar
    scale: Scalar
    cap: VectorFormula | None
    bias: VectorFormula | None
    masked: VectorFormula
    before: Scalar
    after: Scalar
    offset: Scalar
    counts_from_end: Scalar
    fill: Scalar

    @staticmethod
    def of(task: Attention, *, writes: bool = True) -> Record:
        def heads(name: str, tensor: Tensor | Written | None) -> Record | None:
            strides = getattr(task.strides, name)
            return None if tensor is None else Record(Heads, start=tensor, strides=strides)

        return Record(
            Problem,
            **{
                name: heads(name, getattr(task, name)) for name in ("query", "key", "value", "mask")
            },
            dst=heads("dst", Written(task.dst) if writes else None),
            **{name: getattr(task.sizes, name) for name in ("key_heads", "group", "rows", "keys")},
            **{name: getattr(task, name) for name in ("lengths", "cap", "bias", "before", "after")},
            masked=MASKED,
            offset=task.offset,
            counts_from_end=int(task.counts_from_end),
            scale=np.float32(task.scale),
            fill=np.float32(task.fill),
        )

    def place(self, batch: Scalar, key_head: Scalar, row: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        """The batch, the head and the query of one of a group's rows."""
        return batch, key_head * self.group + row % self.group, row // self.group

    def visible(self, batch: Scalar, query: Scalar) -> tuple[Scalar, Scalar]:
        """The first key that a query sees, and the end of them. Neither falls as queries rise."""
        valid = self.keys
        if self.lengths is not None:
            valid = clamped(self.lengths[batch].to(INT64), self.keys)
        position = query + self.offset + valid * self.counts_from_end
        return clamped(position - self.before, valid), clamped(position + self.after + 1, valid)

    def average(self, sums: Vec, weight: Vec) -> Vec:
        return where(weight.eq(0), self.fill, sums / weight)


def clamped(x: Scalar, most: Index) -> Scalar:
    return minimum(maximum(x, 0), most)


def rebased(old_peak: Vec, peak: Vec) -> tuple[Vec, Vec]:
    """What to subtract from a block's scores, and the factor for the sums of earlier blocks."""
    # While all scores are -inf, subtracting their peak would give NaN.
    base = where(peak.eq(-math.inf), 0, peak)
    return base, exp_nonpositive(old_peak - base)
