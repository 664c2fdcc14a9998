"""The definitions that `mma.cl` needs."""

from typing import Any

from opslib._core.tensor_info import BFLOAT16, FLOAT16, FLOAT32, HALVES, INT8, UINT8, DType

# PTX's names for the types of a product's sums, its left side and its right side.
TYPES = {
    FLOAT16: ("f32", "f16", "f16"),
    BFLOAT16: ("f32", "bf16", "bf16"),
    FLOAT32: ("f32", "tf32", "tf32"),
    INT8: ("s32", "s8", "s8"),
    UINT8: ("s32", "u8", "s8"),
}


def mma_macros(dtype: DType) -> dict[str, Any]:
    sums, lhs, rhs = TYPES[dtype]
    instruction = f"m16n8k{32 // dtype.itemsize}.row.col.{sums}.{lhs}.{rhs}.{sums}"
    return {"MMA_TYPES": f'"{instruction}"'} | (
        {"HALF_TYPE": f'"{lhs}"'} if dtype in HALVES else {}
    )
