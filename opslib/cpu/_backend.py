"""The choice of target and thread count that kernels are configured with."""

from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any

from opslib._core import backend as _backend
from opslib._core.arguments import boolean, integer_in, optional, parse, refusal
from opslib._core.operator import Operator, Resolved
from opslib._lowering import lower_kernel
from opslib._pickling import reduced
from ._codegen.operating_system import usable_cpus
from ._codegen.target import host_target, host_targets
from ._machine import host_machine
from ._plan import CpuPlan
from ._runtime.kernel import CpuKernel
from ._runtime.lending import LentKernel, LentThreads
from ._runtime.scheduler import MAX_THREADS


class Backend(_backend.Backend[CpuPlan]):
    """Configures kernels for one instruction set, to run on up to ``threads`` threads.

    ``winograd=False`` keeps 3x3 convolutions from trading memory and float accuracy for speed.
    With an ``executor``, its threads help the caller's, and opslib starts none of its own.
    """

    def __init__(
        self,
        *,
        threads: int | None = None,
        target: str | None = None,
        winograd: bool = True,
        executor: Executor | None = None,
    ) -> None:
        if executor is not None and (
            not hasattr(executor, "submit") or isinstance(executor, ProcessPoolExecutor | type)
        ):
            raise refusal("cpu.Backend", "executor", "one of threads, with submit", executor)
        self._lent = None if executor is None else LentThreads(executor)
        self._winograd = parse("cpu.Backend", "winograd", boolean, winograd)
        chosen = parse("cpu.Backend", "threads", optional(integer_in(1, MAX_THREADS)), threads)
        self._threads = chosen or min(usable_cpus(), MAX_THREADS)
        self._target = host_target(target)
        self._machine = host_machine(self._target)
        self._asked = {"threads": chosen, "target": target and self.target}

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def target(self) -> str:
        return self._target.name

    @property
    def winograd(self) -> bool:
        return self._winograd

    def _plan(self, op: Operator, infos: Resolved) -> CpuPlan:
        plan = CpuPlan(
            target=self._target,
            machine=self._machine,
            threads=self._threads,
            winograd=self._winograd,
        )
        lower_kernel(plan, op, infos)
        return plan

    def _compile(self, op: Operator, infos: Resolved, plan: CpuPlan) -> CpuKernel:
        if self._lent is not None:
            return LentKernel(op, infos, plan, self, self._lent)
        return CpuKernel(op, infos, plan, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced("cpu backend", **self._asked, winograd=self._winograd)

    def __repr__(self) -> str:
        switch = "" if self.winograd else ", winograd=False"
        return f"cpu.Backend(threads={self.threads}, target={self.target!r}{switch})"


def nearest_backend(threads: int | None, target: str | None, winograd: bool) -> Backend:
    """Unpickles a backend. A target that this CPU lacks becomes its best one."""
    usable = target if target in host_targets() else None
    return Backend(threads=threads, target=usable, winograd=winograd)
