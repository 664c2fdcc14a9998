"""The operators: frozen descriptions of what to compute, which any backend can configure."""

from opslib._core.operator import Operator as Operator
from . import (
    attention,
    blocks,
    control,
    creation,
    custom,
    detection,
    elementwise,
    graph,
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
from .attention import *  # noqa: F403
from .blocks import *  # noqa: F403
from .control import *  # noqa: F403
from .creation import *  # noqa: F403
from .custom import *  # noqa: F403
from .detection import *  # noqa: F403
from .elementwise import *  # noqa: F403
from .graph import *  # noqa: F403
from .indexing import *  # noqa: F403
from .movement import *  # noqa: F403
from .normalization import *  # noqa: F403
from .pooling import *  # noqa: F403
from .products import *  # noqa: F403
from .recurrent import *  # noqa: F403
from .reductions import *  # noqa: F403
from .regrouping import *  # noqa: F403
from .resampling import *  # noqa: F403
from .sampling import *  # noqa: F403
from .scatter import *  # noqa: F403
from .selection import *  # noqa: F403
from .spectral import *  # noqa: F403
from .volumes import *  # noqa: F403

_MODULES = (
    attention,
    blocks,
    control,
    creation,
    custom,
    detection,
    elementwise,
    graph,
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
__all__ = sorted({"Operator"}.union(*(module.__all__ for module in _MODULES)))
