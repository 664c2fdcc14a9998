"""Races opslib against its peers, and prints the ratio to the fastest one for each case."""

import argparse
import math
import re
import statistics
from collections.abc import Sequence
from itertools import compress

from opslib import TensorPack, cpu, interop
from . import ceilings
from .case import Case, Entry, ModelCase
from .peers import PEERS
from .suites import SUITES
from .timing import measure


def ours(case: Case | ModelCase, backend: cpu.Backend) -> Entry:
    if isinstance(case, ModelCase):
        shapes = {name: array.shape for name, array in case.inputs.items()}
        model, arrays = interop.load(case.path).bind(backend, shapes), list(case.inputs.values())
        return Entry(lambda: model(*arrays), lambda: model(*arrays)[0])
    kernel = backend.configure(case.op, **case.infos)
    constants = kernel.prepare(**{slot: case.inputs[slot] for slot in case.constants})
    inputs = {slot: array for slot, array in case.inputs.items() if slot not in case.constants}
    results = kernel(constants, inputs)
    outputs = results if isinstance(results, tuple) else (results,)
    pack = TensorPack(inputs | dict(zip(kernel.outputs, outputs, strict=True)))
    return Entry(lambda: kernel.run_op(constants, pack), lambda: outputs[0])


def race(case: Case | ModelCase, backend: cpu.Backend, peers: list[str]) -> list[float]:
    """Prints one row, and gives the ratio of each kind of `Seconds`.

    A peer that has several ways to run the case is timed at its best.
    """
    entries = [("opslib", ours(case, backend))]
    entries += [(name, entry) for name in peers for entry in PEERS[name](case, backend.threads)]
    right = []
    for _, entry in entries:
        entry.run()
        right.append(case.accepts(entry.answer()))
    if not right[0]:
        raise SystemExit(f"opslib gives a wrong answer for {case.name}")

    best: dict[str, tuple[bool, float]] = {}
    seconds = measure([entry.run for _, entry in entries])
    for (name, _), is_right, taken in zip(entries, right, seconds, strict=True):
        best[name] = min(best.get(name, (True, math.inf)), (not is_right, taken.median))
    kinds = zip(*compress(seconds, right), strict=True)
    ratios = [min(rivals, default=math.nan) / own for own, *rivals in kinds]

    def cell(name: str) -> str:
        return f"{best[name][1] * 1e6:.1f}{'!' * best[name][0]}" if name in best else "-"

    times = "".join(f"{cell(name):>12}" for name in ("opslib", *peers))
    share = share_of_ceiling(case, seconds[0].median, backend) if isinstance(case, Case) else ""
    print(f"{case.name:40}{times}{ratios[0]:8.2f}{ratios[1]:13.2f}  {share}", flush=True)
    return ratios


def share_of_ceiling(case: Case, seconds: float, backend: cpu.Backend) -> str:
    machine = backend.threads, backend.target
    # Integer products have a ceiling of their own, so theirs can exceed 100% of the float one.
    arithmetic = case.flops / seconds / ceilings.flops_per_second(*machine)
    memory = case.nbytes / seconds / ceilings.bytes_per_second(*machine, case.nbytes)
    return f"{arithmetic:4.0%} of FMA" if arithmetic > memory else f"{memory:4.0%} of copy"


def summary(ratios: Sequence[float]) -> str:
    mean = statistics.geometric_mean(ratios)
    return f"geometric mean {mean:.2f}, worst {min(ratios):.2f}, best {max(ratios):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--target", choices=cpu.targets(), help="opslib's instruction set")
    parser.add_argument("--only", default="", metavar="REGEX", help="cases with such a name")
    options = parser.parse_args()

    for suite in options.suites:
        for threads in options.threads:
            backend = cpu.Backend(threads=threads, target=options.target)
            peak = ceilings.flops_per_second(threads, backend.target) / 1e9
            print(f"\n{suite}: {backend}, FMA ceiling {peak:.0f} GFLOP/s")
            header = "".join(f"{name:>12}" for name in ("opslib", *options.peers))
            print(f"{'median microseconds (! wrong answer)':40}{header}   ratio  undisturbed")
            cases = (case for case in SUITES[suite]() if re.search(options.only, case.name))
            results = [race(case, backend, options.peers) for case in cases]
            if contested := [ratios for ratios in results if not math.isnan(ratios[0])]:
                print("{}; undisturbed: {}".format(*map(summary, zip(*contested, strict=True))))


if __name__ == "__main__":
    main()
