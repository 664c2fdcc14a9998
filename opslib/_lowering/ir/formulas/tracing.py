"""Element-wise formulas: written once as Python arithmetic, then run by any backend.

A function of `Expr` values is traced into a `Formula`. A backend supplies the primitives, and
so turns the same formula into a vector loop, a fused epilogue or a table.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from opslib._core.arrays import Array
from opslib._core.sizes import Size
from opslib._core.tensor_info import BOOL, DType

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Expr:
    """A typed element. Python numbers take the type of the value they meet."""

    primitive: str
    dtype: DType
    operands: tuple["Expr", ...] = ()
    payload: Any = None

    def apply(self, primitive: str, *others: "Operand", dtype: DType | None = None) -> "Expr":
        """Applies a primitive, such as "exp". ``cpu/_codegen/formulas.py`` lists them all."""
        operands = (self, *(literal(other, self.dtype) for other in others))
        return Expr(primitive, self.dtype if dtype is None else dtype, operands)

    def to(self, dtype: DType) -> "Expr":
        """Converts as C does: the value must be in range, unless both types are integers."""
        return self if dtype == self.dtype else self.apply("convert", dtype=dtype)

    def bits_as(self, dtype: DType) -> "Expr":
        return self.apply("bits_as", dtype=dtype)

    def eq(self, other: "Operand") -> "Expr":
        return self.apply("equal", other, dtype=BOOL)

    def __lt__(self, other: "Operand") -> "Expr":
        return self.apply("less", other, dtype=BOOL)

    def __gt__(self, other: "Operand") -> "Expr":
        return literal(other, self.dtype) < self

    def __add__(self, other: "Operand") -> "Expr":
        return self.apply("add", other)

    def __sub__(self, other: "Operand") -> "Expr":
        return self.apply("subtract", other)

    def __rsub__(self, other: float) -> "Expr":
        return literal(other, self.dtype) - self

    def __mul__(self, other: "Operand") -> "Expr":
        return self.apply("multiply", other)

    def __truediv__(self, other: "Operand") -> "Expr":
        return self.apply("divide", other)

    def __rtruediv__(self, other: float) -> "Expr":
        return literal(other, self.dtype) / self

    def __and__(self, other: "Operand") -> "Expr":
        return self.apply("and", other)

    def __or__(self, other: "Operand") -> "Expr":
        return self.apply("or", other)

    def __xor__(self, other: "Operand") -> "Expr":
        return self.apply("xor", other)

    def __lshift__(self, other: "Operand") -> "Expr":
        return self.apply("shift_left", other)

    def __rshift__(self, other: "Operand") -> "Expr":
        return self.apply("shift_right", other)

    def __invert__(self) -> "Expr":
        return self ^ (True if self.dtype == BOOL else -1)

    def __neg__(self) -> "Expr":
        return self.apply("negate")

    def __abs__(self) -> "Expr":
        return self.apply("abs")

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on an element; use where()")

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Expr | float


RELATIONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "equal": Expr.eq,
    "not_equal": lambda a, b: ~a.eq(b),
    "less": operator.lt,
    "less_equal": lambda a, b: (a < b) | a.eq(b),
    "greater": operator.gt,
    "greater_equal": lambda a, b: (a > b) | a.eq(b),
}


def literal(value: Operand, dtype: DType) -> Expr:
    """A number that is compiled into the code."""
    return value if isinstance(value, Expr) else Expr("literal", dtype, payload=value)


class VaryingSetting(NamedTuple):
    """A setting that each run works out from its sizes."""

    value: int
    dtype: DType


def setting(value: float | Array, dtype: DType) -> Expr:
    """A number or table that is passed as data, so that other values share the code."""
    payload = VaryingSetting(value, dtype) if isinstance(value, Size) else np.array(value, dtype)
    return Expr("setting", dtype, payload=payload)


def where(condition: Expr, then: Operand, otherwise: Operand) -> Expr:
    dtype = next(value.dtype for value in (then, otherwise) if isinstance(value, Expr))
    return Expr("where", dtype, (condition, literal(then, dtype), literal(otherwise, dtype)))


def at_least(x: Expr, low: Operand) -> Expr:
    """NaN stays NaN, here and in the two below."""
    low = literal(low, x.dtype)
    return where(x < low, low, x)


def at_most(x: Expr, high: Operand) -> Expr:
    high = literal(high, x.dtype)
    return where(high < x, high, x)


def clamp(x: Expr, low: Operand, high: Operand) -> Expr:
    return at_most(at_least(x, low), high)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first."""
    result = literal(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = result.apply("multiply_add", x, coefficient)
    return result


def fitted(primitive: str, x: Expr, fit: Expr) -> Expr:
    """A function of ``x``, such as erf, that kernels compute by the approximation ``fit``."""
    return Expr(primitive, x.dtype, (x,), payload=fit)


class Instruction(NamedTuple):
    primitive: str
    dtype: DType
    operands: tuple[int, ...]
    # A literal's value, or the position of an input or of a setting.
    payload: Any


@dataclass(frozen=True)
class Formula:
    """Straight-line code, of which the last instruction is the result, and its settings."""

    code: tuple[Instruction, ...]
    settings: tuple[Array | VaryingSetting, ...]
    inputs: tuple[DType, ...]

    @property
    def dtype(self) -> DType:
        return self.code[-1].dtype


_COSTS = {"input": 0, "setting": 0, "literal": 0, "bits_as": 0, "where": 0}
_COSTS |= {
    "exp": 18,
    "expm1": 19,
    "log": 26,
    "log1p": 33,
    "sin": 20,
    "cos": 20,
    "power": 90,
    "integer_power": 30,
    "quotient": 12,
    "remainder": 50,
    "tanh": 13,
    "round_to_byte": 3,
    "divide_to_byte": 7,
    "rescale_to_byte": 6,
    "exp_nonpositive": 12,
    "one_plus_exp": 12,
    "gaussian": 9,
    "expm1_nonpositive": 12,
    "look_up": 48,
}


def cost(code: Sequence[Instruction]) -> int:
    """Roughly the machine instructions that the code takes."""
    return sum(_COSTS.get(instruction.primitive, 1) for instruction in code)


def trace(function: Callable[..., Expr], *dtypes: DType, exact: bool = False) -> Formula:
    """Records ``function``. With ``exact``, `fitted` functions are not replaced by their fits."""
    code: list[Instruction] = []
    settings: list[Array | VaryingSetting] = []
    positions: dict[Expr, int] = {}

    def resolved(expr: Expr) -> Expr:
        return expr.payload if isinstance(expr.payload, Expr) and not exact else expr

    inputs = (Expr("input", dtype, payload=n) for n, dtype in enumerate(dtypes))
    pending = [resolved(function(*inputs))]
    while pending:
        expr, payload = pending[-1], pending[-1].payload
        operands = list(map(resolved, expr.operands))
        if missing := [operand for operand in operands if operand not in positions]:
            pending += reversed(missing)
        elif pending.pop() not in positions:
            if expr.primitive == "setting":
                settings.append(payload)
                payload = len(settings) - 1
            positions[expr] = len(code)
            sources = tuple(positions[operand] for operand in operands)
            code.append(Instruction(expr.primitive, expr.dtype, sources, payload))
    return Formula(tuple(code), tuple(settings), dtypes)


def evaluate(
    code: Sequence[Instruction],
    primitives: Mapping[str, Callable[..., T]],
    settings: Sequence[T],
    inputs: Sequence[T],
) -> T:
    """Runs the code on a backend's own kind of value."""
    values: list[T] = []
    for primitive, dtype, positions, payload in code:
        operands = [values[position] for position in positions]
        if primitive in ("input", "setting"):
            values.append((inputs if primitive == "input" else settings)[payload])
        elif primitive == "literal":
            values.append(primitives[primitive](payload, dtype))
        elif primitive in ("convert", "bits_as") or primitive.endswith("_to_byte"):
            values.append(primitives[primitive](*operands, dtype))
        else:
            values.append(primitives[primitive](*operands))
    return values[-1]
