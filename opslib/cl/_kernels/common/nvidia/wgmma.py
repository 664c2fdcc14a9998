"""The operand lists of Hopper's warpgroup product, which the preprocessor cannot count out."""

from opslib._core.tensor_info import BYTES, DType
from .mma import TYPES


def wgmma_macro(
    columns: int,
    dtype: DType,
    *,
    lhs_in_registers: bool = False,
    transposes: bool = False,
    adds: bool = True,
) -> str:
    """The body of a macro ``(sums, lhs, rhs)``, for 64 rows and 32 bytes of depth.

    ``rhs`` describes a matrix in local memory. So does ``lhs``, unless it is four words.
    """
    count, is_integer, types = columns // 2, dtype in BYTES, ".".join(TYPES[dtype])

    def places(first: int, length: int) -> str:
        return "{" + ", ".join(f"%{first + n}" for n in range(length)) + "}"

    kind = ("+" if adds else "=") + ("r" if is_integer else "f")
    sums = ", ".join(f'"{kind}"((sums)[{n}])' for n in range(count))
    sides, inputs = f"%{count}, %{count + 1}", '"l"(lhs)'
    if lhs_in_registers:
        sides = f"{places(count, 4)}, %{count + 4}"
        inputs = ", ".join(f'"r"((lhs)[{n}])' for n in range(4))
    # Floats also have a sign for each side, and a transposition for each side in memory.
    flags = [adds] if is_integer else [adds, 1, 1, *[0] * (not lhs_in_registers), transposes]
    name = f"wgmma.mma_async.sync.aligned.m64n{columns}k{32 if is_integer else 16}.{types}"
    text = f"{name} {places(0, count)}, {sides}, {', '.join(str(int(x)) for x in flags)};"
    return f'asm volatile(HOPPER "{text}" : {sums} : {inputs}, "l"(rhs))'
