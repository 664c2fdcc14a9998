"""A small case of every OpenCL kernel. As a script, it checks them on the default device."""

from dataclasses import replace

import numpy as np
import pyopencl.array

from opslib import OutputInfo, QuantizationInfo, TensorInfo, cl, ops, testing
from .helpers import noise
from .hostile import hostile_inputs
from .residuals import residual_case


def _codes(*shape):
    return np.random.default_rng(0).integers(-128, 128, shape).astype(np.int8)


def _int8_conv(op, weights):
    inputs = {
        "src": _codes(1, 6, 7, 6),
        "weights": _codes(*weights),
        "bias": np.arange(weights[0], dtype=np.int32),
    }
    infos = {
        slot: TensorInfo.of(inputs[slot], QuantizationInfo(0.1, 3)) for slot in ("src", "weights")
    }
    return testing.Case(op, inputs, **infos, dst=OutputInfo("int8", QuantizationInfo(5)))


def _with_outliers(*shape):
    x = noise(*shape)
    x.flat[[0, -1]] = 1e9
    return x


def _proposals():
    inputs = {
        "scores": noise(2, 5, 7, 2),
        "deltas": np.zeros((2, 5, 7, 8), np.float32),
        "anchors": np.float32([[0, 0, 15, 15], [0, 0, 31, 15]]),
        "image_sizes": np.float32([[40, 56], [33, 41]]),
    }
    op = ops.GenerateProposals(
        1 / 8, pre_nms_limit=40, post_nms_limit=9, iou_threshold=0.41, min_size=2
    )
    return testing.Case(op, inputs)


def _many_classes():
    corners = np.arange(30, dtype=np.float32)[:, None] * 20 + np.float32([0, 0, 9, 9] * 4)
    return testing.Case(
        ops.BoxNms(limit=7, method="linear"), {"scores": noise(30, 4), "boxes": corners}
    )


def block_product(rows, bits, quantizes):
    op = ops.BlockFullyConnected("relu", bits=bits, quantize_src=quantizes)
    codes = _codes(37, 84 * bits // 8).view(np.uint8)
    inputs = {"src": noise(rows, 84), "weights": codes, "scales": noise(37, 3), "bias": noise(37)}
    return testing.Case(op, inputs | ({"zero_points": codes[:, :3] & 15} if rows % 2 else {}))


SAMPLES = {
    "loop": testing.Case(
        ops.Gru(direction="both"),
        {"src": noise(3, 2, 5), "weights": noise(42, 5), "recurrent": noise(42, 7)},
    ),
    "scatter": testing.Case(
        ops.ScatterNd(reduction="add"),
        {"src": noise(9, 70), "indices": np.int32([[8], [-9], [8]]), "updates": noise(3, 70)},
    ),
    "weighted rows": testing.Case(
        ops.GridSample("cubic"), {"src": noise(2, 5, 4, 11), "grid": noise(2, 3, 3, 2)}
    ),
    "blocks by rows": block_product(1, 4, True),
    "blocks by tiles": block_product(14, 4, True),
    "exact blocks": block_product(7, 8, False),
    "cache": testing.Case(
        ops.UpdateCache(length=7, out_of_range="drop"),
        {"cache": noise(2, 3, 5, 9), "rows": noise(2, 3, 2, 9), "positions": np.int32([6, 1])},
    ),
    "broadcast": testing.Case(ops.Binary("mul"), {"lhs": noise(3, 1, 7), "rhs": noise(5, 1)}),
    "transpose": testing.Case(ops.Permute((0, 2, 1)), {"src": noise(2, 60, 61)}),
    "attention": testing.Case(
        ops.Attention(causal=True),
        {
            "query": noise(1, 2, 5, 3),
            "key": noise(1, 1, 70, 3),
            "value": noise(1, 1, 70, 5),
            "mask": noise(70) > -1,
            "lengths": np.int32([67]),
        },
    ),
    "decoding": testing.Case(
        ops.Attention(causal=True),
        {"query": noise(1, 2, 1, 4), "key": noise(1, 1, 150, 4), "value": noise(1, 1, 150, 5)},
    ),
    "pad": testing.Case(ops.Pad([(2, 1), (0, 0)], mode="reflect"), {"src": noise(4, 5)}),
    "conv": testing.Case(
        ops.Conv2d(padding=1), {"src": noise(1, 5, 5, 4), "weights": noise(9, 3, 3, 4)}
    ),
    "winograd": testing.Case(
        ops.Conv2d(padding=(1, 0), activation="relu"),
        {"src": noise(1, 7, 8, 17), "weights": noise(19, 3, 3, 17), "bias": noise(19)},
    ),
    "winograd beside outliers": testing.Case(
        ops.Conv2d(padding=1), {"src": _with_outliers(1, 5, 6, 18), "weights": noise(17, 3, 3, 18)}
    ),
    "int8 conv": _int8_conv(ops.Conv2d(2, padding=1, groups=2, rounding="double"), (10, 2, 3, 3)),
    "conv in parts": testing.Case(
        ops.FullyConnected(), {"src": noise(2, 2100), "weights": noise(5, 2100), "bias": noise(5)}
    ),
    "plain depthwise": testing.Case(
        ops.Conv2d(2, padding=1, groups=8), {"src": noise(2, 7, 6, 8), "weights": noise(8, 3, 3, 1)}
    ),
    "depthwise": _int8_conv(ops.Conv2d(padding=1, groups=6), (12, 3, 3, 1)),
    "pool": testing.Case(
        ops.Pool2d("avg", size=3, stride=1, padding=1), {"src": noise(1, 5, 4, 5)}
    ),
    "reduce in parts": testing.Case(ops.Reduce("mean", axes=0), {"src": noise(4200, 5)}),
    "argmax": testing.Case(ops.Reduce("argmax", axes=(0, 2)), {"src": noise(3, 4, 50)}),
    "softmax": testing.Case(ops.Softmax(), {"src": noise(3, 1100)}),
    "proposals": _proposals(),
    "layer norm": testing.Case(
        ops.LayerNorm(), {"src": noise(3, 1100) + 50, "scale": noise(1100), "bias": noise(1100)}
    ),
    "layer norm in vectors": testing.Case(
        ops.LayerNorm(), {"src": noise(3, 72), "scale": noise(72), "bias": noise(72)}
    ),
    "residual norm": residual_case(2, 2, 1100),
    "residual norm in vectors": residual_case(2, 3, 72, dtype="float16"),
    "group norm": testing.Case(
        ops.GroupNorm(3), {"src": noise(2, 300, 21) + 50, "scale": noise(21), "bias": noise(21)}
    ),
    "local response": testing.Case(ops.LocalResponseNorm(4, alpha=1), {"src": noise(3, 5, 7)}),
    "running sums": testing.Case(
        ops.CumSum(exclusive=True, reverse=True), {"src": noise(1100, 5).astype(np.float16)}
    ),
    "bilinear": testing.Case(ops.Resize((5, 7)), {"src": noise(2, 3, 4, 3)}),
    "nearest": testing.Case(ops.Resize((5, 3), mode="nearest"), {"src": _codes(1, 3, 4, 8)}),
    "transposed conv": testing.Case(
        ops.ConvTranspose2d(2, padding=1, output_padding=(0, 3)),
        {"src": noise(2, 3, 2, 2), "weights": noise(5, 2, 3, 2), "bias": noise(5)},
    ),
    "roi pool": testing.Case(
        ops.RoiPool(2),
        {"src": noise(1, 5, 6, 5), "rois": np.float32([[0, -3, 1, 9, 4], [7, 0, 0, 1, 1]])},
    ),
    "gather": testing.Case(
        ops.GatherNd(), {"src": noise(3, 4, 5), "indices": np.int64([[2, -1], [3, 0], [0, -5]])}
    ),
    "postprocess": testing.Case(
        ops.DetectionPostprocess(method="regular", limit=12),
        {"scores": noise(2, 9, 3), "deltas": noise(2, 9, 4), "anchors": abs(noise(9, 4))},
    ),
    "soft suppression": _many_classes(),
    "roi align": testing.Case(
        ops.RoiAlign(2),
        {"src": noise(1, 5, 6, 5), "rois": np.float32([[0, -3, 1, 9, 4], [7, 0, 0, 1, 1]])},
    ),
}


def posing_as(backend, **limits):
    """The backend, planning as for a device with other limits."""
    other = cl.Backend(queue=backend.queue)
    other._device = replace(other._device, **limits)
    return other


def posing_as_a_gpu(backend, **limits):
    """Even small tensors get the programs that are meant for large ones."""
    eager = {
        "is_gpu": True,
        "specialises_from": 0,
        "winograd_sides": (2, 4),
        "has_tensor_cores": False,
        "has_wgmma": False,
    }
    return posing_as(backend, **eager | limits)


def posing_as_a_phone(backend, **limits):
    """Without float64 or a promise of exact division, and with subnormal numbers flushed."""
    exact, flush = "-cl-fp32-correctly-rounded-divide-sqrt", "-cl-denorms-are-zero"
    options = backend._device.options.replace(exact, flush)
    return posing_as(backend, has_float64=False, options=options, **limits)


def check_in_place(backend, case):
    arrays = {slot: pyopencl.array.to_device(backend.queue, x) for slot, x in case.inputs.items()}
    backend.configure(case.op, **case.infos).run_op({**arrays, "dst": arrays["src"]})
    testing.check_outputs(case, arrays["src"].get())


def check(backend, case):
    testing.check_outputs(case, backend.configure(case.op, **case.infos)(case.inputs))


if __name__ == "__main__":
    print(cl.Backend())
    for sample in SAMPLES.values():
        for is_gpu in (False, True):
            check(posing_as_a_gpu(cl.Backend(), is_gpu=is_gpu, compute_units=4), sample)
    for name in ("layer norm", "softmax", "running sums"):
        check_in_place(cl.Backend(), SAMPLES[name])
    check_in_place(posing_as_a_phone(cl.Backend()), SAMPLES["layer norm"])
    for name in (
        "roi pool",
        "roi align",
        "gather",
        "scatter",
        "weighted rows",
        "cache",
        "postprocess",
        "soft suppression",
        "proposals",
    ):
        kernel = cl.configure(SAMPLES[name].op, **SAMPLES[name].infos)
        for inputs in hostile_inputs(SAMPLES[name], rounds=2):
            kernel(inputs)
