"""Tables of 64-bit words, some of which depend on the sizes of a run.

Such a table carries a short straight-line program, and `fill` interprets that to make a copy with
every word in place. So a run with new sizes neither compiles nor plans.

    header | the words | registers: Dims, constants and results | bounds of the Dims | instructions
    <------------------ what a copy has ----------------------->
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

from opslib._core.sizes import OPERATIONS, Dim, Size, evaluated
from opslib._core.tensor_info import INT64
from .._codegen import Ptr, Scalar, Var, cases, loop, maximum, minimum, where
from .._codegen.division import quotient
from .._codegen.system import call_c

# LENGTH is that of a copy, or zero for a table that needs none. DIMS is the first Dim's register.
Header = IntEnum("Header", "LENGTH DIMS DIM_COUNT INSTRUCTION_COUNT", start=0)
FIRST_WORD = len(Header)

_Instruction = IntEnum("_Instruction", "OPERATION RESULT LEFT RIGHT", start=0)
_CODES = {name: code for code, name in enumerate(OPERATIONS)}


class _Register(NamedTuple):
    position: int


def table(words: Sequence[Any], dims: Sequence[Dim]) -> list[Any]:
    """The whole table, in which ``words`` start at `FIRST_WORD`."""
    result = [0] * FIRST_WORD + [0 if isinstance(word, Size) else word for word in words]
    if not dims:
        return result
    first_dim, instructions = len(result), list[int]()
    registers: dict[object, _Register] = {}

    def register(key: object, value: int = 0) -> _Register:
        if key not in registers:
            registers[key] = _Register(len(result))
            result.append(value)
        return registers[key]

    def emit(name: str, *operands: Any, into: int | None = None) -> _Register:
        left, right = (x if isinstance(x, _Register) else register(x, x) for x in operands)
        key = name, left, right
        if into is not None or key not in registers:
            target = register(key).position if into is None else into
            instructions.extend((_CODES[name], target, left.position, right.position))
        return registers.get(key, left)

    known = {dim: register(dim) for dim in dims}
    operations = {name: partial(emit, name) for name in OPERATIONS}
    for position, word in enumerate(words, FIRST_WORD):
        if isinstance(word, Size):
            emit("+", evaluated(word, known, operations), 0, into=position)
    result[:FIRST_WORD] = len(result), first_dim, len(dims), len(instructions) // len(_Instruction)
    return [*result, *(bound for dim in dims for bound in (dim.min, dim.max)), *instructions]


def fill(source: Ptr, sizes: Ptr, copy: Ptr) -> Scalar:
    """Makes the copy for the Dims' values in ``sizes``, and gives whether those are in range."""
    length, count = source[Header.LENGTH], source[Header.DIM_COUNT]
    call_c("memcpy", copy, source, 8 * length, result=INT64)
    bounds, fits = source + length, Var(length.eq(length))
    with loop(count) as n:
        size = maximum(minimum(sizes[n], bounds[2 * n + 1]), bounds[2 * n])
        fits.value &= size.eq(sizes[n])
        copy[source[Header.DIMS] + n] = size
    with loop(source[Header.INSTRUCTION_COUNT]) as n:
        instruction = bounds + (2 * count + n * len(_Instruction))
        left, right = (copy[instruction[x]] for x in (_Instruction.LEFT, _Instruction.RIGHT))
        for code in cases(instruction[_Instruction.OPERATION], _CODES.values()):
            copy[instruction[_Instruction.RESULT]] = ON_SCALARS[[*_CODES][code]](left, right)
    return fits.value


def _floor_quotient(left: Scalar, right: Scalar) -> Scalar:
    divisor = maximum(right, 1)
    return quotient(where(left < 0, left - divisor + 1, left), divisor)


ON_SCALARS = {**OPERATIONS, "//": _floor_quotient, "min": minimum, "max": maximum}
