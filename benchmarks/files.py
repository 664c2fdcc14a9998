"""Any ONNX or TFLite files against their own runtime, in turns, on random inputs."""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from opslib import cpu, interop
from .case import Array
from .peers.onnx_runtime import session_for
from .timing import measure

RNG = np.random.default_rng(0)


def inputs_for(model: interop.Model, options: argparse.Namespace) -> dict[str, Array]:
    inputs = {}
    for name in model.inputs:
        dtype, _, declared = model.signature[name]
        sizes = [x if isinstance(x, int) else int(options.sizes.get(x, 1)) for x in declared or ()]
        given = [*map(int, options.sizes[name].split("x"))] if name in options.sizes else sizes
        # Several files may have an input of this name, but of other ranks.
        sizes = given if declared is None or len(given) == len(sizes) else sizes
        if name in options.values:
            inputs[name] = np.full(sizes, options.values[name], dtype)
        elif dtype.kind == "f":
            inputs[name] = RNG.uniform(0, 0.5, sizes).astype(dtype)
        else:
            inputs[name] = RNG.integers(0, 100 if dtype.itemsize == 1 else 2, sizes, dtype)
    return inputs


def own_runtime(path: Path, inputs: dict[str, Array], threads: int) -> Callable[[], Any]:
    if path.suffix == ".onnx":
        session = session_for(path, threads)
        return lambda: session.run(None, inputs)
    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    given = [(x["index"], inputs[x["name"]]) for x in interpreter.get_input_details()]
    wanted = [x["index"] for x in interpreter.get_output_details()]

    def run() -> list[Array]:
        for index, array in given:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in wanted]

    return run


def race(path: Path, threads: int, options: argparse.Namespace) -> float:
    model = interop.load(path)
    inputs = inputs_for(model, options)
    bound = model.bind(cpu.Backend(threads=threads), {name: x.shape for name, x in inputs.items()})
    state = bound.new_state() or None
    runs = [lambda: bound.run(inputs, state=state), own_runtime(path, inputs, threads)]
    if options.openvino:
        from .peers.open_vino import file_entry

        runs.append(file_entry(path, inputs, threads).run)
    pairs = zip(runs[0]().values(), runs[1](), strict=True)
    error = max(np.abs(np.float64(a) - b).max() / (np.ptp(np.float64(b)) or 1) for a, b in pairs)
    ours, *others = (x.median for x in measure(runs))
    theirs = min(others)
    print(f"{path.name:36}{ours * 1e6:12.1f}{theirs * 1e6:12.1f}{theirs / ours:8.2f}{error:10.1e}")
    return theirs / ours


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.files", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    pairs: dict[str, Any] = {"nargs": "+", "type": lambda x: x.split("="), "default": []}
    parser.add_argument("--sizes", **pairs, help="such as tokens=128, or input=1x576; others are 1")
    parser.add_argument("--values", **pairs, help="what fills an input, such as rate=16000")
    parser.add_argument("--openvino", action="store_true", help="race it too; the quicker counts")
    options = parser.parse_args()
    options.sizes, options.values = dict(options.sizes), dict(options.values)
    for threads in options.threads:
        print(f"{f'{threads} threads, microseconds':36}      opslib    the peer   ratio     error")
        ratios = [race(path, threads, options) for path in options.files]
        print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}\n")


if __name__ == "__main__":
    main()
