"""NNAPI's resizing and transposed convolution."""

from functools import partial

import numpy as np

from opslib.ops.products import ConvTranspose2d
from opslib.ops.resampling import Resize
from .nnapi import Call


def plane_of(shape, call):
    return shape[2:] if call.get("nchw") else shape[1:3]


def resize(mode, backend, case):
    call = Call(backend, case)
    if "scale_h" in call.operands:
        plane = plane_of(call.operands["input"]["shape"], call)
        size = (np.float32(plane) * np.float32([call["scale_h"], call["scale_w"]])).astype(int)
    else:
        size = call["out_h"], call["out_w"]
    coordinates, nearest = "asymmetric", "floor"
    if call.get("align_corners"):
        coordinates, nearest = "align_corners", "round_prefer_ceil"
    elif call.get("half_pixel_centers"):
        coordinates = "half_pixel" if mode == "bilinear" else "tf_half_pixel_for_nn"
    layout = "nchw" if call.get("nchw") else "nhwc"
    settings = {"coordinates": coordinates, "nearest": nearest, "layout": layout}
    return call.run(Resize(size, mode=mode, convention="tflite", **settings))


def transpose_conv(backend, case):
    call = Call(backend, case)
    window = call.window()
    if "output_shape" in call.operands:
        # The padding is that of the convolution which takes the output back to the input.
        outputs = np.array(plane_of(call["output_shape"], call))
        inputs = np.array(plane_of(call.operands["input"]["shape"], call))
        excess = (inputs - 1) * window["stride"] + call.operands["filter"]["shape"][1:3] - outputs
        cropped = excess.clip(min=0)
        window["padding"] = [(total // 2, total - total // 2) for total in cropped]
        window["output_padding"] = cropped - excess
    order = (0, 3, 1, 2) if call.get("nchw") else (0, 1, 2, 3)
    return call.run(
        ConvTranspose2d(**window),
        src=call.tensor("input"),
        weights=call.tensor("filter", lambda ohwi: ohwi.transpose(order)),
        bias=call.tensor("bias"),
    )


NNAPI = {
    "RESIZE_BILINEAR": partial(resize, "bilinear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(resize, "nearest"),
    "TRANSPOSE_CONV_2D": transpose_conv,
}
