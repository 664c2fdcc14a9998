"""Emitting a formula's literals when there are more of them than the registers hold.

LLVM would spend as many instructions on loading them as on the arithmetic. Read from a table whose
origin it cannot see, each becomes the memory operand of the one instruction that uses it.
"""

from collections.abc import Callable, Sequence

import numpy as np

from opslib._core.tensor_info import FLOAT32, DType
from opslib._lowering.ir.formulas.tracing import Instruction
from .memory import Ptr, Strip
from .session import current_target
from .system import constant_bytes
from .values import Vec, scalar


def literals_for(code: Sequence[Instruction], lanes: int) -> Callable[[float, DType], Vec]:
    """How to emit each literal of the code, in one pass over so many lanes."""
    target, addends = current_target(), _added_once(code)
    takes_any_address = target.is_x86 and target.has_fma
    if not takes_any_address or 2 * len(addends) < target.registers or lanes % target.lanes:
        return scalar
    rows = np.repeat(np.array(addends, FLOAT32), lanes)
    table = Ptr.at(constant_bytes(rows.tobytes()), FLOAT32).opaque()

    def literal(value: float, dtype: DType) -> Vec:
        if dtype != FLOAT32 or value not in addends:
            return scalar(value, dtype)
        return table.load(Strip.whole(addends.index(value) * lanes, lanes))

    return literal


def _added_once(code: Sequence[Instruction]) -> list[float]:
    def floats(instructions: Sequence[Instruction]) -> list[float]:
        return [x.payload for x in instructions if x.primitive == "literal" and x.dtype == FLOAT32]

    added = [code[x.operands[-1]] for x in code if x.primitive in ("add", "multiply_add")]
    literals = floats(code)
    return [value for value in floats(added) if literals.count(value) == 1]
