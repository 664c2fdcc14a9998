"""Races the OpenCL backend against PyTorch on one NVIDIA GPU: ``python -m benchmarks.gpu``."""

import argparse
import re
import statistics

import torch

from opslib import cl
from .cases import SINGLE_OPERATORS
from .decoding import decoding, rows
from .encoders import encoders
from .models import models
from .race import copy_bandwidth, host_microseconds, race
from .residuals import residual_norms

# A suite yields each case's name, with a function that makes the case.
SUITES = {
    **{
        name: lambda cases=cases: ((x.name, lambda x=x: x) for x in cases())
        for name, cases in SINGLE_OPERATORS.items()
    },
    "models": lambda: [*models("float16"), *encoders()],
    "models-float32": lambda: models("float32"),
    "decoding": decoding,
    "rows": rows,
    "residual-norms": residual_norms,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--only", default="", metavar="REGEX", help="cases with such a name")
    parser.add_argument("--portable", action="store_true", help="without the vendor's kernels")
    parser.add_argument("--allow-tf32", action="store_true", help="for opslib alone")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    torch.set_grad_enabled(False)
    backend = cl.Backend(portable=options.portable, allow_tf32=options.allow_tf32)
    print(f"{backend}; PyTorch {torch.__version__}; copies at {copy_bandwidth() / 1e12:.2f} TB/s")
    print(f"run_op takes {host_microseconds(backend):.1f} microseconds of host time")
    for suite in options.suites:
        print(f"\n{suite + ', median microseconds':40}{'opslib':>9} ratio")
        wanted = (make for name, make in SUITES[suite]() if re.search(options.only, name))
        results = [
            x | {"the fastest": min(x.values())} for x in (race(make(), backend) for make in wanted)
        ]
        for peer in dict.fromkeys(name for result in results for name in result):
            ratios = [result[peer] for result in results if peer in result]
            mean, worst, best = statistics.geometric_mean(ratios), min(ratios), max(ratios)
            print(f"{peer}: geometric mean {mean:.2f}, worst {worst:.2f}, best {best:.2f}")


if __name__ == "__main__":
    main()
