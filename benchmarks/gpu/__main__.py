"""Races the OpenCL backend against PyTorch on one NVIDIA GPU: ``python -m benchmarks.gpu``."""

import argparse
import re
import statistics
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import pyopencl.array
import torch

from opslib import TensorInfo, TensorPack, cl, cpu, ops
from ..case import Case
from .cases import CONVOLUTIONS, MEMORY_BOUND
from .models import in_eager_mode, models
from .pytorch import as_cuda_graph, fused_in_cudnn, in_pytorch

ROUNDS, LAUNCHES = 5, 20
SUITES = CONVOLUTIONS | MEMORY_BOUND | {"models": models}


def seconds(launch: Callable[[], object], finish: Callable[[], object]) -> float:
    launch()
    finish()
    start = time.perf_counter()
    for _ in range(LAUNCHES):
        launch()
    finish()
    return (time.perf_counter() - start) / LAUNCHES


@cache
def copy_bandwidth() -> float:
    src, dst = (torch.empty(2**28, device="cuda") for _ in range(2))
    return 2 * src.nbytes / seconds(lambda: dst.copy_(src), torch.cuda.synchronize)


def _inputs(case: Case) -> dict[str, Any]:
    """Integer products are raced against PyTorch's float16 ones, as it has none of its own."""
    infos = {slot: info for slot, info in case.infos.items() if slot != "dst"}
    types = {slot: "float32" if x.dtype == np.float32 else "float16" for slot, x in infos.items()}
    return {
        slot: torch.from_numpy(case.given[slot]).cuda()
        if slot in case.given
        else torch.randn(info.shape, device="cuda", dtype=getattr(torch, types[slot]))
        for slot, info in infos.items()
    }


def _rivals(case: Case, tensors: dict[str, Any]) -> Iterator[Callable[[], Any]]:
    """Eager mode, and then a stronger baseline if there is one."""
    if isinstance(case.op, ops.Graph):
        yield (eager := in_eager_mode(case.op, tensors))
        yield as_cuda_graph(eager)
        return
    yield in_pytorch(case.op, **tensors)
    if isinstance(case.op, ops.Conv2d):
        yield fused_in_cudnn(case.op, **tensors)


def race(case: Case, backend: cl.Backend) -> list[float]:
    """Prints one row, and gives the ratio to each rival."""
    queue, kernel, tensors = backend.queue, backend.configure(case.op, **case.infos), _inputs(case)
    is_quantized = kernel.infos["src"].quantization is not None
    on_host = case.inputs if is_quantized else {s: x.cpu().numpy() for s, x in tensors.items()}
    arrays = {slot: pyopencl.array.to_device(queue, x) for slot, x in on_host.items()}
    constants = kernel.prepare(**{slot: arrays.pop(slot) for slot in case.constants})
    dst = kernel(constants, arrays)
    pack, rivals = TensorPack(arrays, dst=dst), _rivals(case, tensors)

    eager = next(rivals)
    answer = (eager().permute(0, 2, 3, 1) if hasattr(case.op, "layout") else eager()).cpu().numpy()
    if is_quantized:
        answer = cpu.configure(case.op, **case.infos)(on_host)
    share = {np.float32: 1e-4, np.float16: 1e-2}.get(answer.dtype.type, 0)
    if not np.abs(dst.get().astype(np.float32) - answer).max() <= share * np.abs(answer).max():
        raise SystemExit(f"opslib gives a wrong answer for {case.name}")

    contenders = [(lambda: kernel.run_op(constants, pack), queue.finish)]
    contenders += [(rival, torch.cuda.synchronize) for rival in (eager, *rivals)]
    rounds = [[seconds(*contender) for contender in contenders] for _ in range(ROUNDS)]
    ours, *peers = map(statistics.median, zip(*rounds, strict=True))
    traffic = sum(info.nbytes for info in kernel.infos.values()) / ours / copy_bandwidth()
    times = "".join(f"{peer * 1e6:10.1f}{peer / ours:6.2f}" for peer in peers)
    rates = f"{traffic:4.0%} of copy" + f"{case.flops / ours / 1e12:7.1f} TFLOP/s" * bool(
        case.flops
    )
    rates *= not isinstance(case.op, ops.Graph)
    print(f"{case.name:36}{ours * 1e6:10.1f}{times:32}  {rates}", flush=True)
    return [peer / ours for peer in peers]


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
    parser.add_argument("--only", default="", metavar="REGEX", help="cases with such a name")
    parser.add_argument("--portable", action="store_true", help="without the vendor's kernels")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    torch.set_grad_enabled(False)
    backend = cl.Backend(portable=options.portable)
    print(f"{backend}; PyTorch {torch.__version__}; copies at {copy_bandwidth() / 1e12:.2f} TB/s")
    print(f"run_op takes {host_microseconds(backend):.1f} microseconds of host time")
    for suite in options.suites:
        stronger = "CUDA graph" if suite == "models" else "fused cuDNN" * (suite in CONVOLUTIONS)
        print(f"\n{suite + ', median microseconds':36}{'opslib':>10}{'eager':>16}{stronger:>16}")
        results = [race(x, backend) for x in SUITES[suite]() if re.search(options.only, x.name)]
        for rival, ratios in zip(("eager", stronger), zip(*results, strict=True), strict=False):
            mean, worst, best = statistics.geometric_mean(ratios), min(ratios), max(ratios)
            print(f"{rival}: geometric mean {mean:.2f}, worst {worst:.2f}, best {best:.2f}")


if __name__ == "__main__":
    main()
