"""One case on the GPU: opslib and its peers take turns, once their answers agree."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import pyopencl.array
import torch

from opslib import TensorInfo, TensorPack, cl, cpu, ops
from ..case import Case
from .pytorch import Peers, peers_of

ROUNDS, LAUNCHES = 5, 20


@dataclass
class GpuCase(Case):
    """``peers`` takes the inputs that are not constants. The first peer gives the right answer."""

    peers: Callable[..., Peers] | None = None
    # Each output that is written in place, with its input.
    in_place: dict[str, str] = field(default_factory=dict)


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


def _tensor(case: Case, slot: str) -> Any:
    """Integer products are raced against PyTorch's float16 ones, as it has none of its own."""
    if slot in case.given:
        return torch.tensor(case.given[slot], device="cuda")
    info = case.infos[slot]
    dtype = info.dtype.name if info.dtype.kind not in "iu" else "float16"
    return torch.randn(info.shape, device="cuda", dtype=getattr(torch, dtype))


def _on_host(tensor: Any) -> Any:
    return tensor.float().cpu().numpy().astype(str(tensor.dtype).removeprefix("torch."))


def _check(case: Case, ours: Any, answer: Any) -> None:
    share = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 2e-2}.get(answer.dtype.name, 0)
    ours, answer = ours.astype(np.float32).ravel(), answer.astype(np.float32).ravel()
    if not (error := np.abs(ours - answer).max()) <= share * np.abs(answer).max():
        raise SystemExit(f"{case.name}: opslib is off by {error} of {np.abs(answer).max()}")


def race(case: Case, backend: cl.Backend) -> dict[str, float]:
    """Prints one row, and gives the ratio to each peer."""
    queue, kernel = backend.queue, backend.configure(case.op, **case.infos)
    has_own_peers = getattr(case, "peers", None) is not None
    slots = [s for s in kernel.inputs if not (has_own_peers and s in case.constants)]
    tensors = {slot: _tensor(case, slot) for slot in slots}
    is_quantized = any(x.quantization for x in kernel.infos.values())
    on_host = case.inputs if is_quantized else {s: _on_host(x) for s, x in tensors.items()}
    on_host = on_host | case.given
    constants = kernel.prepare(**{slot: on_host[slot] for slot in case.constants})
    arrays = {s: pyopencl.array.to_device(queue, on_host[s]) for s in {*slots} - {*case.constants}}
    arrays |= {output: arrays[x] for output, x in getattr(case, "in_place", {}).items()}
    for slot in {*kernel.outputs} - {*arrays}:
        info = kernel.infos[slot]
        arrays[slot] = pyopencl.array.empty(queue, info.shape, info.dtype)
    pack, result = TensorPack(arrays), kernel.outputs[0]
    peers = case.peers(**tensors) if has_own_peers else peers_of(case.op, tensors)

    answer = next(iter(peers.values()))()
    answer = _on_host(answer.permute(0, 2, 3, 1) if hasattr(case.op, "layout") else answer)
    if is_quantized:
        answer = cpu.configure(case.op, **case.infos)(on_host)
    contenders = [(lambda: kernel.run_op(constants, pack), queue.finish)]
    contenders += [(peer, torch.cuda.synchronize) for peer in peers.values()]
    rounds = [[seconds(*contender) for contender in contenders] for _ in range(ROUNDS)]
    _check(case, pack[result].get(), answer)

    ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
    traffic = sum(info.nbytes for info in kernel.infos.values()) / ours / copy_bandwidth()
    rate = f"{case.flops / ours / 1e12:4.0f} TFLOP/s" if case.flops else f"{traffic:4.0%} of copy"
    times = "".join(f"  {name} {x * 1e6:.1f}" for name, x in zip(peers, theirs, strict=True))
    rate = "" if isinstance(case.op, ops.Graph) else rate
    print(f"{case.name:40}{ours * 1e6:9.1f}{min(theirs) / ours:6.2f} {rate}{times}", flush=True)
    return {name: x / ours for name, x in zip(peers, theirs, strict=True)}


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
