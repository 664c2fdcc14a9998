"""Races this checkout against an earlier commit on the whole models, in one run."""

import argparse
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from . import models

ROOT = Path(__file__).parents[1]
ROUNDS = 21

# It uses only public names, so that it runs on any commit.
WORKER = """
import pickle, statistics, sys, time, timeit
from opslib import cpu, interop

while sys.stdin.buffer.peek(1):
    if case := pickle.load(sys.stdin.buffer):
        path, inputs, threads = case
        shapes, arrays = {name: x.shape for name, x in inputs.items()}, list(inputs.values())
        model = interop.load(path).bind(cpu.Backend(threads=threads), shapes)
        answer = model(*arrays)[0]
    else:
        calls = max(2, int(0.02 / timeit.timeit(lambda: model(*arrays), number=1)))
        answer = statistics.median(timeit.repeat(lambda: model(*arrays), number=1, repeat=calls))
        # The workers stop spinning before the other contender's turn.
        time.sleep(0.002)
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.flush()
"""


def ask(worker: Any, question: object = None) -> Any:
    pickle.dump(question, worker.stdin)
    worker.stdin.flush()
    return pickle.load(worker.stdout)


def race(workers: list[Any], threads: int, only: str) -> None:
    print(f"\n{f'{threads} threads, median microseconds':36}{'then':>10}{'now':>10}   ratio")
    ratios = []
    for case in (case for case in models.cases() if re.search(only, case.name)):
        if not all(case.accepts(ask(x, (case.path, case.inputs, threads))) for x in workers):
            raise SystemExit(f"a wrong answer for {case.name}")
        rounds = [[ask(worker) for worker in workers] for _ in range(ROUNDS)]
        then, now = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
        ratios.append(statistics.median(earlier / later for earlier, later in rounds))
        print(f"{case.name:36}{then:10.1f}{now:10.1f}{ratios[-1]:8.3f}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}, worst {min(ratios):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regression", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--only", default="", metavar="REGEX", help="models with such a name")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", options.commit, "opslib"], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=earlier, check=True)
        command, pipe = [sys.executable, "-c", WORKER], subprocess.PIPE
        with (
            subprocess.Popen(command, cwd=earlier, stdin=pipe, stdout=pipe) as then,
            subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe) as now,
        ):
            for threads in options.threads:
                race([then, now], threads, options.only)


if __name__ == "__main__":
    main()
