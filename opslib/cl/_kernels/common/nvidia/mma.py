"""The definitions that `mma.cl` needs."""

from typing import Any

from opslib._core.tensor_info import BFLOAT16, FLOAT16, FLOAT32, INT8, UINT8, DType

HALF_TYPES = {FLOAT16: "f16", BFLOAT16: "bf16"}
INSTRUCTIONS = {
    FLOAT16: "m16n8k16.row.col.f32.f16.f16.f32",
    BFLOAT16: "m16n8k16.row.col.f32.bf16.bf16.f32",
    FLOAT32: "m16n8k8.row.col.f32.tf32.tf32.f32",
    INT8: "m16n8k32.row.col.s32.s8.s8.s32",
    UINT8: "m16n8k32.row.col.s32.u8.s8.s32",
}


def mma_macros(dtype: DType) -> dict[str, Any]:
    half = {"HALF_TYPE": f'"{HALF_TYPES[dtype]}"'} if dtype in HALF_TYPES else {}
    return {"MMA_TYPES": f'"{INSTRUCTIONS[dtype]}"'} | half
