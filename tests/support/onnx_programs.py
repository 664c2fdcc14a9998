"""Random ONNX programs, with ONNX Runtime's value for every tensor.

Each node is run as it is added, by itself, so that ONNX Runtime rounds every float16 result. Most
operators have one right answer, and take extreme values. Those that round in their own ways get
moderate values, and their results go on only to operators that do not magnify an error.
"""

import math
import random
from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from .onnx_models import run_in_onnxruntime

DTYPES = [*["float32"] * 5, "float16", "float16", "int32", "int64", "int8", "uint8", "bool"]
EXTREMES = [0.0, -0.0, 1e-40, 6e-8, 1e-20, 2049, 65504, 2**24 + 2, 1e20, 3e38, math.inf, math.nan]
REFUSALS = runtime.Fail, runtime.InvalidArgument, runtime.InvalidGraph, runtime.NotImplemented


class Tensor(NamedTuple):
    name: str
    data: np.ndarray
    # How far another runtime's elements may be from these.
    error: float = 0


class UnfitError(Exception):
    """ONNX leaves the node undefined on these values, or ONNX Runtime lacks it."""


def require(condition):
    if not condition:
        raise UnfitError


def peak(x):
    return float(abs(x.data.astype(np.float64)).max(initial=0))


class Program:
    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.opset = self.rng.choice([18, 19, 21])
        self.nodes, self.inputs, self.constants, self.results = [], [], [], []
        self.is_wild = self.rng.random() < 0.5
        shape = [
            self.rng.choice([1, 2, 3, 4, 6]) for _ in range(self.rng.choice([1, 2, 3, 4, 4, 4]))
        ]
        first = self.leaf(self.values(shape, self.rng.choice(DTYPES)), is_input=True)
        length = self.rng.randint(3, 12)
        while len(self.nodes) < length:
            x = self.rng.choice([first, *self.results, *self.results[-1:] * 12])
            try:
                self.rng.choice(STEPS)(self, x)
            except UnfitError:
                continue
        read = {name for node in self.nodes for name in node.input}
        self.outputs = [y for y in self.results if y.name not in read or self.rng.random() < 0.1]
        self.model = self.model_of(self.nodes, self.inputs, [y.name for y in self.outputs])

    def model_of(self, nodes, inputs, outputs):
        read = {name for node in nodes for name in node.input}
        graph = helper.make_graph(
            nodes,
            "program",
            [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
                )
                for name, x, _ in inputs
            ],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [numpy_helper.from_array(x, name) for name, x, _ in self.constants if name in read],
        )
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def values(self, shape, dtype, is_tame=False):
        dtype, data = np.dtype(dtype), self.numbers.standard_normal(shape)
        if dtype.kind == "b":
            return np.asarray(data > 0)
        if dtype.kind == "f":
            extremes = [*EXTREMES, *np.negative(EXTREMES)]
        else:
            codes = np.iinfo(dtype)
            data = np.asarray(data * 9).astype(np.int64)
            extremes = np.array([codes.min, codes.max, codes.max // 2, codes.max // 127], dtype)
        is_extreme = self.numbers.random(shape) < 0.2 * (self.is_wild and not is_tame)
        with np.errstate(over="ignore"):
            chosen = np.asarray(self.numbers.choice(extremes, shape)).astype(dtype)
        return np.where(is_extreme, chosen, np.asarray(data).astype(dtype))

    def leaf(self, data, is_input=False):
        tensor = Tensor(f"in{len(self.inputs) + len(self.constants)}", np.asarray(data))
        (self.inputs if is_input else self.constants).append(tensor)
        return tensor

    def partner(self, x):
        """A tensor of the same type that broadcasts to ``x``."""
        alike = [
            y for y in self.results if (y.data.shape, y.data.dtype) == (x.data.shape, x.data.dtype)
        ]
        if alike and self.rng.random() < 0.4:
            return self.rng.choice(alike)
        shape = [self.rng.choice([n, 1]) for n in x.data.shape[self.rng.randint(0, x.data.ndim) :]]
        return self.leaf(self.values(shape, x.data.dtype, x.error > 0), self.rng.random() < 0.3)

    def axis(self, x):
        require(x.data.ndim)
        return self.rng.randrange(-x.data.ndim, x.data.ndim)

    def add(self, op, *inputs, gain=1.0, rounds=0.0, outputs=1, **attributes):
        """The node multiplies its inputs' errors by ``gain``, or takes none if that is None.

        If it ``rounds`` in its own way, that is the size of the terms that it works with.
        """
        inputs = [x if x is None or isinstance(x, Tensor) else self.leaf(x) for x in inputs]
        given = [x for x in inputs if x is not None]
        inherited = max(x.error for x in given)
        require(not inherited or gain is not None)
        require(
            not (inherited or rounds)
            or all(peak(x) < 1e3 for x in given if x.data.dtype.kind == "f")
        )
        names = [f"t{len(self.results) + n}" for n in range(outputs)]
        node = helper.make_node(op, [x.name if x else "" for x in inputs], names, **attributes)
        fed = list({x.name: x for x in given if not any(x is y for y in self.constants)}.values())
        try:
            arrays = run_in_onnxruntime(self.model_of([node], fed, names), [x.data for x in fed])
        except REFUSALS:
            raise UnfitError from None
        require(all(0 < y.size <= 4096 for y in arrays))
        results = [Tensor(name, y) for name, y in zip(names, arrays, strict=True)]
        if inherited or rounds:
            # A float16 result is rounded once, but the terms behind it are float32.
            last_place = float(np.finfo(arrays[0].dtype).eps) * peak(results[0])
            error = inherited * (gain or 0) + 2e-6 * rounds + 2 * last_place + 1e-7
            require(error < 0.02)
            results = [y._replace(error=error) for y in results]
        self.nodes.append(node)
        self.results += results
        return results[0]


def has_nan(*tensors):
    return any(np.isnan(x.data).any() for x in tensors)


def reshape(p, x):
    sizes, left = [], x.data.size
    for _ in range(p.rng.randint(0, 4)):
        sizes.append(p.rng.choice([n for n in range(1, min(left, 12) + 1) if left % n == 0]))
        left //= sizes[-1]
    sizes.insert(p.rng.randint(0, len(sizes)), p.rng.choice([left, -1]))
    p.add("Reshape", x, np.int64(sizes))


def transpose(p, x):
    require(x.data.ndim > 1)
    p.add("Transpose", x, perm=p.rng.sample(range(x.data.ndim), x.data.ndim))


def view(p, x):
    axis = p.axis(x)
    match p.rng.randrange(6):
        case 0:
            p.add("Flatten", x, axis=axis)
        case 1:
            p.add(p.rng.choice(["Squeeze", "Unsqueeze"]), x, np.int64([axis]))
        case 2:
            p.add("Expand", x, np.int64([2 if n == 1 else 1 for n in (1, *x.data.shape)]))
        case 3:
            p.add("Tile", x, p.numbers.integers(1, 3, x.data.ndim))
        case 4:
            require(x.data.shape[axis] > 1)
            p.add("Split", x, axis=axis, num_outputs=2, outputs=2)
        case 5:
            p.add("Concat", x, p.rng.choice([x, p.partner(x)]), axis=axis)


def slice_(p, x):
    starts, ends = (np.int64([p.rng.choice([0, 1, 2, -1, -2, 99, -99])]) for _ in range(2))
    step = p.rng.choice([1, 1, 2, -1, -3])
    p.add("Slice", x, starts, ends, np.int64([p.axis(x)]), np.int64([step]))


def pad(p, x):
    mode = p.rng.choice(["constant", "constant", "edge", "reflect"])
    widths = p.numbers.choice([0, 0, 1, 2], (2, x.data.ndim))
    require(x.data.ndim and (mode != "reflect" or (widths < x.data.shape).all()))
    fill = p.rng.choice([None, p.values((), x.data.dtype)]) if mode == "constant" else None
    p.add("Pad", x, widths.ravel(), fill, mode=mode)


def gather(p, x):
    axis, op = p.axis(x), p.rng.choice(["Gather", "GatherElements"])
    shape = p.rng.choice([(), (3,), (2, 2)]) if op == "Gather" else x.data.shape
    indices = p.numbers.integers(-x.data.shape[axis], x.data.shape[axis], shape)
    p.add(op, x, p.leaf(indices, p.rng.random() < 0.5), axis=axis)


def cast(p, x):
    dtype = np.dtype(p.rng.choice(DTYPES))
    if x.data.dtype.kind == "f" and dtype.kind in "iu":
        require(peak(x) < np.iinfo(dtype).max and (dtype.kind == "i" or x.data.min() >= 0))
    p.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype), gain=None)


def arithmetic(p, x):
    op, y = p.rng.choice(["Add", "Sub", "Mul", "Mul", "Div", "Max", "Min", "Mod"]), p.partner(x)
    x, y = p.rng.sample([x, y], 2)
    if op in ("Div", "Mod"):
        # The sign of a zero that is computed is free, and integers trap on these divisors.
        require(y.data.all() and (y.data.dtype.kind == "f" or (y.data.astype(int) != -1).all()))
    gain = {"Mul": peak(x) + peak(y), "Div": None, "Mod": None}.get(op, 2)
    attributes = {"fmod": int(x.data.dtype.kind == "f")} if op == "Mod" else {}
    p.add(op, x, y, gain=gain, **attributes)


def choose(p, x):
    y = p.partner(x)
    condition = p.add(p.rng.choice(["Less", "Equal", "GreaterOrEqual"]), x, y, gain=None)
    p.add("Where", condition, x, y)


def exact_function(p, x):
    op = p.rng.choice(["Abs", "Neg", "Relu", "Clip", "Floor", "Ceil", "Round", "Sign", "Not"])
    require(op not in ("Relu", "Clip", "Sign") or not has_nan(x))
    bounds = [p.rng.choice([None, p.values((), x.data.dtype, True)]) for _ in range(2)]
    gain = 1 if op in ("Abs", "Neg", "Relu", "Clip") else None
    p.add(op, x, *bounds * (op == "Clip"), gain=gain)


def selection(p, x):
    require(not has_nan(x))
    axis, keepdims = p.axis(x), p.rng.randrange(2)
    match p.rng.choice(["ReduceMax", "ReduceMin", "ArgMax", "ArgMin", "TopK"]):
        case "TopK":
            k = np.int64([p.rng.randint(1, x.data.shape[axis])])
            p.add("TopK", x, k, axis=axis, largest=keepdims, outputs=2, gain=None)
        case "ArgMax" | "ArgMin" as op:
            last = p.rng.randrange(2)
            p.add(op, x, axis=axis, keepdims=keepdims, select_last_index=last, gain=None)
        case op:
            p.add(op, x, np.int64([axis]), keepdims=keepdims)


def reduction(p, x):
    op = p.rng.choice(["ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "CumSum"])
    axis, keepdims = p.axis(x), {} if op == "CumSum" else {"keepdims": p.rng.randrange(2)}
    count, is_real = x.data.shape[axis], x.data.dtype.kind == "f"
    # ONNX Runtime sums integers in float64.
    require(is_real or peak(x) * count < (2**26 if op == "ReduceL2" else 2**53))
    axes = np.int64(axis if op == "CumSum" else [axis])
    p.add(op, x, axes, gain=count, rounds=is_real * count * (peak(x) + 1e-3), **keepdims)


def smooth_function(p, x):
    require(x.data.dtype.kind == "f")
    op = p.rng.choice(["Sigmoid", "Tanh", "Erf", "Softsign", "HardSwish", "Elu", "Selu", "Softmax"])
    attributes = {"axis": p.axis(x)} if op == "Softmax" else {}
    y = p.add(op, x, gain=2, rounds=1 + peak(x), **attributes)
    if op == "Sigmoid":
        p.add("Mul", x, y, gain=1 + peak(x))


def product(p, x):
    require(x.data.dtype.kind == "f" and x.data.ndim)
    depth = x.data.shape[-1]
    weights = p.leaf(p.values((depth, 3), x.data.dtype, True), p.rng.random() < 0.3)
    gain = depth * peak(weights)
    bounds = {"gain": gain, "rounds": gain * peak(x) + 1}
    if x.data.ndim != 2:
        p.add("MatMul", x, weights, **bounds)
    else:
        bias = p.values(p.rng.choice([(3,), (1, 3), ()]), x.data.dtype, True)
        p.add("Gemm", x, weights, bias, alpha=p.rng.choice([1.0, 0.3]), **bounds)


def layer(p, x):
    require(x.data.dtype.kind == "f" and x.data.ndim in (3, 4))
    (_, channels, *plane), dtype = x.data.shape, x.data.dtype
    taps = [p.rng.randint(1, min(n, 3)) for n in plane]
    window = {"strides": [p.rng.randint(1, 2) for _ in plane]}
    window["pads"] = [p.rng.randrange(n) for n in taps * 2]
    match p.rng.choice(["Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool", "norm", "size"]):
        case "Conv" | "ConvTranspose" as op:
            weights = p.values((channels, channels, *taps), dtype, True) / 4
            gain = float(abs(weights).sum()) / channels * 2
            bias = p.rng.choice([None, p.values((channels,), dtype, True)])
            y = p.add(op, x, weights, bias, gain=gain, rounds=gain * peak(x) + 1, **window)
            if p.rng.random() < 0.5:
                k = p.leaf(p.values((channels, *[1] * len(plane)), dtype, True))
                p.add(p.rng.choice(["Mul", "Add", "Sub"]), y, k, gain=1 + peak(k))
        case "norm":
            scale, bias, mean, root = (p.values((channels,), dtype, True) for _ in range(4))
            statistics = scale, bias, mean, root * root + 1
            p.add("BatchNormalization", x, *statistics, gain=4, rounds=4 * peak(x) + 16)
        case "size":
            scales = np.float32([1, 1, *(p.rng.choice([1, 2, 3]) for _ in plane)])
            mode = p.rng.choice(["nearest", "linear"])
            p.add("Resize", x, None, scales, mode=mode, rounds=1 + peak(x))
        case op:
            window["ceil_mode"] = p.rng.randrange(2)
            p.add(op, x, kernel_shape=taps, rounds=1 + peak(x), **window)


def quantize(p, x):
    require(x.data.dtype.kind == "f" and peak(x) < 1e6)
    scale = np.array(p.rng.choice([0.5, 0.125, 2**-6]), x.data.dtype)
    zero_point = p.values((), p.rng.choice(["int8", "uint8"]))
    codes = p.add("QuantizeLinear", x, scale, zero_point, gain=None)
    p.add("DequantizeLinear", codes, scale, zero_point)


STEPS = [reshape, transpose, transpose, view, view, slice_, pad, gather, cast, choose, selection]
STEPS += [arithmetic, arithmetic, exact_function, reduction, smooth_function, product, quantize]
STEPS += [layer] * 4
