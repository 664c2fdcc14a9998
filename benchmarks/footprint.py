"""What a whole model costs besides its runs: binding, peak memory, and too many threads."""

import os
import statistics
import subprocess
import sys
import tempfile
import timeit

import numpy as np

from opslib import cpu, interop
from . import models

# Each runs in a new process, and prints one number.
BIND = """
import sys, time
from opslib import cpu, interop
model, start = interop.load(sys.argv[1]), time.perf_counter()
model.bind(cpu)
print(time.perf_counter() - start)
"""
PEAK = """
import re, sys, numpy as np, {imports}
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
before, image = peak(), np.ones((1, 3, 224, 224), np.float32)
{run}
print(peak() - before)
"""
CONTENDERS = {
    "opslib": {
        "imports": "opslib.cpu, opslib.interop.onnx",
        "run": "opslib.interop.load(sys.argv[1]).bind(opslib.cpu)(image)",
    },
    "onnxruntime": {
        "imports": "onnxruntime",
        "run": "session = onnxruntime.InferenceSession(sys.argv[1])\n"
        "session.run(None, {session.get_inputs()[0].name: image})",
    },
}


def in_new_process(code: str, model: os.PathLike[str], cache: str) -> float:
    environment = os.environ | {"OPSLIB_CACHE_DIR": cache}
    return float(subprocess.check_output([sys.executable, "-c", code, model], env=environment))


def main() -> None:
    for path in models.FOLDER.glob("mobilenet_v2*"):
        with tempfile.TemporaryDirectory() as cache:
            cold, *warm = (in_new_process(BIND, path, cache) for _ in range(6))
        print(f"binding {path.name}: {cold:.2f} s cold, {statistics.median(warm):.2f} s warm")

    for name, parts in CONTENDERS.items():
        with tempfile.TemporaryDirectory() as cache:
            peak = in_new_process(PEAK.format(**parts), models.built("resnet50"), cache)
        print(f"peak memory of ResNet-50 in {name}, beyond the imports: {peak:.0f} MiB")

    model, image = interop.load(models.built("squeezenet")), np.ones((1, 3, 224, 224), np.float32)
    cores = cpu.Backend().threads
    for threads in (1, cores, 2 * cores, 8 * cores):
        run = model.bind(cpu.Backend(threads=threads))
        times = timeit.repeat(lambda run=run: run(image), number=1, repeat=200)
        median, slow = np.percentile(times, (50, 99)) * 1e3
        print(
            f"SqueezeNet, {threads} threads on {cores} cores: {median:.1f} ms; 1% over {slow:.1f}"
        )


if __name__ == "__main__":
    main()
