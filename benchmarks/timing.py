"""Fair timing of several contenders in one process."""

import time
from collections.abc import Callable, Sequence
from itertools import chain
from statistics import median
from typing import NamedTuple

ROUNDS = 15
SECONDS_A_ROUND = 0.007
WARM_UP_SECONDS = 0.005


class Seconds(NamedTuple):
    """The median call, of all rounds and of the quickest."""

    median: float
    undisturbed: float


def measure(runs: Sequence[Callable[[], object]]) -> list[Seconds]:
    """Contenders take turns, so that a slow moment of the machine falls on all of them."""
    samples: list[list[list[float]]] = [[] for _ in runs]
    for _ in range(ROUNDS):
        for run, rounds in zip(runs, samples, strict=True):
            wait_until_idle()
            _repeat(run, WARM_UP_SECONDS)
            rounds.append(_repeat(run, SECONDS_A_ROUND))
    return [Seconds(median(chain(*rounds)), min(map(median, rounds))) for rounds in samples]


def median_seconds(runs: Sequence[Callable[[], object]]) -> list[float]:
    return [seconds.median for seconds in measure(runs)]


def _repeat(run: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    now = time.perf_counter()
    deadline = now + seconds
    while now < deadline or len(times) < 2:
        start = now
        run()
        now = time.perf_counter()
        times.append(now - start)
    return times


def wait_until_idle() -> None:
    """Thread pools spin for a while after their work, and would rob the next contender."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.005)
        if time.process_time() - used < 0.0005:
            return
