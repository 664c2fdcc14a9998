"""What ONNX Runtime's optimizer fuses: norms, activations, embeddings and products."""

from contextlib import suppress
from functools import partial

import numpy as np

from opslib import ops
from opslib._core.tensor_info import FLOAT32, INT32, QuantizationInfo
from opslib._errors import ConfigError, ModelError
from .._ir import forms
from .._ir.blocks import dynamic_layer
from .._ir.forms import activate, cast, reshape, widened
from .._ir.values import Value, apply, constant
from . import _elementwise
from ._call import Call, Converter, require_broadcast
from ._normalization import layer_norm
from ._products import gemm
from ._quantization import dynamic_quantize, integer_sums
from ._reductions import reduced
from ._schemas import Schema, runtime_schema, standard_schema


def _plus(x: Value, *terms: Value | None) -> Value:
    for term in filter(None, terms):
        require_broadcast(term, x.shape)
        x += term
    return x


def _skip_norm(center: bool, call: Call) -> list[Value | None]:
    x, dtype = widened(call[0]), call[0].dtype
    # The bias goes first, so that it joins the product before it.
    total = _plus(x, *(y and widened(y) for y in (call.optional(3 + center), call[1])))
    op = ops.LayerNorm(epsilon=call.get("epsilon"), center=center)
    beta = call.optional(3) if center else None
    result = apply(op, total, scale=widened(call[2]), bias=beta and widened(beta))
    if any(call.outputs[1:3]):
        raise ModelError("the outputs mean and inv_std_var are not supported")
    return [cast(result, dtype), None, None, cast(total, dtype)]


def _simplified_norm(call: Call) -> list[Value]:
    call.ignore("stash_type")
    return layer_norm(False, call)


def _embedding_norm(call: Call) -> list[Value]:
    ids, mask = call.ranked(0, 2, 2), call.optional(7)
    positions = call.optional(8) or forms.counting(ids.shape[1])
    pairs = [(call[2], ids), (call[3], positions)]
    if segments := call.optional(1):
        pairs.append((call[4], segments))
    call.ignore(4, "mask_index_type")
    total = _plus(*(widened(apply(ops.Gather(**forms.CHECKED), x, indices=at)) for x, at in pairs))
    op = ops.LayerNorm(epsilon=call.get("epsilon"))
    result = apply(op, total, scale=widened(call[5]), bias=widened(call[6]))
    lengths = forms.filled(ids.shape[:1], constant(0, INT32))
    if mask is not None:
        lengths = reduced("sum", cast(forms.compare("equal", mask, 1), INT32), 1, False)
    return [cast(result, call[2].dtype), lengths, cast(total, call[2].dtype)]


def _gelu(function: str, call: Call) -> Value:
    bias = call.optional(1)
    return cast(activate(function, _plus(widened(call[0]), bias and widened(bias))), call[0].dtype)


def _fused_matmul(call: Call) -> Value:
    def operand(position: int, side: str) -> Value:
        x = call[position]
        if call.flag(f"transBatch{side}"):
            x = forms.permute(call.ranked(position, 3), [*range(1, x.ndim - 1), 0, x.ndim - 1])
        return x

    op = ops.MatMul(call.flag("transA"), transpose_rhs=call.flag("transB"))
    product, alpha = apply(op, lhs=operand(0, "A"), rhs=operand(1, "B")), call.get("alpha")
    return product if alpha == 1 else product * alpha


def _fused_gemm(call: Call) -> Value:
    name = call.choice("activation", ("Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "Elu"))
    defaults = {key: x.default for key, x in standard_schema(name, call.opset).attributes.items()}
    given = {key: call.attributes.get(f"activation_{key}", x) for key, x in defaults.items()}
    call.ignore(*(f"activation_{key}" for key in defaults))
    result = _elementwise.CONVERTERS[name](
        Call([gemm(call)], call.opset, given, defaults, [True], run=call.run, draw=call.draw)
    )
    assert isinstance(result, Value)
    return result


def _rescaled(sums: Value, scale: Value, bias: Value | None) -> Value:
    require_broadcast(scale := reshape(scale, ()) if scale.info.size == 1 else scale, sums.shape)
    return _plus(cast(sums, FLOAT32) * widened(scale), bias and widened(bias))


def _integer_to_float(call: Call) -> Value:
    sums = integer_sums(call[0], call[1], call.optional(4), call.optional(5), None)
    if call[2].info.size != 1:
        raise ModelError(f"a_scale must be one number, got the shape {call[2].shape}")
    scale = widened(reshape(call[2], ())) * widened(call[3])
    return cast(_rescaled(sums, scale, call.optional(6)), call[2].dtype)


def dynamic_weights(codes: Value, scale: Value, zero_point: Value | None) -> Value | None:
    """The weights of a `DynamicFullyConnected`, if a product's right side can be those."""
    numbers = [x for x in (scale, zero_point) if x]
    if codes.ndim != 2 or not all(x.is_constant and x.ndim <= 1 for x in numbers):
        return None
    steps, zeros = scale.data.ravel(), np.unique(zero_point.data if zero_point else 0)
    if zeros.size != 1 or steps.size not in (1, codes.shape[1]):
        return None
    if not ((steps > 0) & (steps < np.inf)).all():
        return None
    quantization = QuantizationInfo(steps, zeros[0], 0 if steps.size > 1 else None)
    return forms.quantized_as(forms.permute(codes, (1, 0)), quantization)


def _dynamic_matmul(call: Call) -> Value:
    weights = call[0].dtype == FLOAT32 and dynamic_weights(call[1], call[2], call.optional(3))
    if weights and call[0].shape[-1:] == weights.shape[1:]:
        with suppress(ConfigError):
            return _plus(dynamic_layer(call[0], weights, per="tensor"), call.optional(4))
    codes, scale, zero_point = dynamic_quantize(call)
    sums = integer_sums(codes, call[1], zero_point, call.optional(3), None)
    return _rescaled(sums, scale * call[2], call.optional(4))


SIMPLIFIED_NORM = (
    _simplified_norm,
    runtime_schema(2, "X scale:float", axis=-1, epsilon=1e-5, stash_type=1),
)

_TRANSPOSES = {"transA": 0, "transB": 0, "alpha": 1.0}

CONTRIB: dict[str, tuple[Converter, Schema]] = {
    "BiasGelu": (partial(_gelu, "gelu"), runtime_schema(2, "A B")),
    "DynamicQuantizeMatMul": (
        _dynamic_matmul,
        runtime_schema(3, "A B:byte b_scale b_zero_point:byte bias"),
    ),
    "EmbedLayerNormalization": (
        _embedding_norm,
        runtime_schema(
            1,
            "input_ids:int32 segment_ids:int32 word_embedding position_embedding "
            "segment_embedding gamma beta mask:int32 position_ids:int32",
            epsilon=1e-12,
            mask_index_type=1,
        ),
    ),
    "FastGelu": (partial(_gelu, "gelu_tanh"), runtime_schema(1, "X bias")),
    "FusedGemm": (
        _fused_gemm,
        runtime_schema(
            2,
            "A B C",
            **_TRANSPOSES,
            beta=1.0,
            activation=str,
            activation_alpha=0.0,
            activation_beta=0.0,
        ),
    ),
    "FusedMatMul": (
        _fused_matmul,
        runtime_schema(2, "A B", **_TRANSPOSES, transBatchA=0, transBatchB=0),
    ),
    "Gelu": (partial(_gelu, "gelu"), runtime_schema(1, "X")),
    "MatMulIntegerToFloat": (
        _integer_to_float,
        runtime_schema(4, "A:byte B:byte a_scale b_scale a_zero_point:byte b_zero_point:byte bias"),
    ),
    "QuickGelu": (
        lambda call: activate("swish", call[0], alpha=call.get("alpha")),
        runtime_schema(1, "X", alpha=1.702),
    ),
    "SkipLayerNormalization": (
        partial(_skip_norm, True),
        runtime_schema(3, "input skip gamma beta bias", epsilon=1e-12),
    ),
    "SkipSimplifiedLayerNormalization": (
        partial(_skip_norm, False),
        runtime_schema(3, "input skip gamma bias", epsilon=1e-12),
    ),
}
