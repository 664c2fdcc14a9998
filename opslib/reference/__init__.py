"""Every operator in plain NumPy, in float64 or int64: slow, and easy to trust.

It shares the operators' rules with the backends, and none of their arithmetic.
"""

from . import (  # noqa: F401
    attention,
    blocks,
    control,
    creation,
    custom,
    detection,
    elementwise,
    indexing,
    movement,
    normalization,
    pooling,
    products,
    recurrent,
    reductions,
    regrouping,
    resampling,
    sampling,
    scatter,
    selection,
    spectral,
)
from ._run import run

__all__ = ["run"]
