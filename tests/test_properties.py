"""The public property suite, on every operator and every target that this machine can run."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opslib import cl, cpu, ops, testing
from opslib.cpu.kernels import depthwise, pool, reduce, softmax
from opslib.cpu.kernels.product import arithmetic, dots, tiling, unpacked, zones
from opslib.cpu.kernels.product.matrices import Matrices
from opslib.cpu.kernels.reduce import folding, rows
from opslib.testing._cases import FAMILIES

from .helpers import noise
from .machines import EAGER, SLOW_L3, TINY, backend_on
from .test_large_shapes import check, random_case

GROUPS = {
    "float32": ["float32"],
    "8-bit": ["uint8", "int8"],
    "other": [
        "float16",
        "float64",
        "int16",
        "uint16",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "bool",
        "complex64",
        "complex128",
    ],
}


each_family = pytest.mark.parametrize(
    ("operator", "dtypes"),
    [
        pytest.param(operator, dtypes, id=f"{operator.__name__}-{group}")
        for operator, family in FAMILIES.items()
        for group, dtypes in GROUPS.items()
        if any(dtype.name in dtypes for dtype in family.dtypes)
    ],
)


@pytest.mark.usefixtures("eager_threads")
@pytest.mark.parametrize("target", cpu.targets())
@each_family
def test_cpu(operator, dtypes, target):
    first, *twins = (cpu.Backend(threads=threads, target=target) for threads in (1, 2, 5))
    # The lesser targets share one allowance, so that a CPU with many takes no longer.
    sharers = 1 if target == cpu.targets()[-1] else len(cpu.targets()) - 1
    examples = settings().max_examples // sharers
    testing.check_backend(first, operator, dtypes=dtypes, twins=twins, examples=examples)


@each_family
def test_cl(operator, dtypes, cl_backend):
    # A program takes PoCL far longer to build than LLVM takes for a CPU kernel.
    examples = settings().max_examples // 4
    testing.check_backend(cl_backend, operator, dtypes=dtypes, examples=examples)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("dtypes", [["float16"], ["int8", "uint8"]], ids=str)
@pytest.mark.parametrize(
    "operator", [ops.Conv2d, ops.ConvTranspose2d, ops.FullyConnected, ops.MatMul]
)
def test_cl_with_vendor_kernels_on_and_off(operator, dtypes, portable, tensor_cores):
    backend = cl.Backend(queue=tensor_cores.queue, portable=portable)
    testing.check_backend(backend, operator, dtypes=dtypes)


@pytest.mark.usefixtures("eager_threads")
@pytest.mark.parametrize("target", cpu.targets())
@pytest.mark.parametrize("operator", [ops.Conv2d, ops.FullyConnected, ops.MatMul])
def test_weights_with_a_zero_point_kept_as_bytes(operator, target, monkeypatch):
    monkeypatch.setattr(arithmetic, "_LEAST_STEPS_SAVED", 0)
    monkeypatch.setattr(arithmetic, "_FEW_PIXELS", 10**6)
    first, twin = (cpu.Backend(threads=threads, target=target) for threads in (1, 3))
    examples = settings().max_examples // 2
    testing.check_backend(first, operator, dtypes=GROUPS["8-bit"], twins=[twin], examples=examples)


def _can_be_dots(task, target):
    return Matrices.of(task) is not None


def _join_if_even(plan, task, rows, width):
    return 2 if rows > 2 and rows % 2 == 0 and not task.contest else 1


def _few_parts(task, units):
    return min(task.src.info.size // task.dst.info.size // 2, 3)


FORCED = {
    "dots in FullyConnected": (ops.FullyConnected, "float32", dots, "suits_dots", _can_be_dots),
    "dots in MatMul": (ops.MatMul, "float32", dots, "suits_dots", _can_be_dots),
    "unpacked weights": (ops.MatMul, "float32", unpacked, "_REGISTERS_A_ROW", 1),
    "fetched slabs": (ops.MatMul, "float32", unpacked, "_ROWS_WORTH_FETCHING_FOR", 1),
    "padding left out": (ops.Conv2d, None, tiling, "_MOSTLY_REAL", 2),
    "shallow slabs": (ops.Conv2d, None, tiling, "_slab_words", lambda *_: 4),
    "spaced bands": (ops.Conv2d, None, tiling, "_crowds", lambda cell, line: True),
    "wide depthwise tiles": (ops.Conv2d, "float32", depthwise, "_vectors_abreast", lambda *_: 2),
    "pooling by axis": (ops.Pool2d, None, pool, "_BY_AXIS_MARGIN", 0),
    "softmax of short rows": (ops.Softmax, None, softmax, "_MIN_GROUPS_OF_SHORT_ROWS", 0),
    "rows reduced together": (ops.Reduce, None, rows, "_MANY_OUTPUTS", 8),
    "narrow rows joined": (ops.Reduce, None, reduce, "_rows_to_join", _join_if_even),
    "reductions in parts": (ops.Reduce, None, folding, "_parts_worth", _few_parts),
    "contests along short rows": (ops.Reduce, None, rows, "_LONG_CONTEST", 0),
    "pooling at once": (ops.Pool2d, None, pool, "_BY_AXIS_MARGIN", 1e9),
}


@pytest.mark.usefixtures("eager_threads")
@pytest.mark.parametrize("target", cpu.targets())
@pytest.mark.parametrize("path", FORCED)
def test_paths_that_a_cost_model_chooses(path, target, monkeypatch):
    operator, dtype, *change = FORCED[path]
    monkeypatch.setattr(*change)
    first, twin = (cpu.Backend(threads=threads, target=target) for threads in (1, 3))
    examples = settings().max_examples // (1 if target == cpu.targets()[-1] else 3)
    testing.check_backend(
        first, operator, dtypes=dtype and [dtype], twins=[twin], examples=examples
    )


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
    slab_words=st.sampled_from([4, 128]),
)
def test_convolutions_in_zones(
    images, size, taps, stride, dilation, groups, per_group, activation, slab_words, target
):
    padding = tuple(n // 2 * gap for n, gap in zip(taps, dilation, strict=True))
    op = ops.Conv2d(
        stride, padding=padding, dilation=dilation, groups=groups, activation=activation
    )
    channels, filters = (groups * n for n in per_group)
    shapes = {"src": (images, *size, channels), "weights": (filters, *taps, per_group[0])}
    case = random_case(op, "float32", **shapes, bias=(filters,))
    backends = [cpu.Backend(threads=threads, target=target) for threads in (1, 3)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "_MOSTLY_REAL", 2)
        patch.setattr(tiling, "_slab_words", lambda *_: slab_words)
        patch.setattr(zones, "_pays", lambda *_: True)
        assert "in zones" in backends[0].configure(op, **case.infos).algorithm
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
