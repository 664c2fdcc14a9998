"""The strategies and tolerances, by family. Importing a family registers them."""

from . import (  # noqa: F401
    attention,
    blocks,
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
