"""The rules that turn each operator into tasks. Importing a family registers its rules."""

from . import (  # noqa: F401
    attention,
    blocks,
    detection,
    elementwise,
    indexing,
    movement,
    normalization,
    pooling,
    products,
    reductions,
    resampling,
)
