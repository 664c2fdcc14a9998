"""Shapes beyond the property suite's, which reach cache blocking and split reductions."""

import numpy as np
import pytest

from opslib import OutputInfo, QuantizationInfo, TensorInfo, cpu, ops, testing
from ..support.cases import check, random_case

pytestmark = pytest.mark.slow

PRODUCTS = {
    "k-blocks within a run": (ops.Conv2d(padding=1), (1, 9, 11, 801), (37, 3, 3, 801)),
    "k-blocks of several runs": (
        ops.Conv2d(padding=2, dilation=2),
        (2, 13, 9, 110),
        (40, 3, 3, 110),
    ),
    "blocks of rows": (ops.Conv2d(2, padding=3), (1, 75, 75, 3), (40, 7, 7, 3)),
    "blocks within a row": (ops.Conv2d(padding=(0, 2)), (1, 3, 1101, 5), (19, 2, 5, 5)),
    "strided pointwise": (ops.Conv2d(2), (1, 27, 27, 1030), (70, 1, 1, 1030)),
    "many groups": (ops.Conv2d(padding=1, groups=32), (1, 14, 14, 512), (512, 3, 3, 16)),
    "streamed windows": (ops.Conv2d(2, padding=1), (2, 301, 420, 3), (16, 3, 3, 3)),
    "wide dilation": (ops.Conv2d(padding="same", dilation=36), (1, 33, 33, 24), (9, 3, 3, 24)),
    "dilation over deep taps": (
        ops.Conv2d(padding=12, dilation=12),
        (2, 19, 21, 331),
        (37, 3, 3, 331),
    ),
    "groups": (
        ops.Conv2d(padding=1, groups=4, activation="gelu"),
        (1, 15, 15, 300),
        (92, 3, 3, 75),
    ),
    "depthwise": (ops.Conv2d(padding=2, groups=42), (1, 20, 75, 42), (42, 5, 5, 1)),
    "crowded depthwise": (
        ops.Conv2d(padding=1, groups=128, activation="gelu"),
        (1, 5, 19, 128),
        (128, 3, 3, 1),
    ),
    "dilated depthwise": (
        ops.Conv2d(padding=6, dilation=6, groups=64),
        (1, 9, 19, 64),
        (64, 3, 3, 1),
    ),
    "upright depthwise": (ops.Conv2d(padding=(3, 0), groups=75), (1, 19, 1, 75), (75, 7, 1, 1)),
    "large depthwise": (ops.Conv2d(padding=15, groups=19), (1, 9, 43, 19), (19, 3, 31, 1)),
    "long depthwise": (ops.Conv2d(padding=(0, 31), groups=19), (1, 1, 150, 19), (19, 1, 63, 1)),
    "longer depthwise": (ops.Conv2d(padding=(0, 31), groups=19), (1, 1, 99, 19), (19, 1, 65, 1)),
    "prefetched weights": (ops.FullyConnected(), (50, 2051), (203, 2051)),
    "streamed rows": (ops.FullyConnected(), (13_001, 24), (151, 24)),
    "one row": (ops.FullyConnected(), (1, 2048), (1000, 2048)),
    "two padded pixels": (ops.Conv2d(padding=1), (2, 1, 2, 37), (21, 3, 3, 37)),
    "one filter": (ops.FullyConnected(activation="gelu"), (301, 1031), (1, 1031)),
    "few rows, in bands": (ops.MatMul(), (2, 7, 203), (2, 203, 2011)),
    "few rows, in whole lines": (ops.MatMul(), (2, 4, 203), (2, 203, 1013)),
    "few rows, in k-blocks": (ops.MatMul(), (3, 1031), (1031, 19)),
    "few rows, transposed": (ops.MatMul(transpose_rhs=True), (2, 7, 203), (2, 301, 203)),
    "one panel already": (ops.MatMul(), (3, 37, 1031), (3, 1031, 16)),
    "one panel, few tiles": (ops.MatMul(), (40, 1031), (1031, 16)),
    "few filters, in columns": (ops.MatMul(), (2, 67, 203), (2, 203, 3)),
    "outer product": (ops.MatMul(), (67, 1), (1, 1024)),
    "tall": (ops.MatMul(), (2, 1003, 17), (2, 17, 99)),
}

NEAREST = {"mode": "nearest", "coordinates": "asymmetric", "nearest": "floor"}
OTHERS = {
    "sum of everything": (ops.Reduce("sum"), (300_007,)),
    "split over outer axes": (ops.Reduce("mean", axes=(0, 2)), (41, 3, 1031)),
    "split across rows": (ops.Reduce("max", axes=1), (2, 9001, 13)),
    "several bands": (ops.Reduce("sum", axes=0), (19, 20_011)),
    "few long rows": (ops.Reduce("min", axes=0), (13, 49_001)),
    "a few rows": (ops.Reduce("mean", axes=0), (7, 2011)),
    "rows together": (ops.Reduce("mean", axes=(0, 2)), (3, 67, 141)),
    "long rows together": (ops.Reduce("sum", axes=1), (65, 2111)),
    "joined rows": (ops.Reduce("mean", axes=(0, 2)), (3, 5, 4000, 3)),
    "short softmax": (ops.Softmax(), (1003, 2)),
    "short log softmax": (ops.Softmax(log=True, beta=3), (67, 7)),
    "argmax together": (ops.Reduce("argmax", axes=1), (65, 37)),
    "rows far apart": (ops.Reduce("argmin", axes=1), (17, 523, 241)),
    "prefetched transpose": (ops.Permute((1, 0)), (1501, 1403)),
    "split argmax": (ops.Reduce("argmax"), (301, 499)),
    "split argmin across rows": (ops.Reduce("argmin", axes=0), (30_011, 5)),
    "long softmax": (ops.Softmax(), (2, 50_021)),
    "tall softmax": (ops.Softmax(0, log=True), (3001, 21)),
    "staged transpose": (ops.Permute((0, 2, 1)), (2, 2048, 75)),
    "transpose": (ops.Permute((0, 2, 1)), (2, 301, 531)),
    "one plane among threads": (ops.Permute((1, 0)), (197, 523)),
    "to planes": (ops.Permute((2, 0, 1)), (67, 71, 3)),
    "to pixels": (ops.Permute((1, 2, 0)), (3, 67, 71)),
    "large window": (ops.Pool2d("avg", size=(25, 17), stride=3, padding=4), (1, 40, 40, 19)),
    "crowded window": (ops.Pool2d("max", size=3, stride=2), (1, 7, 11, 1024)),
    "prefetched resampling": (ops.Resize((301, 330)), (1, 97, 101, 21)),
    "repeated pixels": (ops.Resize((14, 111), **NEAREST), (2, 7, 37, 3)),
    "repeated planes": (ops.Resize((7, 300), layout="nchw", **NEAREST), (2, 3, 7, 75)),
    "large cells": (ops.Pad([(1, 2), (0, 0)], mode="reflect"), (5, 1001)),
}


@pytest.fixture(params=[*cpu.targets(), "cl"])
def backends(request):
    """Backends that must all give the same bytes."""
    if request.param == "cl":
        return [request.getfixturevalue("cl_backend")]
    return [cpu.Backend(threads=threads, target=request.param) for threads in (1, 3)]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "uint8"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name, dtype, backends):
    op, *shapes = PRODUCTS[name]
    dst = OutputInfo(dtype, QuantizationInfo(1.1, 20)) if "int" in dtype else None
    check(
        backends,
        random_case(op, dtype, dst, **dict(zip(op._slots.inputs, shapes, strict=False))),
    )


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("name", OTHERS)
def test_other_operators(name, dtype, backends):
    op, shape = OTHERS[name]
    check(backends, random_case(op, dtype, src=shape))


@pytest.mark.parametrize("target", cpu.targets())
@pytest.mark.parametrize("kind", ["sum", "min", "argmax"])
def test_more_parts_than_groups_of_rows(kind, target):
    case = random_case(ops.Reduce(kind, axes=0), "float32", src=(13, 10_101))
    check([cpu.Backend(threads=threads, target=target) for threads in (1, 3)], case)


def test_convolution_copies_no_more_than_a_band_of_its_input():
    src, weights = TensorInfo((1, 512, 512, 32), "float32"), TensorInfo((32, 3, 3, 32), "float32")
    conv = cpu.Backend(threads=2).configure(ops.Conv2d(padding="same"), src=src, weights=weights)
    assert conv.workspace_size < src.nbytes / 50


def test_winograd_meets_the_plain_tolerance_on_noise_and_can_be_switched_off():
    case = random_case(
        ops.Conv2d(padding=1), "float32", src=(1, 28, 28, 64), weights=(64, 3, 3, 64)
    )
    quick, plain = (cpu.Backend(winograd=x).configure(case.op, **case.infos) for x in (True, False))
    assert ("Winograd" in quick.algorithm, "Winograd" in plain.algorithm) == (True, False)
    sizes = plain({slot: abs(x) for slot, x in case.inputs.items()})
    assert (abs(quick(case.inputs) - case.expected["dst"]) < 576 * 2**-23 * sizes).all()

    src = case.inputs["src"].copy()
    src[0, 9, 9, 0] = np.inf
    assert np.isinf(plain(src=src, weights=case.inputs["weights"])).sum() == 9 * 64
    rows, columns = np.nonzero(
        ~np.isfinite(quick(src=src, weights=case.inputs["weights"]))[0].all(-1)
    )
    assert max(abs(rows - 9).max(), abs(columns - 9).max()) <= 4


@pytest.mark.parametrize("kind", ["max", "min"])
@pytest.mark.parametrize("width", [37, 301])
@pytest.mark.parametrize("axis", [0, 1])
def test_an_extreme_or_a_nan_counts_at_every_place(kind, width, axis, backends):
    for odd in (np.nan, 2, -2):
        rows = np.where(np.eye(width), np.float32(odd), np.float32(1))
        check(backends, testing.Case(ops.Reduce(kind, axes=axis), {"src": rows}))
