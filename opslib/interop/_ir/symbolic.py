"""The arithmetic that models do on shapes, carried out on sizes that vary."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opslib import ops
from opslib._core.arrays import Array
from opslib._core.dims import sizes_in
from opslib._core.operator import Infos, Operator
from opslib._core.sizes import largest, size_max, size_min, smallest, varies
from opslib._core.tensor_info import BOOL, INT64, DType, TensorInfo
from opslib._errors import VaryingSizeError
from opslib.reference._run import evaluate

_MAX_ELEMENTS = 64

_MOVING = ops.BroadcastTo | ops.Concat | ops.Flatten | ops.Gather | ops.Permute | ops.Reshape
_MOVING |= ops.Select | ops.Slice | ops.Split | ops.Tile


def _floor_quotient(a: int, b: int) -> int:
    if not b > 0:
        raise VaryingSizeError((a, b))
    return a // b


def _truncated_quotient(a: int, b: int) -> int:
    return _floor_quotient(a, b) if a >= 0 else -_floor_quotient(-a, b)


def _are_equal(a: int, b: int) -> bool:
    return not a - b


_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _floor_quotient,
    "trunc_div": _truncated_quotient,
    "mod": lambda a, b: a - _floor_quotient(a, b) * b,
    "fmod": lambda a, b: a - _truncated_quotient(a, b) * b,
    "min": size_min,
    "max": size_max,
    "equal": _are_equal,
    "not_equal": lambda a, b: not _are_equal(a, b),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
_FOLDS: dict[str, Callable[[Any], int]] = {
    "sum": sum,
    "prod": math.prod,
    "min": lambda sizes: size_min(*sizes),
    "max": lambda sizes: size_max(*sizes),
}


def holds(dtype: DType, numbers: Array) -> bool:
    """Whether the type keeps these exactly, whatever the Dims' values."""
    if dtype.kind not in "iu":
        return dtype == BOOL and all(isinstance(x, bool) for x in numbers.flat)
    codes = np.iinfo(dtype)
    return all(codes.min <= smallest(x) and largest(x) <= codes.max for x in numbers.flat)


def can_compute(op: Operator, infos: Infos) -> bool:
    for info in infos.values():
        if varies(info.shape) or info.size > _MAX_ELEMENTS or info.quantization:
            return False
        if info.dtype.kind not in "iub":
            return False
    match op:
        case ops.Binary():
            return op.kind in _FUNCTIONS and op.activation is None
        case ops.Reduce():
            return op.kind in _FOLDS and infos["dst"].size == 1
    return isinstance(op, ops.Compare | ops.Cast | _MOVING) and not sizes_in(op)


def computed(op: Any, infos: Infos, inputs: Mapping[str, Array]) -> list[Array]:
    """The outputs, as arrays of ints and sizes. It raises `VaryingSizeError` if it cannot tell."""
    numbers = {slot: x.astype(object) for slot, x in inputs.items()}
    if isinstance(op, ops.Binary | ops.Compare):
        function = _FUNCTIONS[op.kind if isinstance(op, ops.Binary) else op.relation]
        return [np.array(np.frompyfunc(function, 2, 1)(numbers["lhs"], numbers["rhs"]), object)]
    if isinstance(op, ops.Reduce):
        return [np.full(infos["dst"].shape, _FOLDS[op.kind]([*numbers["src"].flat]), object)]
    if isinstance(op, ops.Cast):
        return [numbers["src"]]

    # The reference moves each element's position in a table. What it fills in is position 0.
    table, arrays, steering = [0], {}, ("indices", "condition")
    for slot, array in numbers.items():
        if slot in steering:
            arrays[slot] = array.astype(infos[slot].dtype)
        else:
            arrays[slot] = len(table) + np.arange(array.size).reshape(array.shape)
            table += array.flat
    coded = {
        slot: x if slot in steering else TensorInfo(x.shape, INT64) for slot, x in infos.items()
    }
    elements = np.array(table, object)
    return [np.array(elements[x], object) for x in evaluate(op, coded, arrays).values()]


def varying_size_error(error: BaseException | None) -> VaryingSizeError | None:
    while error is not None and not isinstance(error, VaryingSizeError):
        error = error.__cause__
    return error
