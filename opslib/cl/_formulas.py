"""Element-wise formulas as OpenCL C functions."""

import math

import numpy as np

from opslib._core.tensor_info import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, DType, kind_of
from opslib._lowering.ir.formulas.activations import GAUSSIAN_GAIN
from opslib._lowering.ir.formulas.tracing import Formula, Instruction
from ._devices import Device

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "shift_left": "<<"}

_DIVISION = "{0} / {1}"

_PRIMITIVES = {
    "where": "{0} ? {1} : {2}",
    "multiply_add": "fma({0}, {1}, {2})",
    "divide": _DIVISION,
    "near_divide": "near_divide({0}, {1})",
    # On some drivers, tanh of a large argument is slightly less than 1.
    "tanh": "fabs({0}) > 9.1f ? copysign(1.0f, {0}) : tanh({0})",
    "quotient": "{0} / {1}",
    "remainder": "fmod({0}, {1})",
    "power": "pow({0}, {1})",
    "integer_power": "integer_power({0}, {1})",
    "sin": "sin({0})",
    "cos": "cos({0})",
    "floor": "floor({0})",
    "ceil": "ceil({0})",
    "round": "rint({0})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shift_right": "{0} >> {1}",
    "less": "{0} < {1}",
    "equal": "{0} == {1}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "sqrt": "sqrt({0})",
    "copy_sign": "copysign({0}, {1})",
    "exp": "exp({0})",
    "expm1": "expm1({0})",
    "log": "log({0})",
    "log1p": "log1p({0})",
    "one_plus_exp": "{0} > 88.4f ? INFINITY : 1 + exp({0})",
    "exp_nonpositive": "exp_nonpositive({0})",
    "gaussian": f"{GAUSSIAN_GAIN}f * near_gaussian({{0}})",
    "expm1_nonpositive": "expm1({0})",
    "log1p_unit": "log1p({0})",
    "look_up": "{0}[{1}]",
}

# Correctly rounded float32 primitives, which division.cl builds on the device's own.
_CORRECTLY_ROUNDED = {"divide": "exact_divide({0}, {1})", "sqrt": "exact_sqrt({0})"}

# The float64 primitives for a device without that type. The functions are in float64.cl.
_EMULATED = {
    "where": _PRIMITIVES["where"],
    "add": "wide_add({0}, {1})",
    "subtract": "wide_subtract({0}, {1})",
    "multiply": "wide_multiply({0}, {1})",
    "multiply_add": "wide_add(wide_multiply({0}, {1}), {2})",
    "divide": "wide_divide({0}, {1})",
    "sqrt": "soft_sqrt({0})",
    "negate": "{0} ^ SIGN_BIT",
    "abs": "MAGNITUDE({0})",
    "copy_sign": "MAGNITUDE({0}) | ({1} & SIGN_BIT)",
    "round": "wide_rint({0})",
    "floor": "wide_floor({0})",
    "ceil": "wide_floor({0} ^ SIGN_BIT) ^ SIGN_BIT",
    "less": "wide_less({0}, {1})",
    "equal": "wide_equal({0}, {1})",
    "maximum": "wide_less({1}, {0}) || is_nan({0}) ? {0} : {1}",
    "minimum": "wide_less({0}, {1}) || is_nan({0}) ? {0} : {1}",
}

_TO_BYTE = {
    "saturate_to_byte": "{0}",
    "round_to_byte": "(int)rint(fmax({0}, -1024.0f)) + {1}",
    "divide_to_byte": (
        "({0} == {0} ? (int)rint(clamp(exact_divide({0}, {1}), -1024.0f, 1024.0f)) : 0) + {3}"
    ),
    "rescale_to_byte": "(int)(((((uint){0} << 8 | {1}) * {2} >> 16) + {3}) >> {4}) + {5}",
}


def division_macros(device: Device) -> dict[str, object]:
    """How the device divides, for ``division.cl``."""
    # A driver's promise of correct rounding covers the operator, and no other way to divide.
    is_exact = device.has_exact_division and _PRIMITIVES["divide"] == _DIVISION
    return {
        "HAS_EXACT_DIVISION": int(is_exact),
        "DEVICE_DIVIDE(a, b)": f"({_PRIMITIVES['divide'].format('(a)', '(b)')})",
        "DEVICE_SQRT(x)": f"({_PRIMITIVES['sqrt'].format('(x)')})",
    }


def c_type(dtype: DType) -> str:
    """A 16-bit float is only stored, so it is plain bits. For float64, see ``float64.cl``."""
    if dtype in (FLOAT32, FLOAT64):
        return "float" if dtype == FLOAT32 else "wide_float"
    return "u" * (dtype.kind != "i") + _INTEGERS[dtype.itemsize]


def c_literal(value: float, dtype: DType) -> str:
    if kind_of(dtype) != "f":
        return f"({c_type(dtype)}){int(value) % 2**64:#x}UL"
    if dtype == FLOAT64:
        return f"as_wide_float({int(np.float64(value).view(np.uint64)):#x}UL)"
    if not math.isfinite(value):
        return {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}[str(float(value))]
    return float(dtype.type(value)).hex() + "f" * (dtype == FLOAT32)


def c_function(name: str, formula: Formula, device: Device) -> str:
    """Defines ``name(params, inputs...)``. Its settings are fields of ``params``."""
    lines, names = [], []
    for number, (primitive, dtype, positions, payload) in enumerate(formula.code):
        if primitive == "input":
            # As in NumPy, any byte but zero is true.
            names.append(f"(x{payload} != 0)" if dtype == BOOL else f"x{payload}")
            continue
        if primitive == "setting":
            names.append(f"params->{name}_{payload}")
            continue
        operands = [names[position] for position in positions]
        sources = [formula.code[position] for position in positions]
        is_emulated = not device.has_float64 and FLOAT64 in (dtype, *(x.dtype for x in sources))
        if primitive == "literal":
            value = c_literal(payload, dtype)
        elif primitive == "convert":
            convert = _emulated_conversion if is_emulated else _conversion
            value = convert(operands[0], sources[0].dtype, dtype)
        elif is_emulated and primitive != "bits_as":
            value = _EMULATED[primitive].format(*operands)
        elif dtype == FLOAT32 and _needs_correct_rounding(primitive, sources):
            value = _CORRECTLY_ROUNDED[primitive].format(*operands)
        else:
            value = _expression(primitive, operands, dtype)
        names.append(f"v{number}")
        lines.append(f"    const {c_type(dtype)} v{number} = {value};\n")

    parameters = "".join(f", {c_type(dtype)} x{n}" for n, dtype in enumerate(formula.inputs))
    return (
        f"#define {name}_t {c_type(formula.dtype)}\n"
        f"static inline {name}_t {name}(PARAMS{parameters}) {{\n"
        f"{''.join(lines)}    return {names[-1]};\n}}\n"
    )


def _needs_correct_rounding(primitive: str, sources: list[Instruction]) -> bool:
    """A divisor that comes from ``exp`` is inexact anyway, so sigmoids are spared the cost."""
    return primitive in _CORRECTLY_ROUNDED and sources[-1].primitive != "one_plus_exp"


def _conversion(x: str, source: DType, target: DType) -> str:
    if source == FLOAT16:
        x = f"from_half({x})"
    if source == BFLOAT16:
        x = f"as_float((uint){x} << 16)"
    if target == BFLOAT16:
        return f"to_bfloat((float){x})"
    if target == FLOAT16:
        return f"wide_to_half({x})" if source == FLOAT64 else f"to_half((float){x})"
    return f"{x} != 0" if target == BOOL else f"({c_type(target)}){x}"


def _emulated_conversion(x: str, source: DType, target: DType) -> str:
    if target == FLOAT64:
        if kind_of(source) == "f":
            return f"float_to_wide({_conversion(x, source, FLOAT32)})"
        return f"{'long' if source.kind == 'i' else 'ulong'}_to_wide({x})"
    if target == BFLOAT16:
        return f"to_bfloat(wide_to_float({x}))"
    if kind_of(target) == "f":
        return f"wide_to_{'half' if target == FLOAT16 else 'float'}({x})"
    return f"MAGNITUDE({x}) != 0" if target == BOOL else f"({c_type(target)})wide_to_integer({x})"


def _expression(primitive: str, operands: list[str], dtype: DType) -> str:
    is_float = kind_of(dtype) == "f"
    # Signed overflow is undefined in C, and formulas count on it wrapping.
    unsigned = "" if is_float else "(ulong)" if dtype.itemsize == 8 else "(uint)"
    x = operands[0]
    if primitive in _OPERATORS:
        return f"{unsigned}{x} {_OPERATORS[primitive]} {unsigned}{operands[1]}"
    if primitive == "negate":
        return f"-{unsigned}{x}"
    if primitive == "abs" and kind_of(dtype) == "i":
        # NVIDIA's driver 580 gave wrong results where the built-in `abs` was negated.
        return f"max(({c_type(dtype)}){x}, ({c_type(dtype)})-{unsigned}{x})"
    if primitive == "abs":
        return f"fabs({x})" if is_float else x
    if primitive in _TO_BYTE:
        return f"convert_{c_type(dtype)}_sat({_TO_BYTE[primitive].format(*operands)})"
    if primitive == "bits_as":
        return f"as_{c_type(dtype)}({x})"
    return _PRIMITIVES[primitive].format(*operands)
