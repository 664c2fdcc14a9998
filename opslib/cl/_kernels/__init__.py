"""The kernels, by family. Importing one registers the functions that plan its tasks."""

from . import (  # noqa: F401
    attention,
    blocks,
    control,
    custom,
    detection,
    elementwise,
    indexing,
    movement,
    normalization,
    pooling,
    products,
    reductions,
    resampling,
    sampling,
    scatter,
)
