"""The primitives of element-wise formulas, on CPU vectors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from opslib._core.tensor_info import DType
from opslib._lowering.ir.formulas.tracing import Instruction, cost, evaluate
from . import division, elementary, narrowing, trigonometry
from .literals import literals_for
from .shuffles import Table
from .values import Vec, multiply_add, where

_PRIMITIVES: dict[str, Callable[..., Vec]] = {
    "convert": Vec.to,
    "bits_as": Vec.bits_as,
    "where": where,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "multiply_add": multiply_add,
    "divide": operator.truediv,
    # Its divisor is of a moderate size, and a GPU may be off by a few ulp.
    "near_divide": operator.truediv,
    "quotient": division.quotient,
    "remainder": division.remainder,
    "power": elementary.power,
    "integer_power": elementary.integer_power,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tanh": elementary.tanh,
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "round": lambda x: x.intrinsic("roundeven"),
    "negate": operator.neg,
    "abs": abs,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "less": operator.lt,
    "equal": Vec.eq,
    "maximum": elementary.strict_maximum,
    "minimum": elementary.strict_minimum,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "copy_sign": lambda size, sign: size.intrinsic("copysign", sign),
    "exp": elementary.exp,
    "expm1": elementary.expm1,
    "log": elementary.log,
    "log1p": elementary.log1p,
    "gaussian": elementary.gaussian,
    "one_plus_exp": elementary.one_plus_exp,
    "exp_nonpositive": elementary.exp_nonpositive,
    "expm1_nonpositive": elementary.expm1_nonpositive,
    "log1p_unit": elementary.log1p_unit,
    "look_up": operator.getitem,
    "saturate_to_byte": narrowing.saturate_to_byte,
    "round_to_byte": narrowing.round_to_byte,
    "divide_to_byte": narrowing.divide_to_byte,
    "rescale_to_byte": narrowing.rescale_to_byte,
}


class VectorFormula:
    """A formula inside a kernel: calling it emits its code."""

    def __init__(self, code: Sequence[Instruction], settings: Sequence[Vec]) -> None:
        self.code = code
        self.settings: list[Any] = [x if x.lanes == 1 else Table(x) for x in settings]

    @property
    def dtype(self) -> DType:
        return self.code[-1].dtype

    @property
    def is_long(self) -> bool:
        """Whether it should be emitted once, in a loop, rather than for each register of a tile."""
        return cost(self.code) > 10

    def __call__(self, *inputs: Vec) -> Vec:
        lanes = max(value.lanes for value in inputs)
        primitives = _PRIMITIVES | {"literal": literals_for(self.code, lanes)}
        result: Vec = evaluate(self.code, primitives, self.settings, inputs)
        return result.broadcast(lanes)
