"""What sizes that vary and strided views cost: on whole models, and on single kernels."""

import argparse
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from opslib import Dim, Kernel, QuantizationInfo, TensorInfo, TensorPack, cpu, interop, ops
from .case import Array
from .peers.onnx_runtime import session_for
from .timing import measure

RNG = np.random.default_rng(0)


def sentences() -> Iterator[dict[str, Array]]:
    """200 requests of batch 1 to 8 and length 5 to 128, no two of one shape."""
    for number in RNG.choice(8 * 124, 200, replace=False):
        tokens = RNG.integers(1000, 30000, (1 + number % 8, 5 + number // 8))
        yield {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}


def clips(name: str) -> Iterator[dict[str, Array]]:
    """Twelve clips of one to eight seconds."""
    for samples in RNG.integers(16_000, 128_000, 12):
        yield {name: RNG.standard_normal((1, samples), np.float32)}


def resident_mib() -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def race_model(name: str, path: Path, requests: Sequence[dict[str, Array]], threads: int) -> None:
    """The first call, which compiles, is timed apart. Contenders take turns at each request."""
    model, session = (
        interop.load(path).bind(cpu.Backend(threads=threads)),
        session_for(path, threads),
    )
    runs = lambda x: next(iter(model.run(x).values())), lambda x: session.run(None, x)[0]
    start = time.perf_counter()
    runs[0](requests[0])
    first, totals = time.perf_counter() - start, [0.0, 0.0]
    runs[1](requests[0])
    for request in requests[1:]:
        answers = []
        for n, run in enumerate(runs):
            # The other's threads stop spinning meanwhile.
            time.sleep(0.05 * (threads > 1))
            start = time.perf_counter()
            answers.append(run(request))
            totals[n] += time.perf_counter() - start
        np.testing.assert_allclose(*answers, atol=1e-4 * np.ptp(answers[1]))
    before = resident_mib()
    for request in requests:
        runs[0](request)
    print(
        f"{name}, {threads} threads: {totals[0]:.2f} s, ONNX Runtime {totals[1]:.2f} s, "
        f"ratio {totals[1] / totals[0]:.2f}; first call {first:.1f} s; "
        f"{resident_mib() - before:+.1f} MiB over another pass"
    )


def floats(*shape: int) -> TensorInfo:
    return TensorInfo(shape, "float32")


def codes(*shape: int) -> TensorInfo:
    return TensorInfo(shape, "int8", QuantizationInfo(0.02))


def layers(n: int) -> Iterator[tuple[str, ops.Operator, dict[str, TensorInfo]]]:
    yield (
        "dense 384x1536",
        ops.FullyConnected(),
        {"src": floats(n, 384), "weights": floats(1536, 384)},
    )
    yield (
        "dense 256x256",
        ops.FullyConnected(),
        {"src": floats(n, 256), "weights": floats(256, 256)},
    )
    infos = {"src": codes(n, 768), "weights": codes(768, 768), "dst": codes(n, 768)}
    yield "dense 768x768 int8", ops.FullyConnected(), infos
    yield "matmul 512x512", ops.MatMul(), {"lhs": floats(n, 512), "rhs": floats(512, 512)}
    yield "gelu", ops.Activation("gelu"), {"src": floats(n, 1536)}
    yield "add", ops.Binary("add"), {"lhs": floats(384, n), "rhs": floats(n)}
    yield "layer norm", ops.LayerNorm(), {"src": floats(n, 768)}
    yield "softmax", ops.Softmax(), {"src": floats(96, n)}
    yield "mean of rows", ops.Reduce("mean", axes=0), {"src": floats(n, 384)}
    yield "sum along rows", ops.Reduce("sum", axes=1), {"src": floats(384, n)}
    yield "transpose", ops.Permute((1, 0)), {"src": floats(n, 384)}
    yield (
        "attention",
        ops.Attention(),
        dict.fromkeys(("query", "key", "value"), floats(1, 12, n, 64)),
    )
    line, conv = floats(1, 1, n, 128), ops.Conv2d(padding="same")
    yield "1-D convolution", conv, {"src": line, "weights": floats(128, 1, 3, 128)}
    yield "1-D depthwise", replace(conv, groups=128), {"src": line, "weights": floats(128, 1, 9, 1)}
    yield "1-D pool", ops.Pool2d("max", size=(1, 3), stride=1, padding="same"), {"src": line}
    yield "batch of 3x3", conv, {"src": floats(n, 14, 14, 64), "weights": floats(64, 3, 3, 64)}


def ready(kernel: Kernel, arrays: dict[str, Array]) -> tuple[TensorPack, TensorPack]:
    constants = {slot: arrays[slot] for slot in arrays.keys() & {"weights"}}
    rest = {slot: array for slot, array in arrays.items() if slot not in constants}
    return kernel.prepare(**constants), TensorPack(rest)


def arrays_for(kernel: Kernel) -> dict[str, Array]:
    infos = kernel.infos.items()
    return {slot: (RNG.standard_normal(x.shape) * 3).astype(x.dtype) for slot, x in infos}


def slowdown(
    first: tuple[Kernel, dict[str, Array]], second: tuple[Kernel, dict[str, Array]]
) -> float:
    """The time of the first over that of the second."""
    packs = [(kernel, ready(kernel, arrays)) for kernel, arrays in (first, second)]
    times = measure([lambda k=kernel, p=own: k.run_op(*p) for kernel, own in packs])
    return times[0].undisturbed / times[1].undisturbed


def race_kernels(backend: cpu.Backend, sizes: Sequence[int], only: str) -> None:
    print(
        f"\n{f'{backend.threads} threads: a Dim over the exact size':40}",
        *(f"{n:6}" for n in sizes),
    )
    for number, (name, op, infos) in enumerate(layers(Dim("n", max=512))):
        if not re.search(only, name):
            continue
        varying, ratios = backend.configure(op, **infos), []
        for size in sizes:
            exact = backend.configure(op, **[*layers(size)][number][2])
            arrays = arrays_for(exact)
            ratios.append(slowdown((varying, arrays), (exact, arrays)))
        print(f"{name:40}", *(f"{ratio:6.2f}" for ratio in ratios), flush=True)


def race_views(backend: cpu.Backend) -> None:
    print(f"\n{backend.threads} threads: a view over a dense tensor")
    for taps, side, channels, filters in (
        (1, 56, 64, 64),
        (3, 56, 64, 64),
        (3, 14, 256, 128),
        (3, 224, 3, 32),
    ):
        op, weights = ops.Conv2d(padding="same"), floats(filters, taps, taps, channels)
        dense = backend.configure(op, src=floats(1, side, side, channels), weights=weights)
        arrays = arrays_for(dense)
        wide = np.ones((1, side, side, 3 * filters), np.float32)[..., filters : 2 * filters]
        frame = np.ones((1, side + 16, side + 96, channels), np.float32)[:, 8:-8, 48:-48]
        ratios = []
        for slot, view in ("dst", wide), ("src", frame):
            kernel = backend.configure(
                op, **{**dense.infos, slot: TensorInfo.of(view, strided=True)}
            )
            ratios.append(slowdown((kernel, arrays | {slot: view}), (dense, arrays)))
        name = f"{taps}x{taps}, {side}x{side}x{channels} to {filters}"
        print(f"{name:30} writing a channel range {ratios[0]:.2f}, reading a crop {ratios[1]:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.varying", description=__doc__)
    parts = "minilm", "kernels", "views"
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 5, 17, 64, 300, 512])
    parser.add_argument("--only", default="", metavar="REGEX", help="kernels with such a name")
    parser.add_argument("--speech", type=Path, metavar="ONNX", help="a model of (batch, samples)")
    options = parser.parse_args()
    for threads in options.threads:
        if "minilm" in options.parts:
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
            race_model("MiniLM", path, [*sentences()], threads)
        if path := options.speech:
            race_model(path.stem, path, [*clips(interop.load(path).inputs[0])], threads)
        if "kernels" in options.parts:
            race_kernels(cpu.Backend(threads=threads), options.sizes, options.only)
        if "views" in options.parts:
            race_views(cpu.Backend(threads=threads))


if __name__ == "__main__":
    main()
