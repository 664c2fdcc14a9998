"""TFLite's gathers, ONE_HOT and TOPK_V2."""

from opslib import ops
from opslib._core.tensor_info import FLOAT16, FLOAT32
from .._ir import forms
from .._ir.forms import cast, reshape
from .._ir.values import Value, apply, apply_all
from .._source import supported
from .call import Call, Converter
from .quantization import real_weights


def _gather(call: Call) -> Value:
    op = ops.Gather(call.options["axis"], batch_dims=call.options["batch_dims"], **forms.CHECKED)
    return apply(op, call[0], indices=call.indices(1))


def _embedding(call: Call) -> Value:
    table, dtype = call[1], call.outputs[0].dtype
    if dtype != table.dtype and dtype in (FLOAT32, FLOAT16):
        table = forms.cast(real_weights(table), dtype)
    return apply(ops.Gather(**forms.CHECKED), table, indices=call.indices(0))


def _one_hot(call: Call) -> Value:
    indices, depth = call.indices(0), call.integer(1)
    supported("the type of the indices", indices.dtype.name, ("int32", "int64"))
    supported("the depth", depth, range(2**31))
    on, off = (reshape(call.as_output(position), ()) for position in (2, 3))
    return forms.one_hot(indices, depth, on, off, call.options["axis"])


def _top_k(call: Call) -> list[Value]:
    values, indices = apply_all(ops.TopK(call.integer(1)), src=call[0])
    dtype = call.outputs[-1].dtype
    supported("the type of the indices", dtype.name, ("int16", "int32", "int64"))
    return [values, cast(indices, dtype)]


CONVERTERS: dict[str, Converter] = {
    "EMBEDDING_LOOKUP": _embedding,
    "GATHER": _gather,
    "GATHER_ND": lambda call: apply(
        ops.GatherNd(**forms.CHECKED), call[0], indices=call.indices(1)
    ),
    "ONE_HOT": _one_hot,
    "TOPK_V2": _top_k,
}
