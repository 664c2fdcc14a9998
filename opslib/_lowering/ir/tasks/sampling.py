"""The task of sampling at any positions."""

from dataclasses import dataclass

from ..tensors import Tensor


@dataclass(frozen=True)
class WeightedRows:
    """``dst[s, n]`` is the sum over ``t`` of ``weights[t, n] * src[s, rows[t, n]]``, in float32.

    ``src`` and ``dst`` are (sets, rows, width). ``rows`` are int32, and a term with -1 is left out.
    """

    src: Tensor
    rows: Tensor
    weights: Tensor
    dst: Tensor
