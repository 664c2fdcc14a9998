"""torch.compile neither fails on a program that eager mode runs, nor changes what it means."""

import gc
import logging
import signal
import threading
import weakref
from math import inf, nan

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor

import opslib.interop.torch  # noqa: F401
from opslib import DeviceError, cpu
from opslib.cpu._runtime.kernel import CpuKernel
from opslib.interop._torch import binding, converters
from .test_torch_differential import aliasing_of, check_values, layout_of


@pytest.fixture(autouse=True)
def inference(caplog):
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad(), caplog.at_level(logging.INFO, "opslib"):
        yield
    # A failure to compile gives right results too, so only the log shows it.
    assert not [x for x in caplog.get_records("call") if "opslib could not" in x.getMessage()]


@pytest.fixture
def kernels(monkeypatch):
    """The kernels that have been configured."""
    made, bound = [], binding.bound
    monkeypatch.setattr(binding, "bound", lambda *given: made.append(given[1]) or bound(*given))
    return made


def compiled(function, **settings):
    return torch.compile(function, backend="opslib", **settings)


def ramp(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape) - 3


def check(function, *calls, exact=True, **settings):
    """Each call is a function that makes inputs. Those are compared afterwards, like results."""
    ours = compiled(function, **settings)
    for inputs in calls:
        runs = []
        for candidate in (ours, function):
            torch.manual_seed(1)
            results = candidate(*(given := inputs()))
            results = [results] if torch.is_tensor(results) else results
            runs.append([x for x in (*results, *given) if torch.is_tensor(x)])
        actual, expected = runs
        assert [*map(layout_of, actual)] == [*map(layout_of, expected)]
        assert aliasing_of(actual) == aliasing_of(expected)
        for x, y in zip(actual, expected, strict=True):
            check_values(x, y, None) if exact else torch.testing.assert_close(x, y, equal_nan=True)


def _view_in_two_parts(x):
    column, wide = (x * 2)[:, 1], x[:1].expand(4, 4)
    return column + (column + 1).flip(0), wide * (wide - 1).roll(1, 1)


def _aliased_results(x):
    y = x + 1
    return y, y, y.t(), y[1:, ::2], x + 1, x.clone(), x.view(-1), y.expand(2, 4, 4)


def _write_through_views(x):
    y = x * 2
    row = y[1]
    y.t()[2].add_(1)
    x[0].mul_(row)
    return row + 1, y


def _write_to_expanded(x):
    y = x + 1
    y.expand(2, 4, 4)[0].mul_(2)
    return y - 1


def _assign_to_expanded(x):
    y = x + 1
    y.expand(2, 4, 4)[1][2] = 5
    functional.relu(y.expand(3, 4, 4)[1], inplace=True)
    return y - 1


def _write_under_expanded(x):
    wide = (y := x + 1).expand(2, 4, 4)
    y.mul_(2)
    return wide - 1


def _write_after_dropout(x):
    functional.dropout(y := x + 1, training=False).mul_(2)
    return y + 1


def _write_keeps_strides(x):
    return (x[:1].t() + 1).expand(4, 4).t().clone().copy_(x.t()).add_(x)


def _write_through_reshape(x):
    # Fake tensors give this sum other strides than real ones, and so `flatten` seems to copy.
    y = torch.add(x.view(-1)[:8].view(4, 2).t()[..., None, None], x[0, :, None], alpha=3)
    y.flatten(1).mul_(2)
    return y + 1


def _random_numbers(x):
    late = torch.rand_like((x + 1).flip(0) * 2)
    return late - torch.rand(4, 4)


PROGRAMS = [
    _view_in_two_parts,
    _aliased_results,
    _write_through_views,
    _write_to_expanded,
    _assign_to_expanded,
    _write_under_expanded,
    _write_after_dropout,
    _write_keeps_strides,
    _write_through_reshape,
    _random_numbers,
    lambda x: (x.sum((0, 1)) * 2, x[:0] + 1, x[0, 0].view([1] * 17) + x[0, 0], x[0, 0].t() + 1),
    lambda x: (x * x[0, 0].double(), x + x.long(), x.half() * 2, x.sum(0, dtype=torch.float64)),
    lambda x: torch.view_as_real(x * 2j) + 1,
    lambda x: torch.complex(x, x + 1).conj().imag * 2,
    lambda x: (x + 1).to_sparse().to_dense() * 2,
    lambda x: x[0, 0].expand(2**20, 2**20)[5, :3] + 1,
    lambda x: torch.cond(x.sum() > 0, lambda y: y + 1, lambda y: y * 2, (x - 1,)),
    lambda x: torch.func.grad(lambda y: (y * y).sum())(x) + 1,
    lambda x: torch.vmap(lambda row: row * row.amax(0))(x),
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_programs(program):
    check(program, lambda: [ramp(4, 4)], lambda: [ramp(5, 4)[1:]])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_ordinary_writes_and_branches_stay_in_few_parts(mode, monkeypatch):
    token = nn.Parameter(torch.empty(1, 4).fill_(2))

    def program(x, state):
        y = x * token.expand(4, 4)
        y += (x + 1).flip(0) * (x - 1).flip(1)
        state.add_(y[0])
        return functional.dropout(y, training=False).relu_()

    ours, runs, run = compiled(program), [], CpuKernel.run_op
    with mode():
        assert torch.equal(ours(ramp(4, 4), ramp(4)), program(ramp(4, 4), ramp(4)))
        monkeypatch.setattr(CpuKernel, "run_op", lambda *given: runs.append(run(*given)))
        ours(ramp(4, 4), ramp(4))
    assert len(runs) == 2


EXTREMES = [0.0, -0.0, inf, -inf, nan, 3e38, -3e38, 1e-45, 1.0, -3.0, -2.9999, 90.0, -110.0]


@pytest.mark.parametrize("operator", [torch.add, torch.sub, torch.mul, torch.div])
def test_a_number_is_either_operand(operator, kernels):
    numbers = [2, 0.0, -0.0, 2**62, 1e39, 1e-50, -inf, nan] + [True] * (operator != torch.sub)
    check(
        lambda x: [y for n in numbers for y in (operator(n, x), operator(x, n))],
        lambda: [torch.tensor(EXTREMES)],
    )
    assert len(kernels) == 1


def test_numbers_and_sizes_that_vary():
    calls = [lambda n=n: [ramp(3, 4), n] for n in (2.0, 0.0, -0.0, inf, 3, 2**40)]
    check(lambda x, n: torch.div(x.shape[0], x * n), *calls, lambda: [ramp(5, 4), 3], dynamic=True)


def test_a_scaled_operand_does_not_overflow_alone(kernels):
    def program(x, y):
        return [torch.add(x, y, alpha=n) for n in (2, 1.5)] + [torch.sub(x, y, alpha=-2)]

    results = compiled(program)(torch.full([64], -(2.0**127)), torch.full([64], 1.375 * 2.0**127))
    assert [x.unique().item() / 2.0**127 for x in results] == [1.75, 1.0625, 1.75]
    assert kernels


def test_activations_of_extremes(kernels):
    def program(x):
        names = ["relu", "relu6", "leaky_relu", "elu", "silu", "hardsigmoid", "tanh", "sigmoid"]
        others = x.exp(), x.log(), x.sqrt(), x.rsqrt(), x.erf(), x.clamp(max=-0.0)
        return *(getattr(functional, name)(x) for name in names), *others, x.clamp(2, 1)

    x = torch.tensor(EXTREMES)
    for actual, expected in zip(compiled(program)(x), program(x), strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-37, equal_nan=True)
        assert torch.equal(actual[expected == 0].signbit(), expected[expected == 0].signbit())
    assert kernels


def test_an_argument_that_no_converter_reads_must_have_its_default(monkeypatch, kernels):
    def forgetful(args):
        return converters.elementwise.activate("leaky_relu", args.self)

    monkeypatch.setitem(converters.CONVERTERS, "leaky_relu", forgetful)
    check(lambda x: functional.leaky_relu(x, 0.5), lambda: [ramp(8)])
    assert not kernels
    check(lambda x: functional.leaky_relu(x), lambda: [ramp(8)])
    assert kernels


@pytest.mark.parametrize("offset", [None, 0, 4])
def test_as_strided_reads_the_storage(offset):
    def program(x):
        return x.as_strided((2, 4), (4, 1), offset) + 1, (x * 2)[1].as_strided((2, 2), (1, 2)) + 1

    check(program, *(lambda n=n: [ramp(6, 4)[n : n + 2]] for n in (1, 0, 3)))


def test_sliding_windows_share_one_kernel(kernels):
    check(lambda x: x * 2, *(lambda n=n: [ramp(20)[n : n + 4]] for n in range(5)))
    assert len(kernels) == 1


@pytest.mark.parametrize("steps", [(None, 1), (1, None)])
def test_inputs_that_overlap_see_each_others_writes(steps):
    def inputs(step):
        x = ramp(9)
        return [x[:8], ramp(8) if step is None else x[step:]]

    check(lambda x, y: x.mul_(2) + y, *(lambda step=step: inputs(step) for step in steps))


def test_a_write_to_an_empty_input_beyond_its_storage():
    check(lambda x, y: (x.mul_(2), y + 1), lambda: [torch.empty(0, 4)[:, 1:], ramp(2)])


def test_unusual_inputs():
    def inputs():
        unaligned = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1)
        return [unaligned, ramp(1).expand(4), ramp(1)[0], ramp(7).unfold(0, 4, 1)]

    check(lambda a, b, c, d: a + b * c - d, inputs)
    check(lambda x: x + 1, lambda: [torch.complex(ramp(4), ramp(4)).conj().imag])


def test_subclasses_sparse_and_meta_tensors():
    double = compiled(lambda x: x * 2)
    pair = double(TwoTensor(ramp(2), -ramp(2)))
    assert (pair.a.tolist(), pair.b.tolist()) == ([-6, -4], [6, 4])
    assert double(ramp(2).to_sparse()).to_dense().tolist() == [-6, -4]
    assert double(ramp(2).to("meta")).is_meta


def test_autocast_and_the_default_dtype():
    layer = nn.Linear(4, 4)
    with torch.autocast("cpu"):
        check(lambda x: layer(x + 1).float() * 2, lambda: [ramp(2, 4)])
    torch.set_default_dtype(torch.float64)
    try:
        check(lambda x: (x * 2, x + torch.ones(4)), lambda: [ramp(2, 4)])
    finally:
        torch.set_default_dtype(torch.float32)


def test_gradients_of_every_kind():
    cube = compiled(lambda x: x * x * x)
    assert cube(torch.tensor(2.0)) == 8
    with forward_ad.dual_level():
        dual = cube(forward_ad.make_dual(torch.tensor(2.0), torch.tensor(1.0)))
        assert forward_ad.unpack_dual(dual).tangent == 12
    with torch.enable_grad():
        x = torch.tensor(3.0, requires_grad=True)
        (slope,) = torch.autograd.grad(cube(x), x, create_graph=True)
        assert torch.autograd.grad(slope, x)[0] == 18


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_tensors_stay_resizable(mode, kernels):
    with mode():
        layer, x = nn.Linear(4, 4), ramp(2, 4).clone()
        for tensor in (compiled(layer)(x), x, layer.weight):
            assert tensor.untyped_storage().resizable()
    assert kernels


@pytest.mark.parametrize("is_prepared", [False, True])
def test_weights_may_be_moved_replaced_and_freed(is_prepared, kernels):
    model, x = nn.Sequential(nn.Conv1d(4, 4, 1) if is_prepared else nn.Linear(4, 4)), ramp(4, 4)
    ours, weight = compiled(model), model[0].weight

    def free_and_refill():
        weight.untyped_storage().resize_(0)
        if not is_prepared:
            # PyTorch's own convolution does not survive this.
            with pytest.raises(RuntimeError):
                ours(x)
        weight.untyped_storage().resize_(64)
        weight.fill_(2)

    for change in (
        lambda: None,
        free_and_refill,
        lambda: weight.share_memory_().add_(1),
        lambda: weight.set_(ramp(5, 4)[1:].view_as(weight)),
        lambda: setattr(weight, "data", ramp(4, 4).t().view_as(weight)),
    ):
        change()
        torch.testing.assert_close(ours(x), model(x))
    assert kernels


def test_weights_may_be_swapped(kernels):
    model, x = nn.Sequential(nn.Linear(4, 4)), ramp(2, 4)
    ours = compiled(model)
    ours(x)
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.eye(4)))
    assert torch.equal(ours(x), x + model[0].bias)
    assert len(kernels) == 1


def test_inputs_and_weights_are_not_kept():
    ours, x, weight = compiled(lambda x, y: x @ y), ramp(2, 4).clone(), nn.Parameter(ramp(4, 4))
    ours(x, weight)
    watchers = [weakref.ref(tensor.untyped_storage()) for tensor in (x, weight)]
    del x, weight
    gc.collect()
    assert [watcher() for watcher in watchers] == [None, None]


def test_infinite_weights_meet_padding_as_in_eager_mode(caplog):
    layer = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1))
    layer[0].weight[0, 0, 0, 0] = inf
    check(layer, lambda: [torch.ones(1, 1, 4, 4)])
    assert "not finite" in caplog.text
    caplog.clear()


def test_a_backend_that_fails_leaves_the_work_to_pytorch(caplog):
    class Broken:
        def configure(self, *_, **infos):
            raise DeviceError("no device")

    check(lambda x: x + 1, lambda: [ramp(4)], options={"backend": Broken()})
    assert "no device" in caplog.text
    caplog.clear()


@pytest.mark.parametrize("is_used", [True, False])
def test_a_bad_index_raises_after_the_writes_before_it(is_used, kernels):
    def program(count, ids):
        count.add_(1)
        with torch.enable_grad(), torch.autocast("cpu"):
            rows = functional.embedding(ids, count.view(2, 1)) * 2
        return rows if is_used else count * 2

    ours, count = compiled(program), torch.zeros(2)
    ours(count, torch.tensor([1]))
    with pytest.raises(IndexError):
        ours(count, torch.tensor([2]))
    assert count.tolist() == [2, 2]
    assert not torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")
    assert kernels


def test_an_error_from_outside_the_graph_is_not_swallowed(monkeypatch):
    def interrupt(*_):
        raise RuntimeError("out of time")

    monkeypatch.setattr(CpuKernel, "run_op", interrupt)
    with pytest.raises(RuntimeError, match="out of time"):
        compiled(lambda x: x + 1)(ramp(4))


def test_errors_that_fake_tensors_miss():
    with pytest.raises(RuntimeError, match="overflow"):
        compiled(lambda x: functional.pad(x, (1, 1), value=1e39))(ramp(4))


@pytest.mark.parametrize(("owner", "name"), [(binding, "optimize"), (cpu.Backend, "configure")])
def test_a_signal_handler_may_call_in_while_a_shape_compiles(owner, name, monkeypatch):
    ours, original = compiled(lambda x: x * 2, dynamic=True), getattr(owner, name)
    ours(ramp(2))
    # This is beyond the range of the first kernel.
    long = torch.ones(5000)
    entered, results = threading.Event(), []

    def handler(*_):
        entered.set()
        results.append(ours(ramp(6000))[:4])

    def interrupted(*arguments, **settings):
        if not entered.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            assert entered.wait(30)
        return original(*arguments, **settings)

    monkeypatch.setattr(owner, name, interrupted)
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        results.append(ours(long)[:3])
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert [x.tolist() for x in results] == [[-6, -4, -2, 0], [2, 2, 2]]


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
def test_integer_sums_wrap(dtype):
    def sums(x):
        return x.sum(dtype=dtype), x.sum(1, dtype=dtype), x.cumsum(1, dtype=dtype)

    x = torch.full((2, 5), torch.iinfo(dtype).max - 3, dtype=dtype)
    torch.testing.assert_close(compiled(sums)(x), sums(x), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_keeps_its_dropout(kind):
    layer, x, results = kind(4, 6, 2, dropout=0.5), torch.randn(2, 3, 4), []
    with torch._dynamo.config.patch(allow_rnn=True):
        for run in layer, compiled(layer):
            torch.manual_seed(1)
            results.append(run(x)[0])
    torch.testing.assert_close(*results)
