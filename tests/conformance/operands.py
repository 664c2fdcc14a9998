"""NNAPI operands as arrays and infos."""

import numpy as np

from opslib import QuantizationInfo, TensorInfo

STORAGE = {
    "FLOAT32": "float32",
    "FLOAT16": "float16",
    "INT32": "int32",
    "BOOL": "bool",
    "BOOL8": "bool",
    "QUANT8_ASYMM": "uint8",
    "QUANT8_ASYMM_SIGNED": "int8",
    "QUANT8_SYMM": "int8",
    "QUANT8_SYMM_PER_CHANNEL": "int8",
    "QUANT16_ASYMM": "uint16",
    "QUANT16_SYMM": "int16",
}


def array_of(operand):
    dtype = STORAGE[operand["type"].removeprefix("TENSOR_")]
    return np.array(operand["values"], dtype).reshape(operand["shape"])


def info_of(operand):
    quantization = None
    if "channel_scales" in operand:
        quantization = QuantizationInfo(operand["channel_scales"], axis=operand["channel_dim"])
    elif "QUANT" in operand["type"]:
        quantization = QuantizationInfo(operand["scale"], operand["zero_point"])
    dtype = STORAGE[operand["type"].removeprefix("TENSOR_")]
    return TensorInfo(operand["shape"], dtype, quantization)
