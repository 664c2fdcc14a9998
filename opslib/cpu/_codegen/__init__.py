"""A small typed vector language over llvmlite. Only this package touches LLVM."""

from .control import Span, Var, cases, loop, loop_while, when
from .formulas import VectorFormula
from .memory import Ptr, Strip, overlapping_strips, strips
from .session import current_target
from .target import Target
from .values import Index, Scalar, Vec, concat, maximum, minimum, multiply_add, where

__all__ = [
    "Index",
    "Ptr",
    "Scalar",
    "Span",
    "Strip",
    "Target",
    "Var",
    "Vec",
    "VectorFormula",
    "cases",
    "concat",
    "current_target",
    "loop",
    "loop_while",
    "maximum",
    "minimum",
    "multiply_add",
    "overlapping_strips",
    "strips",
    "when",
    "where",
]
