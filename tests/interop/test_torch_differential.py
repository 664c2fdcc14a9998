"""Random programs under torch.compile and in eager mode: values, dtypes, strides and aliasing."""

import logging
import math
import random
from itertools import combinations

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st
from torch.nn import functional

import opslib.interop.torch  # noqa: F401

pytestmark = pytest.mark.slow

EXTREMES = [0.0, -0.0, math.inf, -math.inf, math.nan, 3e38, -3e38, 1e20, 1e-30, 1e-45]
NUMBERS = ["2", "-1", "0", "0.5", "-0.0", "True", "1e30", "1e39", "2**40", "inf", "-inf", "nan"]

# In a step, x, y and z are tensors, n is a number, d and e are axes of x, and i is an index.
VIEWS = [
    "{x}.transpose({d}, {e})",
    "{x}.select({d}, {i})",
    "{x}.unsqueeze({d})",
    "{x}.squeeze({d})",
    "{x}[..., {i}:]",
    "{x}[..., ::2]",
    "{x}[:{i}]",
    "{x}.reshape(-1)",
    "{x}.flatten(1)",
    "{x}.reshape(2, -1)",
    "{x}.expand(2, *{x}.shape)",
    "{x}.expand_as({y})",
    "{x}.chunk(2, {d})[-1]",
    "{x}.unbind({d})[{i}]",
    "{x}.diagonal()",
    "{x}.unfold({d}, 2, 1)",
    "{x}.as_strided((2, 2), (1, 2), 1)",
    "{x}.as_strided({x}.shape[-1:], (1,))",
    "{x}.detach()",
    "{x}.contiguous()",
    "{x}.contiguous(memory_format=torch.channels_last)",
    "F.dropout({x}, training=False)",
]
WRITES = [
    "{x}.add_({y})",
    "{x}.mul_({n})",
    "{x}.relu_()",
    "{x}.neg_()",
    "{x}.copy_({y})",
    "{x}.clamp_(max=1)",
    "{x}.select({d}, {i}).fill_(3)",
    "{x}[..., {i}:].zero_()",
    "{x}.index_put_((torch.tensor([{i}]),), {x}.new_ones(()))",
]
EXACT = [
    *(f"{{x}} {sign} {{y}}" for sign in "+-*/"),
    *(f"{{x}} {sign} {{n}}" for sign in "+-*/"),
    *(f"torch.{name}({{n}}, {{x}})" for name in ("add", "sub", "mul", "div")),
    "torch.sub({x}, {y}, alpha=2)",
    "{x} * {x}.shape[{d}]",
    "{x}.relu()",
    "{x}.abs()",
    "-{x}",
    "{x}.clone()",
    "{x}.clamp({n}, 2)",
    "F.leaky_relu({x}, 0.25)",
    "torch.cat([{x}, {y}], {d})",
    "F.pad({x}, (1, {i}), value={n})",
    "torch.where({x} > 0, {x}, {y})",
    *(f"{{x}} {relation} {{{other}}}" for relation in ("<", "==", ">=") for other in "yn"),
    "({x} > 0) & ~({y} <= 1)",
    "{x}.masked_fill({y} != 0, {n})",
    "{x}.to(single) + 1",
    "{x}.to(half)",
    "{x}.to(half) * {n} - {y}.to(half)",
    "({x} > {y}).long() * 3 - 1",
    "{n} - {x}",
    "{x}.tril({i})",
    "torch.zeros_like({x})",
    "{x} + torch.arange({x}.shape[-1])",
    "torch.stack([{x}, {y}], {d})",
    "{x}.repeat(2, 1, 1, 1, 2)",
    "{x}.index_select({d}, torch.tensor([0, 0]))",
    "{x}[..., torch.tensor([[{i}], [0]])]",
    "{x}[torch.tensor([{i}, 0]), torch.tensor([[0], [-1]])]",
    "{x}.index_copy({d}, torch.tensor([0]), {x}.narrow({d}, {i}, 1) * 2)",
    "{x}.gather({d}, torch.zeros_like({x}, dtype=torch.int64))",
]
# These are exact too, but which of 0.0 and -0.0 is the larger is not defined.
EXTREMA = ["torch.maximum({x}, {y})", "{x}.amax({d})", "F.max_pool2d({x}, 2, 1, 1)"]
LEFT_TO_PYTORCH = [
    "{x}.flip({d})",
    "{x}.roll(1, {d})",
    "{x}.double()",
    "{x} + torch.rand({x}.shape, dtype=torch.float32).to(single)",
]
ROUNDED = [
    *(f"F.{name}({{x}})" for name in ("gelu", "silu", "elu", "hardswish", "hardsigmoid", "mish")),
    *(f"{{x}}.{name}()" for name in ("tanh", "sigmoid", "exp", "log", "rsqrt", "erf")),
    "{x}.sum({d})",
    "{x}.mean(({d}, {e}), keepdim=True)",
    "{x}.softmax({d})",
    "{x}.log_softmax({d})",
    "{x}.cumsum({d})",
    "{x} ** 3",
    "({x} > 0).any({d})",
    "{x}.mean()",
    "{x}.to(single) @ {y}.to(single).mT",
    "torch.add({x}, {y}, alpha=0.3)",
    "torch.addmm({z}, {x}, {y}, beta={n})",
    "F.linear({x}, matrix, vector)",
    "F.conv2d({x}, filters, vector, padding=1)",
    "F.conv1d({x}, filters[:, :, 0], padding=2)",
    "F.conv2d({x}, filters[:, :1], padding=1, groups=4)",
    "F.conv_transpose2d({x}, filters, stride=2)",
    "F.batch_norm({x}, vector, vector.abs() + 1, vector)",
    "F.layer_norm({x}, {x}.shape[-1:], eps=0.1)",
    "F.group_norm({x}, 2, vector, eps=0.1)",
    "F.avg_pool2d({x}, 2, ceil_mode=True)",
    "F.adaptive_avg_pool2d({x}, 1)",
    "{x} * vector",
]
SHAPES = [(), (4,), (1, 4), (4, 4), (0, 4), (4, 1), (2, 4, 4), (2, 4, 1, 1), (1, 4, 3, 4)]
WEIGHTS = {"vector": (4,), "matrix": (4, 4), "filters": (4, 4, 3, 3)}


def random_input(rng, shape, wide):
    """A tensor of any type, order of axes, step and storage offset."""
    others = [torch.float64, torch.float16, torch.int64, torch.bool]
    dtype = rng.choice([torch.float32] * 16 + others)
    order, step = rng.sample(range(len(shape)), len(shape)), rng.choice([1, 1, 1, 2])
    order = rng.choice([order, sorted(order)])
    odds = rng.choice([0, 0, 0.1]) if dtype.is_floating_point else 0
    offset, size = rng.choice([0, 0, 3]), math.prod(shape) * step
    numbers = [
        rng.choice(EXTREMES) if rng.random() < odds else rng.uniform(-3, 3)
        for _ in range(offset + size)
    ]
    flat = torch.tensor(numbers).to(dtype)
    flat = flat.double() if wide and dtype != torch.bool else flat
    stored = flat[offset::step].view([shape[axis] for axis in order])
    return stored.permute([order.index(axis) for axis in range(len(shape))])


class Program:
    """Steps are drawn at random, and kept if eager mode runs them."""

    def __init__(self, seed):
        rng = random.Random(seed)
        self.seed, self.shapes = seed, [rng.choice(SHAPES[1:]), *rng.choices(SHAPES, k=2)]
        self.dynamic = rng.random() < 0.15
        steps = VIEWS + WRITES * rng.choice([0, 2]) + EXACT + LEFT_TO_PYTORCH
        self.is_exact = rng.random() < 0.4
        steps += [] if self.is_exact else (EXTREMA + ROUNDED) * 3
        self.lines, names = [], ["v0", "v1", "v2"]
        for _ in range(rng.randint(4, 16)):
            x, y, z = rng.choice(names[-3:] + names), rng.choice(names), rng.choice(names)
            d, e, i = (rng.choice([0, 1, -1, -2]) for _ in range(3))
            step = rng.choice(steps).format(x=x, y=y, z=z, n=rng.choice(NUMBERS), d=d, e=e, i=i)
            if ".add_(" in step or ".copy_(" in step:
                # Eager mode's result is not defined where the operands partly overlap.
                step = step.removesuffix(")") + ".clone())"
            self.lines.append(f"v{len(names)} = {step}")
            try:
                self.results = []
                self.run(self.function(), 0)
                names.append(f"v{len(names)}")
            except (RuntimeError, IndexError, ValueError, TypeError):
                self.lines.pop()
        self.results = [names[-1], *rng.choices(names, k=3), *rng.choices(names[-4:], k=2)]

    def __str__(self):
        lines = [*self.lines, f"return [{', '.join(self.results)}]"]
        return "\n    ".join([f"def program(v0, v1, v2, {', '.join(WEIGHTS)}):", *lines])

    def function(self, wide=False):
        scope = {"torch": torch, "F": functional, "inf": math.inf, "nan": math.nan}
        scope["single"] = torch.float64 if wide else torch.float32
        scope["half"] = torch.float64 if wide else torch.float16
        exec(str(self), scope)
        return scope["program"]

    def run(self, function, call, wide=False):
        """The results and then the inputs. Each call has other inputs, which may share memory."""
        rng = random.Random(self.seed + call)
        inputs = [random_input(rng, shape, wide) for shape in self.shapes]
        if rng.random() < 0.1:
            inputs[1] = inputs[0][..., 1:]
        torch.manual_seed(call)
        dtype = torch.float64 if wide else torch.float32
        weights = [torch.nn.Parameter(torch.randn(x).to(dtype) / 2) for x in WEIGHTS.values()]
        torch.set_default_dtype(dtype)
        try:
            return [*function(*inputs, *weights), *inputs]
        finally:
            torch.set_default_dtype(torch.float32)


def layout_of(x):
    return x.dtype, x.shape, (x.stride(), x.storage_offset()) if x.numel() else None


def aliasing_of(tensors):
    storages = [x.untyped_storage().data_ptr() for x in tensors if x.numel()]
    return [a == b for a, b in combinations(storages, 2)]


def check_values(actual, expected, precise):
    """``precise`` is the result in float64, or None if eager mode's must be met bit for bit."""
    if precise is None:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        zeros = expected == 0
        assert torch.equal(actual[zeros].signbit(), expected[zeros].signbit())
        return
    # Where eager mode's own rounding or overflow decides an element, there is no right value.
    is_stable = torch.isclose(expected.double(), precise.double(), 1e-5, 1e-6, equal_nan=True)
    tolerance = 2e-3 if expected.dtype == torch.float16 else 2e-4
    torch.testing.assert_close(
        actual[is_stable], expected[is_stable], rtol=tolerance, atol=tolerance, equal_nan=True
    )


def check_program(program):
    torch.compiler.reset()
    eager = program.function()
    compiled = torch.compile(eager, backend="opslib", dynamic=program.dynamic or None)
    for call in (0, 1, 0):
        try:
            expected = program.run(eager, call)
        except (RuntimeError, IndexError):
            continue
        actual = program.run(compiled, call)
        assert [*map(layout_of, actual)] == [*map(layout_of, expected)]
        assert aliasing_of(actual) == aliasing_of(expected)
        precise = [None] * len(expected)
        if not program.is_exact:
            precise = program.run(program.function(wide=True), call, wide=True)
        for tensors in zip(actual, expected, precise, strict=True):
            check_values(*tensors)


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(seed=st.integers(0, 2**32))
def test_random_programs(caplog, seed):
    caplog.clear()
    with torch.no_grad(), caplog.at_level(logging.INFO, "opslib"):
        program = Program(seed)
        note(str(program))
        check_program(program)
    # A failure to compile gives right results too, so only the log shows it.
    assert "opslib could not compile" not in caplog.text
