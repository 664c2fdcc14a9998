"""A benchmark case, and a contender's way of running it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opslib import OutputInfo, TensorInfo, ops, reference

Array = NDArray[Any]


@dataclass
class Case:
    name: str
    op: ops.Operator
    infos: dict[str, TensorInfo | OutputInfo]
    constants: tuple[str, ...] = ()
    # Multiplications and additions, for a case that is bound by them and not by memory.
    flops: int = 0
    given: dict[str, Array] = field(default_factory=dict)

    @cached_property
    def inputs(self) -> dict[str, Array]:
        rng = np.random.default_rng(0)
        return {
            slot: self.given[slot] if slot in self.given else _random(rng, slot, info)
            for slot, info in self.infos.items()
            if isinstance(info, TensorInfo) and slot != "dst"
        }

    @cached_property
    def expected(self) -> dict[str, Array]:
        return reference.run(self.op, self.inputs, **self.infos)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.inputs.values(), *self.expected.values()))

    def accepts(self, answer: Array) -> bool:
        """Whether the first output is right: integers to one step, floats to 1e-4 of the range."""
        expected = next(iter(self.expected.values()))
        if answer.shape != expected.shape:
            return False
        exact = expected.astype(np.float64)
        allowed = 1e-4 * np.abs(exact).max() if expected.dtype.kind == "f" else 1
        return bool(np.abs(answer - exact).max() <= allowed)


def _random(rng: np.random.Generator, slot: str, info: TensorInfo) -> Array:
    if info.dtype.kind == "f":
        return rng.standard_normal(info.shape, np.float32).astype(info.dtype)
    codes = np.iinfo(np.int8 if slot == "bias" else info.dtype)
    return rng.integers(codes.min + 1, codes.max + 1, info.shape).astype(info.dtype)


@dataclass
class ModelCase:
    """A model file, with the largest and the mean distance allowed from its first output."""

    name: str
    path: Path
    inputs: dict[str, Array]
    expected: Array
    allowed: tuple[float, float]

    def accepts(self, answer: Array) -> bool:
        distance = np.abs(answer - self.expected)
        return bool(distance.max() <= self.allowed[0] and distance.mean() <= self.allowed[1])


class Entry(NamedTuple):
    """``run`` is what is timed. ``answer`` gives its first output in the case's own layout."""

    run: Callable[[], object]
    answer: Callable[[], Array]
