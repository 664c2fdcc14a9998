"""What calling and configuring cost: ``python -m benchmarks.overhead``."""

import multiprocessing
import os
import statistics
import tempfile
import time
import timeit

import numba
import numpy as np

from opslib import TensorInfo, TensorPack, cpu, ops
from .networks import NETWORK_LAYERS, ODD_LAYERS, Layer
from .suites import convolution


@numba.njit
def _relu(src: np.ndarray, dst: np.ndarray, begin: int, end: int) -> None:
    for n in range(begin, end):
        dst[n] = max(src[n], 0)


class OwnRelu(ops.CustomOperator):
    def infer(self, src: TensorInfo) -> TensorInfo:
        return src

    def on_cpu(self, src: TensorInfo, dst: TensorInfo) -> cpu.NumbaKernel:
        return cpu.NumbaKernel(_relu, units=src.size)


def calls() -> None:
    x, y = np.ones(64, np.float32), np.ones(64, np.float32)
    relu = cpu.configure(ops.Activation("relu"), src=TensorInfo.of(x))
    own = cpu.configure(OwnRelu(), src=TensorInfo.of(x))
    inputs, outputs = TensorPack(src=x), TensorPack(dst=y)
    runs = {
        "np.maximum(x, 0, out=y)": lambda: np.maximum(x, 0, out=y),
        "run_op on TensorPacks": lambda: relu.run_op(inputs, outputs),
        "run_op on a dict": lambda: relu.run_op({"src": x, "dst": y}),
        "a numba function alone": lambda: _relu(x, y, 0, 64),
        "the same as an operator": lambda: own.run_op(inputs, outputs),
    }
    rounds = [[timeit.timeit(run, number=2000) / 2000 for run in runs.values()] for _ in range(25)]
    for name, times in zip(runs, zip(*rounds, strict=True), strict=True):
        print(f"{name:28}{statistics.median(times) * 1e6:8.2f} us")


@numba.njit
def _call_often(entry: cpu.EntryPoint, rows: np.ndarray, results: np.ndarray) -> None:
    for n in range(100_000):
        entry.run(rows[n % 16], results[n % 16])


def calls_from_numba() -> None:
    rows = np.ones((16, 64), np.float32)
    entry = cpu.EntryPoint(cpu.configure(ops.Activation("relu"), src=TensorInfo.of(rows[0])))
    times = timeit.repeat(lambda: _call_often(entry, rows, rows.copy()), number=1, repeat=25)
    print(f"{'EntryPoint.run in numba':28}{statistics.median(times) * 10:8.3f} us")


def first_configure(layer: Layer, cache: str) -> float:
    os.environ["OPSLIB_CACHE_DIR"] = cache
    case = convolution(layer)
    start = time.perf_counter()
    cpu.configure(case.op, **case.infos)
    return time.perf_counter() - start


def configuring() -> None:
    """Each is the first call of a new process, so it includes the scheduler's code."""
    cold, cached = [], []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        for layer in (*NETWORK_LAYERS[::5], *ODD_LAYERS):
            with tempfile.TemporaryDirectory() as cache:
                for times in (cold, cached):
                    times.append(fresh.apply(first_configure, (layer, cache)) * 1e3)
    for name, times in (("configure, cold", cold), ("configure, from the cache", cached)):
        print(f"{name:28}{statistics.median(times):8.1f} ms median,{max(times):7.1f} ms at most")


if __name__ == "__main__":
    calls()
    calls_from_numba()
    configuring()
