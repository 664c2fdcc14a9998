"""For each operator, a function that draws a valid case for a given dtype."""

from . import (  # noqa: F401
    detection,
    elementwise,
    graphs,
    indexing,
    movement,
    normalization,
    pooling,
    products,
    reductions,
    resampling,
)
