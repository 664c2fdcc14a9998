"""The paths that cost models choose, reached through tiny machines and through fitting shapes."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opslib import OutputInfo, cpu, ops, testing
from opslib.testing._families.products import product_case
from ..support.cases import check, random_case
from ..support.helpers import noise
from ..support.machines import EAGER, SLOW_L3, TINY, backend_on

pytestmark = pytest.mark.slow


def _sizes(draw, *bounds):
    return tuple(draw(st.integers(*n)) if isinstance(n, tuple) else n for n in bounds)


def product(op, dtypes, shapes, *bounds):
    """``shapes`` gives those of the two inputs, from sizes within ``bounds``."""

    def case(draw):
        dtype = np.dtype(draw(st.sampled_from(dtypes)))
        axis = None if isinstance(op, ops.MatMul) else 0
        return product_case(draw, op, dtype, *shapes(*_sizes(draw, *bounds)), axis)

    return case


def resized(operator, bounds, wanted=lambda case: True, **changes):
    """Any case of the operator, with an input of other sizes."""

    def case(draw):
        drawn = draw(testing.cases(operator).filter(wanted))
        src, dst = replace(drawn.infos["src"], shape=_sizes(draw, *bounds)), drawn.infos["dst"]
        inputs, op = {"src": draw(testing.tensors(src))}, replace(drawn.op, **changes)
        return testing.Case(op, inputs, src=src, dst=OutputInfo(dst.dtype, dst.quantization))

    return case


def folds(case):
    return case.op.kind != "prod"


def sums_or_extremes(case):
    return folds(case) and "arg" not in case.op.kind


def label(text):
    return lambda plan: text in plan.algorithm


def constant(name, holds):
    return lambda plan: any(
        name in x.routine.constants and holds(x.routine.constants[name]) for x in plan.steps
    )


def window(size, stride):
    return {"size": size, "stride": stride, "dilation": 1, "padding": size // 2, "layout": "nhwc"}


FLOAT, BYTES = ["float32"], ["int8", "uint8"]
DENSE, MATMUL = ops.FullyConnected(), ops.MatMul()
# For each path, its cases and how to tell that a plan takes it.
PATHS = {
    "dots of few filters": (
        product(DENSE, FLOAT, lambda m, k, n: ((m, k), (n, k)), (1, 40), (48, 200), (1, 2)),
        label("dot products"),
    ),
    "dots of few rows": (
        product(
            ops.MatMul(transpose_rhs=True),
            FLOAT,
            lambda m, k, n: ((2, m, k), (2, n, k)),
            (1, 8),
            (64, 200),
            (9, 40),
        ),
        label("dot products"),
    ),
    "dots of columns": (
        product(MATMUL, FLOAT, lambda m, k, n: ((2, m, k), (k, n)), (1, 40), (48, 200), (1, 2)),
        label("dot products"),
    ),
    "unpacked weights": (
        product(MATMUL, FLOAT, lambda m, k, n: ((2, m, k), (2, k, n)), (1, 8), (2, 90), (16, 300)),
        label("unpacked weights"),
    ),
    "weights kept as bytes": (
        product(DENSE, BYTES, lambda m, k, n: ((m, k), (n, k)), (1, 2), (33, 200), (32, 70)),
        label("implicit GEMM"),
    ),
    "padding left out": (
        product(
            ops.Conv2d(padding=2),
            ["float32", "float16"],
            lambda h, w, c, n: ((2, h, w, c), (n, 5, 5, c)),
            *((1, 9), (1, 19), (1, 40), (1, 40)),
        ),
        constant("tiling", lambda tiling: tiling.skips_padding),
    ),
    "shallow k-blocks": (
        product(
            ops.Conv2d(padding=1),
            FLOAT + BYTES,
            lambda h, w, c, n: ((1, h, w, c), (n, 2, 3, c)),
            *((9, 14), (9, 19), (24, 90), (1, 70)),
        ),
        constant("tiling", lambda tiling: tiling.k_blocks > 1 or tiling.in_matrix_tiles),
    ),
    "wide depthwise tiles": (
        product(
            ops.Conv2d(padding=1, groups=37),
            FLOAT,
            lambda h, w: ((2, h, w, 37), (37, 3, 3, 1)),
            (1, 9),
            (1, 4),
        ),
        lambda plan: plan.steps[-1].routine.constants["lanes"] > plan.target.lanes,
    ),
    "pooling by axis": (
        resized(ops.Pool2d, (2, (3, 12), (3, 20), (32, 70)), **window(7, 1)),
        label("one axis at a time"),
    ),
    "pooling at once": (
        resized(ops.Pool2d, (2, (3, 12), (3, 20), (32, 70)), **window(2, 2)),
        lambda plan: "one axis" not in plan.algorithm,
    ),
    "softmax of short rows": (
        resized(ops.Softmax, ((32, 90), (2, 10)), axis=-1),
        label("short rows"),
    ),
    "rows reduced together": (
        resized(ops.Reduce, ((64, 90), (2, 600)), folds, axes=1),
        constant("together", lambda rows: rows > 1),
    ),
    "narrow rows joined": (
        resized(ops.Reduce, (2048, (2, 3)), sums_or_extremes, axes=0),
        constant("folding", lambda folding: folding.width > 3),
    ),
    "rows reduced in parts": (
        resized(ops.Reduce, ((1, 2), (66_000, 99_000)), folds, axes=1),
        constant("folding", lambda folding: folding.parts > 1),
    ),
    "columns reduced in parts": (
        resized(ops.Reduce, ((700, 900), (100, 125)), folds, axes=0),
        constant("folding", lambda folding: folding.parts > 1),
    ),
}


@pytest.mark.parametrize("target", cpu.targets())
@pytest.mark.parametrize("path", PATHS)
@given(data=st.data())
def test_a_path_on_the_shapes_that_take_it(path, target, data):
    draw_case, is_taken = PATHS[path]
    case = draw_case(data.draw)
    backends = [backend_on(TINY, threads=threads, target=target) for threads in (1, 3)]
    assert is_taken(backends[0]._plan(case.op, case.infos))
    check(backends, case)


@pytest.mark.parametrize("target", cpu.targets())
@pytest.mark.parametrize("machine", [TINY, SLOW_L3], ids=["from memory", "from L3"])
@pytest.mark.parametrize(
    "operator",
    [ops.Conv2d, ops.MatMul, ops.Permute, ops.Quantize, ops.Reduce, ops.Resize, ops.Softmax],
)
def test_tensors_that_outgrow_the_caches(operator, machine, target):
    first, twin = (backend_on(machine, threads=threads, target=target) for threads in (1, 3))
    examples = settings().max_examples // (1 if target == cpu.targets()[-1] else 3)
    testing.check_backend(first, operator, twins=[twin], examples=examples)


def _pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@pytest.mark.usefixtures("eager_threads")
@pytest.mark.parametrize("target", cpu.targets())
@given(
    images=st.integers(1, 2),
    size=_pairs(1, 19),
    taps=st.tuples(st.sampled_from([1, 3, 5]), st.sampled_from([3, 5])),
    stride=_pairs(1, 2),
    dilation=_pairs(2, 9),
    groups=st.integers(1, 2),
    per_group=_pairs(2, 40),
    activation=st.sampled_from([None, "relu", "gelu"]),
    machine=st.sampled_from([EAGER, TINY]),
)
def test_dilated_convolutions_that_are_mostly_padding(
    images, size, taps, stride, dilation, groups, per_group, activation, machine, target
):
    padding = tuple(n // 2 * gap for n, gap in zip(taps, dilation, strict=True))
    op = ops.Conv2d(
        stride, padding=padding, dilation=dilation, groups=groups, activation=activation
    )
    channels, filters = (groups * n for n in per_group)
    shapes = {"src": (images, *size, channels), "weights": (filters, *taps, per_group[0])}
    case = random_case(op, "float32", **shapes, bias=(filters,))
    backends = [backend_on(machine, threads=threads, target=target) for threads in (1, 3)]
    check(backends, case)


@pytest.mark.usefixtures("eager_threads")
@pytest.mark.parametrize("target", cpu.targets())
@settings(max_examples=settings().max_examples // 2)
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(2, 70), st.integers(1, 3)),
    factors=st.tuples(st.integers(1, 4), st.integers(2, 4)),
    dtype=st.sampled_from(["float32", "float16", "uint8"]),
)
def test_pixels_repeated_by_whole_factors(shape, factors, dtype, target):
    op = ops.Resize((shape[1] * factors[0], shape[2] * factors[1]), mode="nearest")
    case = random_case(op, dtype, src=shape)
    backends = [cpu.Backend(threads=threads, target=target) for threads in (1, 3)]
    assert backends[0].configure(op, **case.infos).algorithm == "repeat pixels"
    check(backends, case)


@pytest.mark.usefixtures("eager_threads")
@pytest.mark.parametrize("target", cpu.targets())
@settings(max_examples=settings().max_examples // 2)
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(512, 1100), st.integers(32, 600)),
    dtype=st.sampled_from(["uint8", "float16", "float32", "int64"]),
    l3_bytes=st.sampled_from([0, 2**40]),
)
def test_staged_transposes(shape, dtype, l3_bytes, target):
    case = testing.Case(ops.Permute((0, 2, 1)), {"src": (99 * noise(*shape) % 255).astype(dtype)})
    machine = replace(EAGER, l1_ways=0, l3_bytes=l3_bytes)
    backends = [backend_on(machine, threads=threads, target=target) for threads in (1, 3)]
    assert "staged" in backends[0].configure(case.op, **case.infos).algorithm
    check(backends, case)


@pytest.mark.parametrize("target", cpu.targets())
@pytest.mark.parametrize("width", [6, 15, 16, 43])
def test_resizing_in_a_cache_that_holds_less_than_a_vector(width, target):
    case = random_case(ops.Resize((5, width)), "float32", src=(1, 3, 1, 3))
    check([backend_on(replace(TINY, l1_bytes=16), threads=1, target=target)], case)
