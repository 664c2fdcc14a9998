"""The operators that make a tensor from numbers."""

from opslib import ops
from opslib._errors import ModelError
from ..._ir.values import Value, apply
from ..arguments import Arguments, Converter
from .casting import as_type
from .movement import broadcast

# The result's own dtype, shape and strides say all that these do.
_OPTIONS = "dtype", "layout", "device", "pin_memory", "memory_format", "size", "self"


def _filled(args: Arguments, value: float) -> Value:
    args.ignore(*_OPTIONS)
    return broadcast(as_type(value, args.result.dtype), args.result.shape)


def _arange(args: Arguments, start: int, step: int) -> Value:
    args.ignore(*_OPTIONS, "end")
    if isinstance(start, float) or isinstance(step, float):
        raise ModelError("a range of floats is not supported")
    counted = apply(ops.Range(start, start + args.result.shape[0] * step, step))
    return as_type(counted, args.result.dtype)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros"), lambda args: _filled(args, 0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda args: _filled(args, 1)),
    **dict.fromkeys(("full", "full_like", "new_full"), lambda args: _filled(args, args.fill_value)),
    "arange": lambda args: _arange(args, 0, 1),
    "arange.start": lambda args: _arange(args, args.start, 1),
    "arange.start_step": lambda args: _arange(args, args.start, args.step),
    "fill.Scalar": lambda args: _filled(args, args.value),
    "scalar_tensor": lambda args: _filled(args, args.s),
}
