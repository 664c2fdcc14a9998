"""The task of an operator that brings its own kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opslib._core.arguments import ExpectedError, integer, is_sequence
from opslib._core.operator import Infos
from opslib._core.sizes import Size
from opslib.ops.custom import CustomOperator
from ..tensors import Tensor


@dataclass(frozen=True)
class Custom:
    """``names`` are the slots of the ``sources`` and then of ``dst``."""

    op: CustomOperator
    names: tuple[str, ...]
    sources: tuple[Tensor, ...]
    dst: tuple[Tensor, ...]
    # For a backend that the operator has no kernel for, this adds its expansion to the plan.
    # It takes the plan, the task, and a phrase for what is missing.
    expand: Callable[[Any, "Custom", str], None]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self.sources + self.dst, strict=True))

    @property
    def infos(self) -> Infos:
        return {slot: tensor.info for slot, tensor in self.tensors.items()}

    def replaceable_by(self, target: Tensor) -> list[Tensor]:
        """The sources whose memory an output may take."""
        tensors = self.tensors
        return [tensors[a] for a, b in self.op._in_place(self.infos) if tensors[b] == target]


def scalar_arguments(values: Any) -> tuple[Any, ...]:
    """Parses the numbers for a user's kernel. Each becomes a Size, or a scalar of 32 or 64 bits."""
    if not is_sequence(values):
        raise ExpectedError("a sequence of numbers")
    return tuple(map(_scalar, values))


def _scalar(value: Any) -> Any:
    if isinstance(value, Size):
        return value
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        wider = np.float32 if value.dtype.kind == "f" else np.int32
        return value if value.itemsize >= 4 else wider(value)
    if isinstance(value, float):
        return np.float32(value)
    if isinstance(value, int):
        return np.int64(integer(int(value)))
    raise ExpectedError("a sequence of numbers")
