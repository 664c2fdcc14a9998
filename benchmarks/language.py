"""A language model's tokens a second, in reading a prompt and in decoding at two depths."""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from opslib import TensorInfo, cpu, interop, ops
from .case import Array
from .peers.onnx_runtime import session_for

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from llama import Llama

PROMPT, DEPTHS, STEPS = 512, (64, 2048), 24
CAPACITY = DEPTHS[-1] + STEPS
COLUMNS = f"prefill {PROMPT}", *(f"decode at {depth}" for depth in DEPTHS)


class Decoder(Protocol):
    length: int

    def __call__(self, ids: Any) -> Array: ...


class FileDecoder:
    """A file from ONNX Runtime's model builder, with each cache as its own output."""

    def __init__(self, path: Path, config: dict[str, Any], threads: int, *, is_ours: bool) -> None:
        size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        shape, layers = (
            (1, config["num_key_value_heads"], CAPACITY, size),
            config["num_hidden_layers"],
        )
        names = [f"{n}.{part}" for n in range(layers) for part in ("key", "value")]
        self.past = {f"past_key_values.{name}": np.zeros(shape, np.float32) for name in names}
        self.present = {f"present.{x}": self.past[f"past_key_values.{x}"] for x in names}
        self.length = 0
        self._run = self._ours(path, threads) if is_ours else self._theirs(path, threads)

    def _ours(self, path: Path, threads: int) -> Callable[[dict[str, Array]], Array]:
        model = interop.load(path).bind(cpu.Backend(threads=threads))
        return lambda inputs: model.run(inputs | self.past, out=self.present)["logits"]

    def _theirs(self, path: Path, threads: int) -> Callable[[dict[str, Array]], Array]:
        session = session_for(path, threads)
        binding = session.io_binding()
        for bind, arrays in (binding.bind_input, self.past), (binding.bind_output, self.present):
            for name, x in arrays.items():
                bind(name, "cpu", 0, x.dtype, x.shape, x.ctypes.data)

        def run(inputs: dict[str, Array]) -> Any:
            for name, x in inputs.items():
                binding.bind_cpu_input(name, x)
            binding.bind_output("logits")
            session.run_with_iobinding(binding)
            return binding.get_outputs()[-1].numpy()

        return run

    def __call__(self, ids: Any) -> Array:
        self.length += len(ids)
        mask = np.ones((1, self.length), np.int64)
        return self._run({"input_ids": np.array([ids], np.int64), "attention_mask": mask})[0, -1]


def genai_rates(model: Path, threads: int) -> list[float]:
    """OpenVINO GenAI's own figures for a GGUF file."""
    import openvino
    import openvino_genai

    pipeline = openvino_genai.LLMPipeline(str(model), "CPU", INFERENCE_NUM_THREADS=threads)
    rng = np.random.default_rng(0)

    def metrics(length: int) -> Any:
        # Each prompt is new, so that none is found in a cache of prefixes.
        ids = openvino.Tensor(rng.integers(100, 10_000, (1, length)))
        return pipeline.generate(ids, max_new_tokens=STEPS, ignore_eos=True).perf_metrics

    def rates() -> list[float]:
        decoding = (1e3 / metrics(depth).get_tpot().mean for depth in DEPTHS)
        return [PROMPT * 1e3 / metrics(PROMPT).get_ttft().mean, *decoding]

    return [*np.max([rates(), rates()], axis=0)]


def rates_of(decoder: Decoder, ids: Array) -> list[float]:
    """The cache is full of real keys already, so going to a depth takes no run."""
    decoder.length, start = 0, time.perf_counter()
    decoder(ids[:PROMPT])
    rates = [PROMPT / (time.perf_counter() - start)]
    for depth in DEPTHS:
        decoder.length, start = depth, time.perf_counter()
        for n in range(depth, depth + STEPS):
            decoder(ids[n : n + 1])
        rates.append(STEPS / (time.perf_counter() - start))
    return rates


def llama_bench(command: str, model: Path, threads: int) -> list[float]:
    """The better of its two kinds of attention."""
    common = [
        *shlex.split(command),
        "-m",
        model,
        "-t",
        threads,
        "-r",
        3,
        "-fa",
        "0,1",
        "-o",
        "json",
    ]
    best = []
    for prompt, steps, depth in (PROMPT, 0, 0), *((0, STEPS, depth) for depth in DEPTHS):
        arguments = [*common, "-p", prompt, "-n", steps, "-d", depth]
        report = subprocess.run([*map(str, arguments)], capture_output=True, check=True).stdout
        best.append(max(statistics.median(x["samples_ts"]) for x in json.loads(report)))
    return best


def read_bandwidth(threads: int) -> float:
    """The bytes a second of a maximum over 256 MiB."""
    data = np.ones((2**10, 2**16), np.int32)
    kernel = cpu.Backend(threads=threads).configure(
        ops.Reduce("max", axes=1), src=TensorInfo.of(data)
    )
    return data.nbytes / min(timeit.repeat(lambda: kernel(src=data), number=1, repeat=9))


def race(options: argparse.Namespace, threads: int) -> None:
    folder, decoders = options.folder, dict[str, Decoder]()
    config = json.loads((folder / "config.json").read_text())
    if any(folder.glob("*.safetensors")):
        backend = cpu.Backend(threads=threads)
        decoders["opslib, the example"] = Llama(folder, backend, options.bits, CAPACITY)
    for name in ("opslib, the ONNX file", "ONNX Runtime") if options.onnx else ():
        decoders[name] = FileDecoder(options.onnx, config, threads, is_ours="opslib" in name)
    ids = np.random.default_rng(0).integers(100, 10_000, CAPACITY)
    logits = [
        [x(ids[n : n + PROMPT]) for n in range(0, DEPTHS[-1], PROMPT)][-1]
        for x in decoders.values()
    ]
    if options.onnx:
        assert np.corrcoef(*logits[-2:])[0, 1] > 0.99, "the file's answers differ"

    rounds: dict[str, list[list[float]]] = {name: [] for name in decoders}
    for _ in range(options.rounds):
        for name, decoder in decoders.items():
            # The last contender's threads stop spinning meanwhile.
            time.sleep(0.1)
            rounds[name].append(rates_of(decoder, ids))
    rates = {name: np.median(x, axis=0) for name, x in rounds.items()}
    if options.gguf:
        rates["llama.cpp"] = np.array(llama_bench(options.llama_bench, options.gguf, threads))
    if options.gguf and options.openvino:
        rates["OpenVINO GenAI"] = np.array(genai_rates(options.gguf, threads))
    peers = [x for name, x in rates.items() if "opslib" not in name]
    print(f"{threads} threads, tokens/s".ljust(24), *(x.rjust(16) for x in COLUMNS))
    for name, own in rates.items():
        ratios = own / np.max(peers, axis=0) if peers and "opslib" in name else [0] * len(own)
        cells = (
            f"{x:.0f}" + f" ({ratio:.2f})" * bool(ratio)
            for x, ratio in zip(own, ratios, strict=True)
        )
        print(name.ljust(24), *(cell.rjust(16) for cell in cells))
    print(f"read bandwidth: {read_bandwidth(threads) / 1e9:.1f} GB/s\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a Llama model's configuration and safetensors")
    parser.add_argument("--bits", type=int, choices=(4, 8, 16), default=4)
    parser.add_argument("--onnx", type=Path, help="the same model, from ONNX Runtime's builder")
    parser.add_argument("--gguf", type=Path, help="the same model, for llama.cpp")
    parser.add_argument("--llama-bench", default="llama-bench", metavar="COMMAND")
    parser.add_argument("--openvino", action="store_true", help="openvino-genai runs the GGUF too")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for threads in options.threads:
        race(options, threads)


if __name__ == "__main__":
    main()
