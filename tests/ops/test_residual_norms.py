"""A residual sum joins the norm after it, which changes no byte."""

from dataclasses import dataclass

import numpy as np
import pyopencl.array
import pytest
from numpy.testing import assert_array_equal

from opslib import TensorInfo, ops, testing
from ..support.cases import checked_tasks
from ..support.cl_samples import posing_as_a_gpu, posing_as_a_phone
from ..support.helpers import noise
from ..support.residuals import ADD, residual_case

NORM, SOFTMAX = ops.LayerNorm(), ops.Softmax()


def case_of(graph, **shapes):
    slots = enumerate(graph._slots.inputs)
    return testing.Case(graph, {s: noise(*shapes.get(s, (2, 5, 24)), seed=n) for n, s in slots})


@pytest.mark.parametrize(
    ("dtype", "keeps", "length"),
    [
        ("float32", True, 1100),
        ("float32", False, 7),
        ("float16", True, 72),
        ("bfloat16", False, 33),
    ],
)
def test_a_sum_with_repeated_terms_is_one_task(backend, dtype, keeps, length):
    # A scale of 16-bit floats is widened first.
    case = residual_case(2, 3, length, dtype=dtype, keeps=keeps)
    assert checked_tasks(backend, case) == 1 + (dtype != "float32")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "length"), [("float32", 72), ("float16", 1000), ("float32", 2500)]
)
@pytest.mark.parametrize("posing", [posing_as_a_gpu, posing_as_a_phone])
def test_on_other_devices(cl_backend, posing, dtype, length):
    case = residual_case(2, 3, length, dtype=dtype)
    assert checked_tasks(posing(cl_backend, group=32), case) == 1 + (dtype != "float32")


def test_huge_sums_are_kept_as_they_are(backend):
    net = ops.GraphBuilder()
    total = net.add(ADD, lhs="x", rhs="skip")
    graph = net.build(y=net.add(NORM, src=total), total=total)
    inputs = {"x": noise(3, 40) * np.float32(1e37), "skip": noise(3, 40, seed=1) * np.float32(1e37)}
    assert checked_tasks(backend, testing.Case(graph, inputs)) == 1


def test_blocks_pass_their_sums_on(backend):
    net, total, y = ops.GraphBuilder(), "x", "x"
    for _ in range(3):
        total = net.add(ADD, lhs=total, rhs=net.add(SOFTMAX, src=y))
        y = net.add(ops.LayerNorm(center=False), src=total)
    assert checked_tasks(backend, case_of(net.build(y=y))) == 6


def test_a_sum_may_be_wider_than_its_terms_and_its_norm(backend):
    net = ops.GraphBuilder()
    total = net.add(ADD, lhs="x", rhs=net.add(ops.Cast("float32"), src="half"))
    graph = net.build(y=net.add(ops.Cast("float16"), src=net.add(NORM, src=total)), total=total)
    inputs = {"x": noise(3, 40), "half": noise(3, 40, seed=1).astype(np.float16)}
    assert checked_tasks(backend, testing.Case(graph, inputs)) == 1


@pytest.mark.parametrize(
    ("norm", "skip", "expected"),
    [
        (ops.L2Normalize(), (24,), 1),
        (ops.LayerNorm(axis=1), (1, 5, 24), 1),
        (ops.GroupNorm(1, layout="nchw"), (2, 5, 24), 1),
        (ops.LayerNorm(axis=1), (24,), 2),
        (ops.L2Normalize(axis=1), (2, 5, 24), 2),
        (NORM, (2, 1, 24), 2),
        (NORM, (5, 1), 2),
    ],
    ids=str,
)
def test_terms_must_be_whole_lines(backend, norm, skip, expected):
    net = ops.GraphBuilder()
    graph = net.build(y=net.add(norm, src=net.add(ADD, lhs="x", rhs="skip")))
    assert checked_tasks(backend, case_of(graph, skip=skip)) == expected


def test_a_sum_that_is_needed_before_its_norm_stays_apart(backend):
    net = ops.GraphBuilder()
    total = net.add(ADD, lhs="x", rhs="skip")
    graph = net.build(early=net.add(SOFTMAX, src=total), y=net.add(NORM, src=total))
    assert checked_tasks(backend, case_of(graph)) == 3


def test_a_sum_that_is_also_the_scale_stays_apart(backend):
    net = ops.GraphBuilder()
    total = net.add(ADD, lhs="x", rhs="skip")
    graph = net.build(y=net.add(NORM, src=total, scale=total))
    assert checked_tasks(backend, case_of(graph, x=(24,), skip=(24,))) == 2


def test_a_sum_whose_term_may_be_overwritten_first_stays_apart(backend):
    net = ops.GraphBuilder()
    total = net.add(ADD, lhs="x", rhs="skip")
    graph = net.build(other=net.add(SOFTMAX, src="z"), y=net.add(NORM, src=total))
    assert checked_tasks(backend, case_of(graph)) == 3


@pytest.mark.parametrize("targets", [("x", "skip"), ("skip", "x")], ids=str)
def test_both_outputs_may_be_in_place_at_once(backend, targets):
    case = residual_case(2, 3, 1100)
    kernel, arrays = backend.configure(case.op, **case.infos), {}
    for slot, x in case.inputs.items():
        is_cl = hasattr(backend, "queue")
        arrays[slot] = pyopencl.array.to_device(backend.queue, x) if is_cl else x.copy()
    outputs = {name: arrays[slot] for name, slot in zip(kernel.outputs, targets, strict=True)}
    kernel.run_op(arrays, outputs)
    for result, expected in zip(outputs.values(), kernel(case.inputs), strict=True):
        assert_array_equal(result.get() if is_cl else result, expected)


def test_padded_rows_need_no_copy(backend):
    sample, padded = residual_case(2, 3, 21), TensorInfo.of(noise(2, 3, 30)[..., :21], strided=True)
    infos = dict(sample.infos) | dict.fromkeys(("skip", "total"), padded)
    kernel = backend.configure(sample.op, **infos)
    assert kernel.algorithm in ("standardize rows", "standardize by teams")
    testing.check_varying_kernel(kernel, testing.VaryingCase(sample.op, infos, sample))


@dataclass(frozen=True)
class AddAndNorm(ops.CustomOperator):
    inputs, outputs = ("x", "skip"), ("y", "total")

    def infer(self, x, skip):
        return x, x

    def expand(self, **infos):
        net = ops.GraphBuilder()
        total = net.add(ADD, lhs="x", rhs="skip")
        return net.build(y=net.add(NORM, src=total), total=total)


def test_a_map_of_the_sum_does_not_join_an_expansion(backend):
    net = ops.GraphBuilder()
    y, total = net.add(AddAndNorm(), x="x", skip="skip")
    half = net.add(ops.Cast("float16"), src=total)
    assert checked_tasks(backend, case_of(net.build(half=half, y=net.add(SOFTMAX, src=y)))) == 3
