"""Races the OpenCL backend against PyTorch on one NVIDIA GPU: ``python -m benchmarks.gpu``."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyopencl.array
import torch
from torch.nn import functional

from opslib import TensorInfo, TensorPack, cl, ops

from .case import Case
from .networks import NETWORK_LAYERS
from .suites import convolution, floats

BATCH, ROUNDS, LAUNCHES = 32, 5, 20
IMAGES = (64, 112, 112, 64)


def _case(name: str, op: ops.Operator, *shape: int) -> Case:
    return Case(f"{name} {'x'.join(map(str, shape))}", op, {"src": floats(*shape)})


def convolutions() -> Iterator[Case]:
    for case in map(convolution, NETWORK_LAYERS):
        src = floats(BATCH, *case.infos["src"].shape[1:])
        yield replace(case, infos=case.infos | {"src": src}, flops=BATCH * case.flops)


SUITES: dict[str, Callable[[], Any]] = {
    "activation": lambda: (
        _case(function, ops.Activation(function), *IMAGES)
        for function in ("relu", "hard_swish", "logistic", "tanh", "gelu")
    ),
    "softmax": lambda: [
        *(_case("softmax", ops.Softmax(), 2**26 // n, n) for n in (21, 128, 1000, 4096, 50257)),
        _case("softmax axis 1", ops.Softmax(1), 32, 21, 256, 256),
    ],
    "reduce": lambda: [
        *(
            _case(f"{kind} axes={axes}", ops.Reduce(kind, axes=axes), 8192, 8192)
            for kind, axes in (("sum", 1), ("sum", 0), ("sum", None), ("max", 1), ("argmax", 1))
        ),
        _case("mean axes=1,2", ops.Reduce("mean", axes=(1, 2)), *IMAGES),
    ],
    "pool": lambda: [
        _case("max 3x3/2", ops.Pool2d("max", size=3, stride=2, padding=1), *IMAGES),
        _case("max 2x2", ops.Pool2d("max", size=2), *IMAGES),
        _case("avg 3x3", ops.Pool2d("avg", size=3, stride=1, padding=1), *IMAGES),
        _case("global avg", ops.Pool2d("avg"), 512, 7, 7, 2048),
    ],
    "permute": lambda: (
        _case("".join(map(str, order)), ops.Permute(order), *shape)
        for shape, order in (
            (IMAGES, (0, 3, 1, 2)),
            ((256, 3, 224, 224), (0, 2, 3, 1)),
            ((256, 224, 224, 3), (0, 3, 1, 2)),
            ((128, 512, 12, 64), (0, 2, 1, 3)),
            ((8192, 8192), (1, 0)),
        )
    ),
    "conv": convolutions,
}


def in_pytorch(op: Any, src: Any, weights: Any = None, bias: Any = None) -> Callable[[], Any]:
    """Channels-last where it applies, which is the same memory as ours."""
    spatial = isinstance(op, ops.Conv2d | ops.Pool2d)
    x = src.permute(0, 3, 1, 2) if spatial else src
    padding = [side[0] for side in op.padding] if spatial else None
    match op:
        case ops.Conv2d():
            w = weights.permute(0, 3, 1, 2).contiguous(memory_format=torch.channels_last)
            return lambda: functional.conv2d(x, w, bias, op.stride, padding, 1, op.groups).relu_()
        case ops.Pool2d(size=None):
            return lambda: functional.adaptive_avg_pool2d(x, 1)
        case ops.Pool2d("max"):
            return lambda: functional.max_pool2d(x, op.size, op.stride, padding)
        case ops.Pool2d():
            return lambda: functional.avg_pool2d(x, op.size, op.stride, padding, False, False)
        case ops.Activation(function):
            name = {"hard_swish": "hardswish", "logistic": "sigmoid"}.get(function, function)
            return lambda: getattr(functional, name)(x)
        case ops.Softmax(axis):
            return lambda: x.softmax(axis)
        case ops.Reduce("argmax"):
            return lambda: x.argmax(op.axes[0])
        case ops.Reduce(kind):
            return lambda: getattr(torch, "amax" if kind == "max" else kind)(x, op.axes)
    return lambda: x.permute(op.order).contiguous()


def seconds(launch: Callable[[], object], finish: Callable[[], object]) -> float:
    launch()
    finish()
    start = time.perf_counter()
    for _ in range(LAUNCHES):
        launch()
    finish()
    return (time.perf_counter() - start) / LAUNCHES


def race(case: Case, backend: cl.Backend) -> float:
    queue, kernel = backend.queue, backend.configure(case.op, **case.infos)
    tensors = {slot: torch.randn(info.shape, device="cuda") for slot, info in case.infos.items()}
    arrays = {slot: pyopencl.array.to_device(queue, x.cpu().numpy()) for slot, x in tensors.items()}
    constants = kernel.prepare(**{slot: arrays.pop(slot) for slot in case.constants})
    dst = kernel(constants, arrays)
    pack, theirs = TensorPack(arrays, dst=dst), in_pytorch(case.op, **tensors)

    answer = theirs().permute(0, 2, 3, 1) if hasattr(case.op, "layout") else theirs()
    answer = answer.cpu().numpy()
    allowed = 1e-4 * np.abs(answer).max() if answer.dtype.kind == "f" else 0
    if not np.abs(dst.get() - answer).max() <= allowed:
        raise SystemExit(f"opslib and PyTorch disagree on {case.name}")

    contenders = (
        (lambda: kernel.run_op(constants, pack), queue.finish),
        (theirs, torch.cuda.synchronize),
    )
    rounds = [[seconds(*contender) for contender in contenders] for _ in range(ROUNDS)]
    ours, peer = map(statistics.median, zip(*rounds, strict=True))
    nbytes = sum(info.nbytes for info in kernel.infos.values())
    rates = f"{nbytes / ours / 1e12:5.2f} TB/s{case.flops / ours / 1e12:6.1f} TFLOP/s"
    print(f"{case.name:36}{ours * 1e6:10.1f}{peer * 1e6:10.1f}{peer / ours:8.2f}  {rates}")
    return peer / ours


def host_microseconds(backend: cl.Backend) -> float:
    """The time that `run_op` takes to enqueue one small kernel."""
    x, y = (pyopencl.array.to_device(backend.queue, np.ones(64, np.float32)) for _ in range(2))
    relu = backend.configure(ops.Activation("relu"), src=TensorInfo.of(x))
    pack, times = TensorPack(src=x, dst=y), []
    for _ in range(50):
        backend.queue.finish()
        start = time.perf_counter()
        for _ in range(100):
            relu.run_op(pack)
        times.append((time.perf_counter() - start) / 100)
    return statistics.median(times) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    options = parser.parse_args()
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    backend = cl.Backend()
    print(f"{backend}; PyTorch {torch.__version__} on {torch.cuda.get_device_name()}")
    print(f"run_op takes {host_microseconds(backend):.1f} microseconds of host time")
    for suite in options.suites:
        print(f"\n{suite + ', median microseconds':36}{'opslib':>10}{'torch':>10}   ratio")
        ratios = [race(case, backend) for case in SUITES[suite]()]
        mean = statistics.geometric_mean(ratios)
        print(f"geometric mean {mean:.2f}, worst {min(ratios):.2f}, best {max(ratios):.2f}")


if __name__ == "__main__":
    main()
