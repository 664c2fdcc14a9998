"""NNAPI operations in terms of opslib's operators."""

from functools import partial

import numpy as np

from opslib import OutputInfo, TensorInfo, ops
from .operands import array_of, info_of

FUSED = [None, "relu", "relu1", "relu6"]


class Call:
    """One case's operands, by name."""

    def __init__(self, backend, case):
        self.backend = backend
        self.operands = {x["name"]: x for x in case["inputs"] if not x.get("omitted")}
        self.output = info_of(case["outputs"][0])

    def __getitem__(self, name):
        return array_of(self.operands[name]).tolist()

    def get(self, name, default=None):
        return self[name] if name in self.operands else default

    def tensor(self, name, change=np.asarray):
        """An array with its info. ``change`` must leave channels, if it has them, first."""
        array, info = change(array_of(self.operands[name])), info_of(self.operands[name])
        quantization = None if name == "bias" else info.quantization
        if quantization is not None and quantization.axis is not None:
            quantization = type(quantization)(quantization.scale, quantization.zero_point, 0)
        return array, TensorInfo.of(array, quantization)

    def run(self, op, **tensors):
        tensors = tensors or {"src": self.tensor("input")}
        infos = {slot: info for slot, (_, info) in tensors.items()}
        dst = OutputInfo(self.output.dtype, self.output.quantization)
        kernel = self.backend.configure(op, **infos, dst=dst)
        # NNAPI has no rank 0.
        return [np.atleast_1d(kernel(**{slot: array for slot, (array, _) in tensors.items()}))]

    def window(self):
        if "padding_scheme" in self.operands:
            padding = {1: "same", 2: "valid"}[self["padding_scheme"]]
        else:
            padding = (self["pad_top"], self["pad_bottom"]), (self["pad_left"], self["pad_right"])
        return {
            "stride": (self["stride_h"], self["stride_w"]),
            "padding": padding,
            "dilation": (self.get("dilation_h", 1), self.get("dilation_w", 1)),
            "activation": FUSED[self["activation"]],
            "layout": "nchw" if self.get("nchw") else "nhwc",
        }


def conv(call):
    window, src = call.window(), call.tensor("input")
    depthwise = "depth_multiplier" in call.operands
    channels = src[0].shape[1 if window["layout"] == "nchw" else 3]

    def arranged(weights):
        ohwi = weights.transpose(3, 1, 2, 0) if depthwise else weights
        return ohwi.transpose(0, 3, 1, 2) if window["layout"] == "nchw" else ohwi

    op = ops.Conv2d(groups=channels if depthwise else call.get("groups", 1), **window)
    return call.run(op, src=src, weights=call.tensor("filter", arranged), bias=call.tensor("bias"))


def pool(kind, call):
    return call.run(ops.Pool2d(kind, size=(call["filter_h"], call["filter_w"]), **call.window()))


def fully_connected(call):
    weights = call.tensor("weights")
    src = call.tensor("input", lambda x: x.reshape(-1, weights[0].shape[1]))
    op = ops.FullyConnected(FUSED[call["activation"]])
    return call.run(op, src=src, weights=weights, bias=call.tensor("bias"))


def with_two(op, call):
    return call.run(op, lhs=call.tensor("a"), rhs=call.tensor("b"))


def binary(kind, call):
    return with_two(ops.Binary(kind, activation=FUSED[call.get("activation", 0)]), call)


def softmax(log, call):
    return call.run(ops.Softmax(call.get("axis", -1), beta=call["beta"], log=log))


def reduce(kind, call):
    axes = call.get("axes", call.get("axis"))
    return call.run(ops.Reduce(kind, axes=axes, keepdims=call.get("keep_dims", 0) > 0))


def activation(function, call):
    return call.run(ops.Activation(function, alpha=call.get("alpha")))


def pad(call):
    mode = ["reflect", "symmetric"][call["mode"]] if "mode" in call.operands else "constant"
    value, quantization = call.get("pad_value"), call.output.quantization
    if value is not None and quantization is not None:
        value = (value - quantization.zero_point) * quantization.scale
    return call.run(ops.Pad(call["paddings"], mode=mode, value=value or 0))


def shape_only(call, change):
    return call.run(ops.Reshape(change(call.tensor("input")[0]).shape))


def squeeze(call):
    axes = call.get("axes")
    return shape_only(call, lambda x: np.squeeze(x, tuple(axes) if axes else None))


def transpose(call):
    return call.run(ops.Permute(call.get("perm") or range(call.output.ndim)[::-1]))


def concatenation(call):
    parts = [name for name in call.operands if name != "axis"]
    tensors = {f"src{n}": call.tensor(name) for n, name in enumerate(parts)}
    return call.run(ops.Concat(call["axis"], count=len(parts)), **tensors)


def split(call):
    src, info = call.tensor("input")
    kernel = call.backend.configure(ops.Split(call["num_splits"], axis=call["axis"]), src=info)
    return kernel(src=src) if len(kernel.outputs) > 1 else [kernel(src=src)]


def sized_slice(call):
    spans = zip(call["begin"], call["size"], strict=True)
    return call.run(ops.Slice([(start, None if n < 0 else start + n) for start, n in spans]))


def strided_slice(call):
    slices = []
    for axis, bounds in enumerate(zip(call["begin"], call["end"], call["strides"], strict=True)):
        start, stop, step = bounds
        masked = [call[f"{name}_mask"] >> axis & 1 for name in ("begin", "end")]
        slices.append((None if masked[0] else start, None if masked[1] else stop, step))
    (result,) = call.run(ops.Slice(slices))
    shrunk = [axis for axis in range(result.ndim) if call["shrink_axis_mask"] >> axis & 1]
    return [np.atleast_1d(result.squeeze(tuple(shrunk)))]


def blocks(kind, call):
    return call.run(kind(call["block_size"], layout="nchw" if call.get("nchw") else "nhwc"))


OPERATIONS = {
    "CONCATENATION": concatenation,
    "SPLIT": split,
    "SLICE": sized_slice,
    "STRIDED_SLICE": strided_slice,
    "TILE": lambda call: call.run(ops.Tile(call["multiples"])),
    "DEPTH_TO_SPACE": partial(blocks, ops.DepthToSpace),
    "SPACE_TO_DEPTH": partial(blocks, ops.SpaceToDepth),
    "CONV_2D": conv,
    "DEPTHWISE_CONV_2D": conv,
    "GROUPED_CONV_2D": conv,
    "AVERAGE_POOL_2D": partial(pool, "avg"),
    "MAX_POOL_2D": partial(pool, "max"),
    "L2_POOL_2D": partial(pool, "l2"),
    "FULLY_CONNECTED": fully_connected,
    "BATCH_MATMUL": lambda call: with_two(
        ops.MatMul(call["adj_a"], transpose_rhs=call["adj_b"]), call
    ),
    "SOFTMAX": partial(softmax, False),
    "LOG_SOFTMAX": partial(softmax, True),
    "MAXIMUM": partial(binary, "max"),
    "MINIMUM": partial(binary, "min"),
    "QUANTIZE": lambda call: call.run(ops.Quantize()),
    "DEQUANTIZE": lambda call: call.run(
        ops.Dequantize(), src=(array_of(x := call.operands["input"]), info_of(x))
    ),
    "CAST": lambda call: call.run(ops.Cast(call.output.dtype)),
    "RESHAPE": lambda call: call.run(ops.Reshape(call["shape"])),
    "EXPAND_DIMS": lambda call: shape_only(call, lambda x: np.expand_dims(x, call["axis"])),
    "SQUEEZE": squeeze,
    "TRANSPOSE": transpose,
    "PAD": pad,
    "PAD_V2": pad,
    "MIRROR_PAD": pad,
    **{name: partial(binary, name.lower()) for name in ("ADD", "SUB", "MUL", "DIV")},
    **{name: partial(reduce, name.lower()) for name in ("MEAN", "ARGMAX", "ARGMIN")},
    **{
        f"REDUCE_{name}": partial(reduce, name.lower())
        for name in ("SUM", "PROD", "MAX", "MIN", "ALL", "ANY")
    },
    **{
        name: partial(activation, name.lower())
        for name in (
            "RELU",
            "RELU1",
            "RELU6",
            "LOGISTIC",
            "TANH",
            "HARD_SWISH",
            "ELU",
            "ABS",
            "SQRT",
        )
    },
}

NNAPI = {
    name: lambda backend, case, operation=operation: operation(Call(backend, case))
    for name, operation in OPERATIONS.items()
}
