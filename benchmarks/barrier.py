"""What it costs to hand a step to the threads, and to wait for them before the next one."""

import argparse
from collections.abc import Callable

from opslib._lowering.planning.schedules import Schedules
from opslib.cpu._codegen import Span, Var, Vec, loop
from opslib.cpu._codegen.target import host_target
from opslib.cpu._machine import Machine
from opslib.cpu._plan import CpuPlan, Units
from opslib.cpu._runtime.program import Executable, Program
from .timing import median_seconds

STEPS = 200
UNITS_A_THREAD, ADDITIONS = 4, 1000


def add_in_a_chain(units: Span) -> None:
    """It touches no memory, so that only the scheduler's own lines travel between the cores."""
    total = Var(Vec.full(0))
    with loop((units.end - units.begin) * ADDITIONS):
        total.value = (total.value + 1).pinned()


def busy_steps(threads: int) -> Callable[[], None]:
    plan = CpuPlan(target=host_target(), machine=Machine(), threads=threads)
    units = UNITS_A_THREAD * threads
    for _ in range(STEPS):
        plan.step("add", add_in_a_chain, units=Units(units, 3 * ADDITIONS * units))
    assert plan.steps[0].threads == threads
    executable = Executable(plan, range(STEPS), plan.target)
    program = Program(executable, Schedules(plan, "barrier", plan.target.name).whole)
    record = program.call({}, {})
    return lambda alive=executable: program.run(record, 0)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.barrier", description=__doc__)
    parser.add_argument("--threads", nargs="+", type=int, default=[2])
    for threads in parser.parse_args().threads:
        runs = busy_steps(1), busy_steps(threads)
        alone, shared = (seconds / STEPS * 1e6 for seconds in median_seconds(runs))
        print(f"{threads} threads add {shared - alone:.2f} µs to a step of {alone:.1f} µs each")


if __name__ == "__main__":
    main()
