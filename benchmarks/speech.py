"""The piper voice of examples/speak.py against ONNX Runtime, over sentences of many lengths."""

import argparse
import sys
from pathlib import Path

import numpy as np

from opslib import cpu
from .peers.onnx_runtime import session_for
from .timing import median_seconds

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from speak import Voice

TEXT = """Hello there. The train to Lyon leaves from platform nine. Yes. Grind the beans just before
brewing, and use water that is just off the boil, or the coffee will taste flat."""


def race(threads: int) -> None:
    voice = Voice(cpu.Backend(threads=threads))
    session = session_for(voice.path, threads)
    # Without noise, both give the same samples.
    sentences = [x | {"scales": np.float32([0, 1, 0])} for x in voice.inputs(TEXT)]
    runs = (
        lambda: [voice.model.run(x)["output"] for x in sentences],
        lambda: [session.run(None, x)[0] for x in sentences],
    )
    error = max(np.abs(a - b).max() for a, b in zip(*(run() for run in runs), strict=True))
    ours, theirs = median_seconds(runs)
    print(
        f"{threads} threads: {ours:.3f} s, ONNX Runtime {theirs:.3f} s,",
        f"ratio {theirs / ours:.2f}, error {error:.0e}",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speech", description=__doc__)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    for count in parser.parse_args().threads:
        race(count)
