"""A case as an ONNX model. It reads the operator's parameters, and shares none of its rules."""

from dataclasses import astuple
from typing import Any

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from opslib import ops
from ..case import Array, Case

TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


def is_nhwc(case: Case) -> bool:
    return getattr(case.op, "layout", None) == "nhwc"


class OnnxModel:
    """ONNX is NCHW. With ``keep_layout``, an NHWC case transposes inside the model."""

    def __init__(self, case: Case, *, keep_layout: bool = False) -> None:
        self.case, self.nodes, self.constants, self.opset = case, [], [], 21
        self.transposed = is_nhwc(case) and not keep_layout
        self.feeds: dict[str, Array] = {}
        operands = {slot: self._operand(slot, array) for slot, array in case.inputs.items()}
        result = getattr(self, f"_{type(case.op).__name__.lower()}")(case.op, **operands)
        if (fused := getattr(case.op, "activation", None)) is not None:
            result = self._activation(fused, result)
        result = self._stored(result)
        if is_nhwc(case) and keep_layout:
            result = self.node("Transpose", result, perm=TO_NHWC)
        self.output = result

    @staticmethod
    def supports(case: Case) -> bool:
        # ONNX computes with quantized tensors only through pairs of conversions.
        converts = isinstance(case.op, ops.Quantize | ops.Dequantize | ops.Permute)
        in_floats = all(array.dtype.kind == "f" for array in case.inputs.values())
        return hasattr(OnnxModel, f"_{type(case.op).__name__.lower()}") and (converts or in_floats)

    def proto(self) -> ModelProto:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(self.output)]
        graph = helper.make_graph(self.nodes, "case", inputs, outputs, self.constants)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10
        )

    def in_case_layout(self, answer: Array) -> Array:
        return answer.transpose(TO_NHWC) if self.transposed else answer

    def node(self, kind: str, *inputs: str | None, **attributes: Any) -> str:
        name = f"{kind}{len(self.nodes)}"
        given = [operand for operand in inputs if operand is not None]
        self.nodes.append(helper.make_node(kind, given, [name], **attributes))
        return name

    def constant(self, value: Any, dtype: Any = np.float32) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(value, dtype, order="C"), name))
        return name

    def _operand(self, slot: str, array: Array) -> str:
        spatial, constant = is_nhwc(self.case) and array.ndim == 4, slot in self.case.constants
        if spatial and (self.transposed or constant):
            array, spatial = array.transpose(TO_NCHW), False
        if constant:
            return self.constant(array, array.dtype)
        self.feeds[slot] = np.array(array, order="C")
        return self.node("Transpose", slot, perm=TO_NCHW) if spatial else slot

    def _stored(self, result: str) -> str:
        return result

    def _activation(self, op: ops.Activation, src: str) -> str:
        def scaled(x: str, factor: float | None) -> str:
            return x if factor == 1 else self.node("Mul", x, self.constant(factor))

        bounds = {"relu1": (-1, 1), "relu6": (0, 6), "clamp": (op.min, op.max)}
        plain = {"logistic": "Sigmoid", "hard_swish": "HardSwish"}
        match op.function:
            case name if name in bounds:
                return self.node("Clip", src, *map(self.constant, bounds[name]))
            case "linear":
                return self.node("Add", scaled(src, op.alpha), self.constant(op.beta))
            case "leaky_relu" | "elu":
                return self.node(op.function.title().replace("_", ""), src, alpha=op.alpha)
            case "tanh":
                return scaled(self.node("Tanh", scaled(src, op.beta)), op.alpha)
            case "swish":
                return self.node("Mul", src, self.node("Sigmoid", scaled(src, op.alpha)))
            case "gelu_tanh":
                return self.node("Gelu", src, approximate="tanh")
            case "square":
                return self.node("Mul", src, src)
            case "hard_sigmoid":
                return self.node("HardSigmoid", src, alpha=op.alpha, beta=op.beta)
            case "rsqrt":
                return self.node("Reciprocal", self.node("Sqrt", src))
            case "expm1":
                return self.node("Sub", self.node("Exp", src), self.constant(1))
            case "log1p":
                return self.node("Log", self.node("Add", src, self.constant(1)))
        return self.node(plain.get(op.function, op.function.title()), src)

    def _binary(self, op: ops.Binary, lhs: str, rhs: str) -> str:
        if op.kind == "squared_difference":
            difference = self.node("Sub", lhs, rhs)
            return self.node("Mul", difference, difference)
        if op.kind == "prelu":
            above = self.node("Greater", lhs, self.constant(0))
            return self.node("Where", above, lhs, self.node("Mul", lhs, rhs))
        if op.kind in ("mod", "fmod"):
            rest = self.node("Mod", lhs, rhs, fmod=1)
            if op.kind == "fmod":
                return rest
            signs = self.node("Mul", self.node("Sign", rest), rhs)
            opposed = self.node("Less", signs, self.constant(0))
            return self.node("Where", opposed, self.node("Add", rest, rhs), rest)
        return self.node(op.kind.title(), lhs, rhs)

    def _resize(self, op: ops.Resize, src: str) -> str:
        shape = self.case.expected["dst"].shape
        sizes = self.constant(np.take(shape, TO_NCHW) if is_nhwc(self.case) else shape, np.int64)
        modes = {"coordinate_transformation_mode": op.coordinates, "nearest_mode": op.nearest}
        return self.node("Resize", src, "", "", sizes, mode=op.mode.removeprefix("bi"), **modes)

    def _attention(
        self, op: ops.Attention, query: str, key: str, value: str, mask: str | None = None
    ) -> str:
        self.opset = 23
        return self.node("Attention", query, key, value, mask, is_causal=op.causal)

    def _layernorm(self, op: ops.LayerNorm, src: str, scale: str, bias: str) -> str:
        return self.node("LayerNormalization", src, scale, bias, axis=op.axis, epsilon=op.epsilon)

    def _window(self, op: Any, size: Any) -> dict[str, Any]:
        attributes = {"kernel_shape": size, "strides": op.stride, "dilations": op.dilation}
        if op.padding == "same":
            return attributes | {"auto_pad": "SAME_UPPER"}
        (top, bottom), (left, right) = op.padding
        return attributes | {"pads": (top, left, bottom, right)}

    def _conv2d(self, op: ops.Conv2d, src: str, weights: str, bias: str | None = None) -> str:
        shape = self.case.inputs["weights"].shape
        window = self._window(op, shape[1:3] if op.layout == "nhwc" else shape[2:])
        return self.node("Conv", src, weights, bias, group=op.groups, **window)

    def _fullyconnected(self, op: Any, src: str, weights: str, bias: str | None = None) -> str:
        rows = src if self.case.inputs["src"].ndim == 2 else self.node("Flatten", src)
        return self.node("Gemm", rows, weights, bias, transB=1)

    def _matmul(self, op: ops.MatMul, lhs: str, rhs: str) -> str:
        def oriented(slot: str, name: str, transposed: bool) -> str:
            rank = self.case.inputs[slot].ndim
            order = [*range(rank - 2), rank - 1, rank - 2]
            return self.node("Transpose", name, perm=order) if transposed and rank > 1 else name

        left, right = oriented("lhs", lhs, op.transpose_lhs), oriented("rhs", rhs, op.transpose_rhs)
        return self.node("MatMul", left, right)

    def _pool2d(self, op: ops.Pool2d, src: str) -> str:
        if op.kind == "l2":
            src = self.node("Mul", src, src)
        kind = "MaxPool" if op.kind == "max" else "AveragePool"
        if op.size is None:
            result = self.node(f"Global{kind}", src)
        else:
            counting = {} if op.kind == "max" else {"count_include_pad": not op.exclude_padding}
            window = self._window(op, op.size)
            result = self.node(kind, src, ceil_mode=op.ceil_mode, **window, **counting)
        return self.node("Sqrt", result) if op.kind == "l2" else result

    def _softmax(self, op: ops.Softmax, src: str) -> str:
        scaled = src if op.beta == 1 else self.node("Mul", src, self.constant(op.beta))
        return self.node("LogSoftmax" if op.log else "Softmax", scaled, axis=op.axis)

    def _reshape(self, op: ops.Reshape, src: str) -> str:
        return self.node("Reshape", src, self.constant(op.shape, np.int64), allowzero=1)

    def _flatten(self, op: ops.Flatten, src: str) -> str:
        return self.node("Flatten", src, axis=op.axis)

    def _permute(self, op: ops.Permute, src: str) -> str:
        return self.node("Transpose", src, perm=op.order or None)

    def _pad(self, op: ops.Pad, src: str) -> str:
        if op.mode != "symmetric":
            widths = self.constant(np.transpose(op.widths).ravel(), np.int64)
            return self.node("Pad", src, widths, self.constant(op.value), mode=op.mode)
        sizes = self.case.inputs["src"].shape
        for axis, (size, (before, after)) in enumerate(zip(sizes, op.widths, strict=True)):
            cells = [*range(before)[::-1], *range(size), *range(size - after, size)[::-1]]
            src = self.node("Gather", src, self.constant(cells, np.int64), axis=axis)
        return src

    def _reduce(self, op: ops.Reduce, src: str) -> str:
        shape = self.case.inputs["src"].shape
        axes = sorted(
            {axis % len(shape) for axis in (range(len(shape)) if op.axes is None else op.axes)}
        )
        if not op.kind.startswith("arg"):
            kind = "SumSquare" if op.kind == "sum_squares" else op.kind.title()
            folded = self.constant(axes, np.int64)
            return self.node(
                f"Reduce{kind}", src, folded, keepdims=op.keepdims, noop_with_empty_axes=1
            )
        kind = f"Arg{op.kind[3:].title()}"
        if len(axes) == 1:
            return self.node(kind, src, axis=axes[0], keepdims=op.keepdims)
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        rows = self.node("Flatten", self.node("Transpose", src, perm=kept + axes), axis=len(kept))
        result = [
            1 if n in axes else size for n, size in enumerate(shape) if op.keepdims or n in kept
        ]
        return self.node("Reshape", self.node(kind, rows, axis=1), self.constant(result, np.int64))

    def _scaling(self, kind: str, x: str, info: Any) -> str:
        scale, zero_point, axis = astuple(info.quantization)
        parameters = self.constant(scale), self.constant(zero_point, info.dtype)
        return self.node(kind, x, *parameters, axis=axis)

    def _dequantize(self, op: ops.Operator, src: str) -> str:
        info = self.case.infos["src"]
        return self._scaling("DequantizeLinear", src, info) if info.quantization else src

    def _quantize(self, op: ops.Quantize, src: str) -> str:
        return self._scaling("QuantizeLinear", self._dequantize(op, src), self.case.infos["dst"])
