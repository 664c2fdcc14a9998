"""The rules that turn each operator into tasks. Importing a family registers its rules."""

from . import (  # noqa: F401
    attention,
    blocks,
    control,
    creation,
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
    volumes,
)
