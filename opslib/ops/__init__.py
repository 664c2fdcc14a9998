"""The operators: frozen descriptions of what to compute, which any backend can configure."""

from opslib._core.operator import Operator as Operator
from . import (
    attention,
    blocks,
    detection,
    elementwise,
    graph,
    indexing,
    movement,
    normalization,
    pooling,
    products,
    reductions,
    resampling,
)
from .attention import *  # noqa: F403
from .blocks import *  # noqa: F403
from .detection import *  # noqa: F403
from .elementwise import *  # noqa: F403
from .graph import *  # noqa: F403
from .indexing import *  # noqa: F403
from .movement import *  # noqa: F403
from .normalization import *  # noqa: F403
from .pooling import *  # noqa: F403
from .products import *  # noqa: F403
from .reductions import *  # noqa: F403
from .resampling import *  # noqa: F403

_MODULES = (
    attention,
    blocks,
    detection,
    elementwise,
    graph,
    indexing,
    movement,
    normalization,
    pooling,
    products,
    reductions,
    resampling,
)
__all__ = sorted({"Operator"}.union(*(module.__all__ for module in _MODULES)))
